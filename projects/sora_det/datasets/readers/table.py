"""What a reader makes of annotation files: records in columns, before any image is looked for."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES, MAX_COORDINATE, MAX_NAME_LETTERS
from sora_det.datasets.annotations import NAMELESS, Kind, Polygons, offsets_of, take_ranges
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.notes import MAX_EXAMPLES
from sora_det.datasets.readers.layout import check_class_count, rows_beyond
from sora_det.media.locations import printable

POINT_SHARE = 0.98
"""Data is of points if this share of its objects are; the rest are taken for slips."""


class Remark(msgspec.Struct):
    """`count` rows that were left out (a `problem`) or read in a way worth telling, and their first files."""

    problem: bool
    count: int = 0
    files: list[str] = []


class TableHeader(msgspec.Struct):
    """The part of a table that is not arrays.

    Attributes:
        names: what the labels index; None if they are class numbers, which a class list names.
        declared: whether the file lists `names`, so that they need not all be in use and their order counts.
        category_ids: the file's id for each name.
        images: each record's image as the file names it; empty where each record is a file of its own.
        image_ids: the file's id for each record.
        subsets: the split that the file gives for each record.
        frames: each record's place in a video, from 0, in place of `images`.
        length: the video's number of frames, if stated.
        unlabelled: the records that nobody has labelled yet.
        withheld: whether the file only lists images.
        fractions: whether coordinates are shares of the image's sides.
        outlines: whether the file has polygons that are not in the table.
    """

    names: list[str] | None = None
    declared: bool = False
    category_ids: list[int] | None = None
    images: list[str] = []
    image_ids: list[int | str] | None = None
    subsets: list[str] = []
    frames: list[int] | None = None
    length: int | None = None
    unlabelled: list[int] = []
    withheld: bool = False
    fractions: bool = False
    outlines: bool = False
    remarks: dict[str, Remark] = {}

    def remark(self, message: str, file: str, count: int = 1, *, problem: bool = True) -> None:
        remark = self.remarks.get(message) or self.remarks.setdefault(message, Remark(problem))
        remark.count += count
        if len(remark.files) < MAX_EXAMPLES and (name := printable(file)) not in remark.files:
            remark.files.append(name)


@dataclass(eq=False)
class LabelTable:
    """I records, one for each image, with `counts` of the N rows each. The columns are those of `Split`."""

    header: TableHeader
    counts: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray
    shapes: np.ndarray | None = None
    gsds: np.ndarray | None = None
    areas: np.ndarray | None = None
    angles: np.ndarray | None = None
    polygons: Polygons | None = None

    def take(self, records: Sequence[int]) -> LabelTable:
        """A copy with only these records. The header stays as it is."""
        picked = np.array(records, np.int64)
        rows = take_ranges(offsets_of(self.counts), picked)[1]
        shapes, gsds = (None if each is None else each[picked] for each in (self.shapes, self.gsds))
        areas, angles = (None if each is None else each[rows] for each in (self.areas, self.angles))
        columns = self.counts[picked], self.boxes[rows], self.labels[rows], self.kinds[rows]
        return LabelTable(
            self.header, *columns, shapes, gsds, areas, angles, self.polygons and self.polygons.take(rows)
        )


def cached_table(kind: str, files: Sequence[str], read: Callable[[], LabelTable]) -> LabelTable:
    """`read()`, or what it gave before if none of `files` has changed."""

    def as_columns() -> Columns:
        table = read()
        values = {field.name: getattr(table, field.name) for field in fields(table)}
        values["header"] = np.frombuffer(msgspec.json.encode(table.header), np.uint8)
        if table.polygons:
            values |= {"vertex_offsets": table.polygons.offsets, "vertices": table.polygons.vertices}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    columns = cached_columns(kind, files, as_columns)
    header = msgspec.json.decode(columns.pop("header").tobytes(), type=TableHeader)
    polygons = Polygons(columns.pop("vertex_offsets"), columns.pop("vertices")) if "vertices" in columns else None
    return LabelTable(header, polygons=polygons, **columns)


def rotated_corners(x: float, y: float, width: float, height: float, angle: float) -> list[float]:
    """x and y of the corners of a box that is turned clockwise by `angle` radians about its centre, `x` and `y`."""
    cos, sin = math.cos(angle) / 2, math.sin(angle) / 2
    ax, ay, bx, by = width * cos, width * sin, -height * sin, height * cos
    return [x - ax - bx, y - ay - by, x + ax - bx, y + ay - by, x + ax + bx, y + ay + by, x - ax + bx, y - ay + by]


def ellipse_reach(radius_x: float, radius_y: float, angle: float) -> tuple[float, float]:
    """Half the width and height of the upright box around a turned ellipse."""
    cos, sin = math.cos(angle), math.sin(angle)
    return math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)


class Recorder:
    """Builds a table: call `image`, then add its shapes. A ValueError says what is wrong with a shape."""

    def __init__(self, *, fractions: bool = False) -> None:
        self.header = TableHeader(fractions=fractions)
        self.file = ""
        self._names: dict[str, int] = {}
        self._rows: list[float] = []
        self._blocks: list[np.ndarray] = []
        self._count = 0
        self._files: list[str] = []
        self._records = array("d")  # height, width, GSD and first row
        self._outlines = array("d")  # row, vertices and angle
        self._vertices = array("d")
        self._points = array("q")

    def declare(self, names: Sequence[str]) -> None:
        for name in names:
            self._label(name)
        self.header.declared = bool(names)

    def image(self, file: str, height: float = 0, width: float = 0, *, gsd: float = math.nan) -> None:
        """Start the next record, which comes from `file`. A size of zero is read from the image."""
        if not abs(height) + abs(width) < MAX_COORDINATE:
            raise ValueError("its image size is not a width and height in pixels")
        if len(self._rows) > 1 << 16:
            self._blocks.append(np.array(self._rows, np.float64))
            self._rows.clear()
        self.file = file
        self._files.append(file)
        self._records.extend((height, width, gsd, self._count))

    def box(self, name: str, left: float, top: float, right: float, bottom: float, kind: int = Kind.OBJECT) -> None:
        label = self._names.get(name)
        self._rows += (left, top, right, bottom, self._label(name) if label is None else label, kind)
        self._count += 1

    def polygon(self, name: str, xys: Sequence[float], kind: int = Kind.OBJECT, angle: float = math.nan) -> None:
        """`xys` holds x and y of each vertex."""
        if len(xys) < 4 or len(xys) % 2:
            raise ValueError("a polygon needs x and y of its vertices")
        self._outlines.extend((self._count, len(xys) // 2, angle))
        self._vertices.extend(xys)
        xs, ys = xys[::2], xys[1::2]
        self.box(name, min(xs), min(ys), max(xs), max(ys), kind)

    def rotated(
        self, name: str, x: float, y: float, width: float, height: float, angle: float, kind: int = Kind.OBJECT
    ) -> None:
        self.polygon(name, rotated_corners(x, y, width, height, angle), kind, angle)

    def point(self, name: str, x: float, y: float, kind: int = Kind.OBJECT) -> None:
        self._points.append(self._count)
        self.box(name, x, y, x, y, kind)

    def skip(self, shapes: str) -> None:
        """Count a shape that is no box, polygon or point. `shapes` names its kind, in the plural."""
        self.header.remark(f"Shapes that are not read, being {shapes}", self.file)

    def finish(self, where: Callable[[str, int], str] | None = None) -> LabelTable:
        """`where` gives the line of a file's nth row, to follow its name in an error."""
        rows = np.concatenate([*self._blocks, self._rows]).reshape(-1, 6)
        records = np.array(self._records).reshape(-1, 4)
        starts = records[:, 3].astype(np.int64)
        owners = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
        polygons, angles = self._polygons()
        bad = rows_beyond(rows, MAX_COORDINATE)
        if polygons:
            vertices = np.flatnonzero(rows_beyond(polygons.vertices, MAX_COORDINATE))
            bad[np.searchsorted(polygons.offsets, vertices, side="right") - 1] = True
        if bad.any():
            file = self._files[record := owners[row := int(bad.argmax())]]
            place = where(file, row - starts[record]) if where else ""
            if self.header.images:
                place = f", image {self.header.images[record]!r}"
            raise UserError(f"{file}{place}: a shape has a number that is not a pixel position. Correct or remove it.")

        keep: slice | np.ndarray = slice(None)
        if 0 < len(self._points) < POINT_SHARE * np.count_nonzero(rows[:, 5] == Kind.OBJECT):
            message = "Points that are not used, since other objects are boxes"
            self.header.remark(message, self._files[owners[self._points[0]]], len(self._points))
            keep = np.delete(np.arange(len(rows)), self._points)
            polygons = polygons and polygons.take(keep)
        if "" in self._names and len(self._names) > 1:
            nameless = owners[rows[:, 4] == self._names[""]]
            self.header.remark(f"Shapes without a class, read as {NAMELESS!r}", self._files[nameless[0]], len(nameless))
        self.header.names = [name or NAMELESS for name in self._names]
        rows = rows[keep]
        return LabelTable(
            self.header,
            np.bincount(owners[keep], minlength=len(starts)),
            rows[:, :4].copy(),
            rows[:, 4].astype(np.int16),
            rows[:, 5].astype(np.uint8),
            shapes=records[:, :2].copy(),
            gsds=None if np.isnan(records[:, 2]).all() else records[:, 2].copy(),
            angles=None if angles is None else angles[keep],
            polygons=polygons,
        )

    def _label(self, name: str) -> int:
        name = name.strip()
        if len(name) > MAX_NAME_LETTERS:
            raise ValueError(f"a class's name has over {MAX_NAME_LETTERS:,} letters")
        label = self._names.setdefault(name, len(self._names))
        if label >= MAX_CLASSES:
            check_class_count(label + 1, self.file)
        return label

    def _polygons(self) -> tuple[Polygons | None, np.ndarray | None]:
        if not self._outlines:
            return None, None
        rows, sizes, turns = np.array(self._outlines).reshape(-1, 3).T
        counts, angles = np.zeros(self._count, np.int64), np.full(self._count, np.nan)
        counts[rows.astype(np.int64)], angles[rows.astype(np.int64)] = sizes, turns
        polygons = Polygons(offsets_of(counts), np.array(self._vertices).reshape(-1, 2))
        return polygons, None if np.isnan(turns).all() else angles
