"""The one annotation model: every reader fills it, and training and scoring read nothing else."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.geometry import oriented
from sora_det.geometry.boxes import area, clip, expand_ranges
from sora_det.geometry.kinds import GeometryName
from sora_det.media.bands import RGB

if TYPE_CHECKING:
    from sora_det.media.reader import PixelReader

NO_CLASS = -1
NAMELESS = "object"
"""The class of shapes that were drawn without one. As a split's only class, it matches any one class."""
_REGION_NAME = re.compile(r"[\W_]*(ignored?([-_ ]?(region|area|zone)s?)?|do(n'?t|[-_ ]?not)[-_ ]?care)[\W_]*")


def marks_region(name: str) -> bool:
    """Whether a class's name says that its boxes are to be ignored."""
    return bool(_REGION_NAME.fullmatch(normalise_name(name)))


def class_places(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """int64: where each name stands in `classes`, as spelt or else in any letter case; or `NO_CLASS`."""
    places = {normalise_name(name): place for place, name in enumerate(classes)} | {
        name: i for i, name in enumerate(classes)
    }
    return np.array([places.get(name, places.get(normalise_name(name), NO_CLASS)) for name in names], np.int64)


class Kind(IntEnum):
    """What a row stands for. Every kind but OBJECT is ignored in training; protocols differ in scoring them."""

    OBJECT = 0
    REGION = 1  # VisDrone's category 0 and classes called "ignored" or "DontCare"; has no class
    FLAGGED = 2  # VisDrone's other rows of score 0, and its "others", which have no class
    CROWD = 3  # COCO's iscrowd
    DIFFICULT = 4  # VOC's and DOTA's difficult, COCO's ignore, TinyPerson's uncertain


class Polygons:
    """The outlines of N rows. `polygons[n]` is float64 `(V, 2)`, x and y; empty for an upright box or a point."""

    def __init__(self, offsets: np.ndarray, vertices: np.ndarray) -> None:
        self.offsets, self.vertices = offsets, vertices

    @staticmethod
    def empty(rows: int) -> Polygons:
        return Polygons(np.zeros(rows + 1, np.int64), np.zeros((0, 2)))

    @staticmethod
    def join(parts: Sequence[Polygons]) -> Polygons:
        return LazyPolygons(partial(_join_polygons, parts))

    def __getitem__(self, row: int) -> np.ndarray:
        return self.vertices[self.offsets[row] : self.offsets[row + 1]]

    def take(self, rows: np.ndarray) -> Polygons:
        return LazyPolygons(partial(_take_polygons, self, rows))

    def shifted(self, by: np.ndarray) -> Polygons:
        return Polygons(self.offsets, self.vertices + by)

    def rectangles(self, boxes: np.ndarray) -> np.ndarray:
        """float64 `(N, 5)`: the least rectangle around each outline. A row without one keeps its box of `boxes`."""
        rows, counts = oriented.from_xyxy(boxes), np.diff(self.offsets)
        quadrilaterals = np.flatnonzero(counts == 4)
        rows[quadrilaterals] = oriented.from_polygons(self.vertices[self.offsets[quadrilaterals, None] + np.arange(4)])
        if others := np.flatnonzero((counts > 2) & (counts != 4)).tolist():
            import cv2

            for row in others:
                origin = self[row][0]  # OpenCV works in float32, which is coarse far into a raster
                centre, sides, degrees = cv2.minAreaRect((self[row] - origin).astype(np.float32))
                rows[row] = *(origin + centre), *sides, np.radians(degrees)
        return rows


class LazyPolygons(Polygons):
    """Made when first looked at. Outlines can be most of a file, and most jobs need none."""

    def __init__(self, load: Callable[[], Polygons]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in ("offsets", "vertices"):
            raise AttributeError(name)
        loaded = self._load()
        self.offsets, self.vertices = loaded.offsets, loaded.vertices
        return getattr(self, name)


def _join_polygons(parts: Sequence[Polygons]) -> Polygons:
    counts = np.concatenate([np.diff(part.offsets) for part in parts])
    return Polygons(offsets_of(counts), np.concatenate([part.vertices for part in parts]))


def _take_polygons(polygons: Polygons, rows: np.ndarray) -> Polygons:
    offsets, places = take_ranges(polygons.offsets, rows)
    return Polygons(offsets, polygons.vertices[places])


@dataclass(frozen=True, eq=False)
class Split:
    """The I images of one split and their N annotation rows, in columns.

    Rows are kept as shipped, neither clipped nor filtered, because official scores count them so.
    `objects` and `ignored` give the cleaned boxes that training uses.

    Attributes:
        name: "train", "val", "test", "test-dev" and so on.
        format: "visdrone", "coco", "yolo", "voc", "dota" and so on; "mixed" for sets of several formats.
        classes: class names, the same in every split of a data set.
        category_ids: each class's id in this split's own files, for result files.
        image_ids: the data set's id of each image, else its file's stem.
        paths: each image's file, which need not exist if only annotations were given.
        shapes: int64 `(I, 2)`, height and width of the upright image.
        offsets: int64 `(I + 1,)`; image i owns rows `offsets[i]:offsets[i + 1]`, in file order.
        boxes: float64 `(N, 4)`, xyxy, in pixels of the upright image.
        labels: int64 `(N,)`, indices into `classes`, or `NO_CLASS`.
        kinds: uint8 `(N,)`, values of `Kind`.
        areas: float64 `(N,)`, COCO's `area` where the file has it, else the box's.
        labelled: False for a split whose labels are withheld.
        windows: int64 `(I, 4)`: left, top, width and height, if the images are parts of their files. `shapes` and
            all coordinates are then the window's.
        gsds: float64 `(I,)`: metres per pixel where the annotations or the georeference say, else NaN.
        groups: `(I,)`: a name or number for each image's flight, sequence or place. "" for none.
        geometry: what an object is. A point's row is a box of no size. Only `as_oriented` gives "oriented";
            `boxes` and `objects` are xyxy all the same.
        known: bool `(I, C)`: the classes that each image was labelled for; None if all were.
        polygons: the outline of each row that was drawn as a polygon or a rotated box. `boxes` encloses it.
        angles: float64 `(N,)`: radians clockwise for rows drawn as rotated boxes, else NaN.
    """

    name: str
    format: str
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    image_ids: list[int | str]
    paths: list[str]
    shapes: np.ndarray
    offsets: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray
    areas: np.ndarray
    labelled: bool = True
    windows: np.ndarray | None = None
    gsds: np.ndarray | None = None
    groups: np.ndarray | None = None
    geometry: GeometryName = "box"
    known: np.ndarray | None = None
    polygons: Polygons | None = None
    angles: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def identify(self) -> tuple[str, str]:
        """The name, and a fingerprint of the images' file names: enough to know the split again after it has moved."""
        names = [os.path.basename(path) for path in self.paths]
        if self.windows is not None:
            names = [f"{name}{window}" for name, window in zip(names, self.windows.tolist(), strict=True)]
        return self.name, hashlib.sha256(b"/".join(sorted(map(os.fsencode, names)))).hexdigest()[:16]

    def window(self, index: int) -> tuple[int, int, int, int] | None:
        """The part of its file that one image is: left, top, width and height. None for the whole file."""
        return None if self.windows is None else tuple(self.windows[index].tolist())

    def gsd(self, index: int) -> float | None:
        """One image's metres per pixel, if the data set states it."""
        return None if self.gsds is None or np.isnan(self.gsds[index]) else float(self.gsds[index])

    def source(
        self, index: int, bands: Sequence[str] = RGB, value_range: tuple[float, float] | None = None
    ) -> PixelReader:
        """One image's pixels, for training and for `Detector`."""
        from sora_det.media.pixels import open_pixels

        return open_pixels(self.paths[index], tuple(bands), value_range, self.window(index))

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's objects, clipped, without those that are lost by it: float32 `(N, 4)` boxes and int64 labels."""
        rows, boxes = self._clean(index, objects=True)
        return boxes, self.labels[rows]

    def oriented_objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """`objects` as float32 `(N, 5)` oriented boxes. One with only a corner past the image's edge stays whole."""
        rows = self._clean(index, objects=True)[0]
        frame = np.array([0, 0, *self.shapes[index, ::-1]])
        return oriented.clip(self.oriented_boxes()[rows], frame).astype(np.float32), self.labels[rows]

    def oriented_boxes(self) -> np.ndarray:
        """float64 `(N, 5)`, not clipped: each row's least rectangle, with the long side as its width. Read only."""
        return self._oriented_boxes

    @cached_property
    def _oriented_boxes(self) -> np.ndarray:
        rows = self.polygons.rectangles(self.boxes) if self.polygons else oriented.from_xyxy(self.boxes)
        return oriented.canonical(rows)

    def as_oriented(self) -> Split:
        """The same rows, to be learned and scored as oriented boxes."""
        if self.geometry == "point":
            raise UserError(
                f"{self.paths[0]}: is labelled with points, which have no angle. Oriented boxes need labels that are "
                "rotated boxes or polygons."
            )
        return self if self.geometry == "oriented" else replace(self, geometry="oriented")

    def ignored(self, index: int) -> np.ndarray:
        """float32 `(M, 4)`: where one image says nothing about background."""
        return self._clean(index, objects=False)[1]

    @property
    def owners(self) -> np.ndarray:
        """int64 `(N,)`: the image of each row."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def clipped_boxes(self) -> np.ndarray:
        """float64 `(N, 4)`: every row, cut to its image."""
        return np.clip(self.boxes, 0, np.repeat(self.shapes[:, [1, 0, 1, 0]], np.diff(self.offsets), axis=0))

    def flaws(self) -> tuple[np.ndarray, np.ndarray]:
        """Two `(N,)` masks: the objects that `objects` drops, and those that it clips by more than rounding."""
        boxes, is_object = self.clipped_boxes(), self.kinds == Kind.OBJECT
        dropped = is_object & ~self._usable(self.boxes, boxes.astype(np.float32))
        return dropped, is_object & ~dropped & (np.abs(boxes - self.boxes) > 0.1).any(axis=1)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Split:
        """The images at `indices`, in that order; or those that a mask marks."""
        picked = np.arange(len(self))[np.asarray(indices) if len(indices) else slice(0)]
        offsets, rows = take_ranges(self.offsets, picked)
        columns: dict[str, Any] = {
            name: column[places]
            for names, places in ((_IMAGE_COLUMNS, picked), (_ROW_COLUMNS, rows))
            for name in names
            if (column := getattr(self, name)) is not None
        }
        return replace(
            self,
            image_ids=[self.image_ids[index] for index in picked.tolist()],
            paths=[self.paths[index] for index in picked.tolist()],
            offsets=offsets,
            polygons=self.polygons and self.polygons.take(rows),
            **columns,
        )

    def with_classes(self, names: Sequence[str], *, allow_extra: bool = False) -> Split:
        """The same rows, labelled by their place in `names`. Classes are matched by name, ignoring letter case.

        With `allow_extra`, `names` may hold classes that this split lacks. They get category ids that are free.
        """
        names = tuple(names)
        if names == self.classes:
            return self
        if self.classes == (NAMELESS,) and len(names) == 1:
            return replace(self, classes=names)
        places = {normalise_name(name): place for place, name in enumerate(names)}
        ids = dict(zip(map(normalise_name, self.classes), self.category_ids, strict=True))
        if len(places) < len(names):
            raise UserError(f"The classes {', '.join(names)} hold one name twice. List each class once.")
        unknown = [name for name in names if normalise_name(name) not in ids]
        missing = [name for name in self.classes if normalise_name(name) not in places]
        if missing or not (allow_extra or all(map(marks_region, unknown))):  # earlier weights learned DontCare
            raise UserError(
                f"The classes asked for differ from those of the data's {self.name} split. "
                f"Unknown to the data: {', '.join(unknown) or 'none'}. "
                f"In the data, but missing from the list: {', '.join(missing) or 'none'}. "
                "Correct the names, or use weights trained on these classes."
            )
        ids.update(
            {normalise_name(name): free for free, name in enumerate(unknown, max(self.category_ids, default=0) + 1)}
        )
        lookup = np.array([*(places[normalise_name(name)] for name in self.classes), NO_CLASS], np.int64)
        known = None
        if self.known is not None:
            known = np.zeros((len(self), len(names)), bool)
            known[:, lookup[:-1]] = self.known
        category_ids = tuple(map(ids.__getitem__, places))
        return replace(self, classes=names, category_ids=category_ids, labels=lookup[self.labels], known=known)

    def among(self, names: Sequence[str]) -> Split:
        """`with_classes` for joining data sets: the classes that this one lacks are marked as not `known`."""
        if len(names) == len(self.classes):
            return self.with_classes(names)
        known = np.ones((len(self), len(self.classes)), bool) if self.known is None else self.known
        return replace(self, known=known).with_classes(names, allow_extra=True)

    def _usable(self, boxes: np.ndarray, clipped: np.ndarray) -> np.ndarray:
        """Which objects are left in their image: boxes with some area, or points within half a pixel of it."""
        return (np.abs(clipped - boxes) <= 0.5).all(axis=1) if self.geometry == "point" else area(clipped) > 0

    def _clean(self, index: int, *, objects: bool) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of an image's usable objects, or of its other rows, and their clipped boxes."""
        rows = slice(self.offsets[index], self.offsets[index + 1])
        height, width = self.shapes[index]
        boxes = clip(self.boxes[rows], width, height).astype(np.float32)
        usable = self._usable(self.boxes[rows], boxes) if objects else area(boxes) > 0
        keep = ((self.kinds[rows] == Kind.OBJECT) == objects) & usable
        return rows.start + np.flatnonzero(keep), boxes[keep]


_IMAGE_COLUMNS = ("shapes", "windows", "gsds", "groups", "known")
_ROW_COLUMNS = ("boxes", "labels", "kinds", "areas", "angles")


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """`Split.offsets` for images with these numbers of rows."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def take_ranges(offsets: np.ndarray, picked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the ranges between `offsets`, those `picked`: their new offsets, and the old place of each element."""
    counts = np.diff(offsets)[picked]
    owners, places = expand_ranges(counts)
    return offsets_of(counts), offsets[picked][owners] + places


def concatenate(name: str, parts: Sequence[Split]) -> Split:
    """One split from several that have the same classes and geometry."""
    if len(parts) == 1:
        return replace(parts[0], name=name)
    columns: dict[str, Any] = {
        column: np.concatenate([_filled(part, column) for part in parts])
        for column in (*_IMAGE_COLUMNS, *_ROW_COLUMNS)
        if any(getattr(part, column) is not None for part in parts)
    }
    if any(part.polygons for part in parts):
        columns["polygons"] = Polygons.join([part.polygons or Polygons.empty(len(part.boxes)) for part in parts])
    image_ids = [image_id for part in parts for image_id in part.image_ids]
    if len(set(image_ids)) < len(image_ids):
        image_ids = [f"{number}/{image_id}" for number, part in enumerate(parts, 1) for image_id in part.image_ids]
    same_ids = all(part.category_ids == parts[0].category_ids for part in parts)
    return replace(
        parts[0],
        name=name,
        format=parts[0].format if len({part.format for part in parts}) == 1 else "mixed",
        category_ids=parts[0].category_ids if same_ids else tuple(range(1, len(parts[0].classes) + 1)),
        image_ids=image_ids,
        paths=[path for part in parts for path in part.paths],
        offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        labelled=all(part.labelled for part in parts),
        **columns,
    )


def _filled(split: Split, column: str) -> np.ndarray:
    """A column, or what stands for its absence."""
    values = getattr(split, column)
    if column == "groups":
        return np.full(len(split), "") if values is None else values.astype(str)
    if values is not None:
        return values
    if column == "windows":
        return np.hstack([np.zeros_like(split.shapes), split.shapes[:, ::-1]])
    if column == "known":
        return np.ones((len(split), len(split.classes)), bool)
    return np.full(len(split) if column in _IMAGE_COLUMNS else len(split.boxes), np.nan)


def joined_classes(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Every class of these lists once, as it is first spelt."""
    spellings: dict[str, str] = {}
    for names in lists:
        for name in names:
            spellings.setdefault(normalise_name(name), name)
    return tuple(spellings.values())
