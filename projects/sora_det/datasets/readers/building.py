"""Turning tables into splits: one list of classes, coordinates in pixels, and the images in order."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import common_folder
from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import (
    NO_CLASS,
    Kind,
    Polygons,
    Split,
    class_places,
    concatenate,
    joined_classes,
    marks_region,
    offsets_of,
)
from sora_det.datasets.image_checks import header_shapes, refuse_images
from sora_det.datasets.readers.folders import stems
from sora_det.datasets.readers.layout import Layout, check_box_counts, distinct_classes
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.source import ClassList, Format, LabelSource
from sora_det.datasets.readers.splitting import Members
from sora_det.datasets.readers.table import POINT_SHARE, LabelTable
from sora_det.datasets.readers.text import locate_row
from sora_det.datasets.readers.yolo_yaml import Description
from sora_det.geometry.boxes import area

_MANY_IMAGES = 20


@dataclass(eq=False)
class _Piece:
    """Images of one split that are read in one go: from one file, or from files of one format and class list.

    `entries` gives each image's file, or its record in the source's table; None for an image without objects.
    """

    source: LabelSource
    edition: str
    listed: tuple[str, ...] | None
    paths: list[str] = field(default_factory=list)
    entries: list[str | int | None] = field(default_factory=list)

    @cached_property
    def files(self) -> list[str]:
        return [entry for entry in self.entries if isinstance(entry, str)]

    @cached_property
    def table(self) -> LabelTable:
        source = self.source
        if source.table:
            records = [entry for entry in self.entries if isinstance(entry, int)]
            whole = not source.table.header.fractions and records == list(range(len(source.images)))
            return source.table if whole else source.table.take(records)
        return source.format.read(self.files, source.class_list)

    @cached_property
    def names(self) -> Sequence[str]:
        """What the table's labels index."""
        if self.table.header.names is not None:
            return self.table.header.names
        return self.listed or [str(number) for number in range(int(self.table.labels.max(initial=0)) + 1)]

    @cached_property
    def declared(self) -> tuple[str, ...] | None:
        """The classes that the images were labelled for, if a list says."""
        names = self.listed
        if names is None and self.source.table and self.source.table.header.declared:
            names = tuple(self.names)
        return None if names is None else tuple(name for name in names if not marks_region(name))


def build_layout(
    root: str, splits: dict[str, Members], ledger: Ledger, described: Description | None, *, skip_empty: bool
) -> Layout:
    """Files are read now only where no list names their classes."""
    first = next((source for members in splits.values() for source in members.records), None)
    editions: dict[LabelSource, tuple[str, tuple[str, ...] | None]] = {}
    pieces = {name: _pieces(members, editions) for name, members in splits.items()}
    everything = [piece for name in sorted(pieces, key=lambda name: name != "train") for piece in pieces[name]]
    lists = [piece.declared for piece in everything if piece.declared is not None]
    lists = lists or [tuple(name for name in (described.classes if described else ()) if not marks_region(name))]
    used = [piece for piece in everything if piece.declared is None]
    numbers = [name for piece in used if piece.source.format.numbered for name in piece.names]
    spelt = joined_classes([[n for n in piece.names if not marks_region(n)] for piece in used if not numbers])
    classes = joined_classes([*lists, numbers, sorted(spelt, key=normalise_name)])
    if not distinct_classes(classes, root):
        raise next(filter(None, (members.failure for members in splits.values())), None) or UserError(
            f"{first.path if first else root}: holds no objects, and lists no classes. Name them in a classes.txt "
            "beside the labels, or under COCO's `categories`."
        )
    if numbers:
        ledger.notes.say("classes", f"{root} has no class names, so the numbers serve. List them in classes.txt.")
    formats = {piece.edition for piece in everything} or {"yolo"}
    format = formats.pop() if len(formats) == 1 else "mixed"
    reader = _SplitReader(format, classes, ledger, skip_empty)
    readers = {name: partial(reader.read, name, splits[name], pieces[name]) for name in splits}
    return Layout(format, classes, dict(readers), ledger.report)


def unlabelled_split(name: str, format: str, classes: tuple[str, ...], paths: list[str]) -> Split:
    """Images whose labels are withheld."""
    shapes, first_id = np.maximum(header_shapes(paths)[0], 1), int(format != "yolo")
    rows = np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, np.uint8), np.zeros(0)
    ids = tuple(range(first_id, len(classes) + first_id))
    offsets = np.zeros(len(paths) + 1, np.int64)
    return Split(name, format, classes, ids, _ids_from_names(paths), paths, shapes, offsets, *rows, labelled=False)


def _pieces(members: Members, editions: dict[LabelSource, tuple[str, tuple[str, ...] | None]]) -> list[_Piece]:
    pieces: dict[LabelSource | tuple[Format, str, ClassList | None], _Piece] = {}
    hosts: dict[str, _Piece] = {}
    for source, records in members.records.items():
        edition, listed = editions.get(source) or editions.setdefault(source, _edition(source))
        alike = source.class_list and replace(source.class_list, path="")
        key = source if source.table else (source.format, edition, alike)
        piece = pieces.setdefault(key, _Piece(source, edition, listed))
        piece.paths += filter(None, map(source.images.__getitem__, records))
        piece.entries += records if source.table else map(source.files.__getitem__, records)
        hosts.update(dict.fromkeys(source.by_folder() if members.background else (), piece))
    for image in members.background if pieces else ():
        piece = hosts.get(image.rpartition(os.sep)[0]) or next(iter(pieces.values()))
        piece.paths.append(image)
        piece.entries.append(None)
    for piece in pieces.values():
        if not (piece.source.table and piece.source.table.header.image_ids):  # COCO's go by their ids
            order = sorted(range(len(piece.paths)), key=piece.paths.__getitem__)
            piece.paths, piece.entries = [piece.paths[n] for n in order], [piece.entries[n] for n in order]
    return list(pieces.values())


def _edition(source: LabelSource) -> tuple[str, tuple[str, ...] | None]:
    """The name of a source's format, and the classes that a list or its benchmark gives it."""
    format, class_list = source.format, source.class_list
    if class_list and format.numbered:
        return format.name, class_list.names
    if class_list and format.per_image and format.name != "visdrone":
        return format.name, tuple(name for name in class_list.names if normalise_name(name).strip("_") != "background")
    return format.edition(source) or (format.name, None)


@dataclass(frozen=True)
class _SplitReader:
    format: str
    classes: tuple[str, ...]
    ledger: Ledger
    skip_empty: bool

    def read(self, name: str, members: Members, pieces: list[_Piece]) -> Split:
        if members.failure:
            raise members.failure
        if not pieces:
            return unlabelled_split(name, self.format, self.classes, sorted(members.background))
        shapes = _shapes(name, pieces)
        parts = [
            self._build(name, piece, each, several=len(pieces) > 1) for piece, each in zip(pieces, shapes, strict=True)
        ]
        split = replace(concatenate(name, parts), format=self.format)
        if len(parts) > 1:
            check_box_counts(split.paths, np.diff(split.offsets))
            if split.known is not None and split.known.all():
                split = replace(split, known=None)
            if not any(piece.table.header.image_ids for piece in pieces):
                split = replace(split, image_ids=_ids_from_names(split.paths))
        if any(piece.source.format.points for piece in pieces):
            split = self._as_points(split)
        if any(piece.source.table for piece in pieces) and len(set(split.paths)) < len(split):
            repeated = [path for path, count in Counter(split.paths).items() if count > 1]
            self.ledger.notes.add("repeated_images", "Images that are listed more than once", repeated, split=name)
        return self._without_empty(split) if split.labelled else split

    def _build(self, name: str, piece: _Piece, shapes: np.ndarray, *, several: bool) -> Split:
        table, header, paths = piece.table, piece.table.header, piece.paths
        counts = _spread(piece, table.counts, 0)
        check_box_counts(paths, counts)
        offsets, boxes, polygons = offsets_of(counts), table.boxes, table.polygons
        labels, kinds = self._labels(piece)
        if header.fractions:
            for axis in (0, 1):  # in place, as there can be millions of rows: a split is read only once
                boxes[:, axis::2] *= np.repeat(shapes[:, 1 - axis], counts)[:, None]
            if polygons:
                sides = np.repeat(np.repeat(shapes[:, ::-1], counts, axis=0), np.diff(polygons.offsets), axis=0)
                polygons = Polygons(polygons.offsets, polygons.vertices * sides)
        # Without the image, the smallest size that holds the boxes is enough to score.
        for index in np.flatnonzero((shapes <= 0).any(axis=1)).tolist():
            shapes[index] = np.ceil(boxes[offsets[index] : offsets[index + 1], :1:-1].max(axis=0, initial=0)) + 1
        ids: list[int | str] = [""] * len(paths)
        if not header.image_ids or None in piece.entries:
            ids = _ids_from_names(paths)
        if own_ids := header.image_ids:
            ids = [own_ids[n] if isinstance(n, int) else other for n, other in zip(piece.entries, ids, strict=True)]
        known = None
        if several and piece.declared is not None:
            known = np.zeros((len(paths), len(self.classes)), bool)
            known[:, class_places(piece.declared, self.classes)] = True
        if piece.source.table is None:
            note_remarks(table, self.ledger, name)
        return Split(
            name,
            self.format,
            self.classes,
            self._category_ids(piece, header.category_ids),
            ids,
            paths,
            shapes,
            offsets,
            boxes,
            labels,
            kinds,
            area(boxes) if table.areas is None else table.areas,
            labelled=not header.withheld,
            gsds=None if table.gsds is None else _spread(piece, table.gsds, np.nan),
            groups=None if header.frames is None else np.full(len(paths), os.path.dirname(paths[0])),
            known=known,
            polygons=polygons,
            angles=table.angles,
        )

    def _labels(self, piece: _Piece) -> tuple[np.ndarray, np.ndarray]:
        """The rows' labels among the data set's classes, and their kinds."""
        table, names = piece.table, piece.names
        regions = np.array([*map(marks_region, names), False])
        if piece.files and piece.listed and table.header.names is not None:
            unlisted = (class_places(names, piece.listed) == NO_CLASS) & ~regions[:-1]
            if unlisted.any():
                label = int(unlisted.argmax())
                file, row = locate_row(piece.files, table.counts, int((table.labels == label).argmax()))
                raise UserError(
                    f"{file}{piece.source.format.where(file, row)}: the class {names[label]!r} is not one of "
                    f"{', '.join(piece.listed)}. Correct the name, or list all classes in classes.txt."
                )
        lookup = np.where(regions, NO_CLASS, np.append(class_places(names, self.classes), NO_CLASS))
        kinds = np.where(regions[table.labels], Kind.REGION, table.kinds).astype(np.uint8) if regions.any() else None
        return lookup[table.labels], table.kinds if kinds is None else kinds

    def _category_ids(self, piece: _Piece, own: Sequence[int] | None) -> tuple[int, ...]:
        """The files' own numbers where they have some, with free ones for the classes that they lack."""
        if piece.source.format.numbered:
            own = range(len(piece.names))
        if own is None:
            return tuple(range(1, len(self.classes) + 1))
        ids = dict(zip(class_places(piece.names, self.classes).tolist(), own, strict=True))
        free = iter(range(max(own, default=0) + 1, max(own, default=0) + 1 + len(self.classes)))
        return tuple(ids[place] if place in ids else next(free) for place in range(len(self.classes)))

    def _as_points(self, split: Split) -> Split:
        boxes, objects = split.boxes, split.kinds == Kind.OBJECT
        if np.count_nonzero(boxes[:, 0] == boxes[:, 2]) < POINT_SHARE * np.count_nonzero(objects):
            return split
        points = objects & (boxes[:, 0] == boxes[:, 2]) & (boxes[:, 1] == boxes[:, 3])
        if not points.any() or points.sum() < POINT_SHARE * objects.sum():
            return split
        strays, boxes = objects & ~points, boxes.copy()
        boxes[strays] = np.tile((boxes[strays, :2] + boxes[strays, 2:]) / 2, 2)
        paths = [split.paths[image] for image in np.unique(split.owners[strays])]
        message = "Boxes among points, read as their centres"
        self.ledger.notes.add("boxes_among_points", message, paths, count=int(strays.sum()), split=split.name)
        return replace(split, geometry="point", boxes=boxes)

    def _without_empty(self, split: Split) -> Split:
        """Tools also export the images that nobody has opened, which then look like images without objects."""
        filled, notes = np.flatnonzero(np.diff(split.offsets)), self.ledger.notes
        if self.skip_empty and 0 < len(filled) < len(split):
            empty = [split.paths[index] for index in np.flatnonzero(np.diff(split.offsets) == 0)]
            notes.add("unlabelled_images", "Images without objects, left out", empty, split=split.name, problem=False)
            return split.subset(filled)
        tail = split.paths[filled[-1] + 1 :] if len(filled) else []
        if len(tail) >= max(_MANY_IMAGES, len(split) // 2):
            message = "The last images have no objects. If labelling stopped there, add --unlabelled skip"
            notes.add("unfinished_labels", message, tail, split=split.name)
        return split


def note_remarks(table: LabelTable, ledger: Ledger, split: str | None = None) -> None:
    for message, remark in table.header.remarks.items():
        kind = "unused_rows" if remark.problem else "rows"
        ledger.notes.add(kind, message, remark.files, count=remark.count, split=split, problem=remark.problem)


def _spread(piece: _Piece, values: np.ndarray, missing: float) -> np.ndarray:
    """A column of the table, over all of the piece's images."""
    if len(values) == len(piece.paths):
        return values
    spread = np.full((len(piece.paths), *values.shape[1:]), missing, values.dtype)
    spread[[entry is not None for entry in piece.entries]] = values
    return spread


def _shapes(name: str, pieces: Sequence[_Piece]) -> list[np.ndarray]:
    """Each piece's image sizes: as annotated, else from the images. Fractions are always of the image itself."""
    stated = [
        np.zeros((len(piece.paths), 2)) if piece.table.shapes is None else _spread(piece, piece.table.shapes, 0)
        for piece in pieces
    ]
    shapes = np.concatenate(stated).astype(np.int64)
    fractions = np.repeat([piece.table.header.fractions for piece in pieces], list(map(len, stated)))
    paths = [path for piece in pieces for path in piece.paths]
    wanted = np.flatnonzero((shapes <= 0).any(axis=1) | fractions)
    measured, faults = header_shapes([paths[index] for index in wanted.tolist()])
    shapes[wanted] = np.where(measured > 0, measured, shapes[wanted])
    refuse_images(name, [faults[paths[index]] for index in np.flatnonzero(fractions & (shapes <= 0).any(axis=1))])
    return np.split(shapes, np.cumsum(list(map(len, stated)))[:-1])


def _ids_from_names(paths: list[str]) -> list[int | str]:
    """The files' stems; with their folders where the stems alone repeat."""
    ids: list[int | str] = list(stems(paths))
    if len(set(ids)) == len(ids):
        return ids
    start = len(os.path.join(common_folder({path.rpartition(os.sep)[0] or os.sep for path in paths}), ""))
    return [path[start:].rpartition(".")[0].replace(os.sep, "/") for path in paths]
