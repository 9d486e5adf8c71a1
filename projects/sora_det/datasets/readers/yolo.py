"""YOLO: for each image, rows of `class cx cy w h` or of a class and a polygon, in fractions of its sides."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from sora_det.common.limits import MAX_CLASSES
from sora_det.datasets.annotations import Polygons, offsets_of
from sora_det.datasets.readers.layout import rows_beyond
from sora_det.datasets.readers.source import ClassList, Format
from sora_det.datasets.readers.table import LabelTable, TableHeader, cached_table
from sora_det.datasets.readers.text import line_of_row, locate_row, look_like, read_ragged, refuse_rows

_ROW = re.compile(r"[-+\d.eE]+(\s+[-+\d.][-+\d.,eE]*){4,}")
_NOT_A_ROW = "should be `class cx cy w h`, or a class and a polygon's points. Correct or remove it"
_NOT_FRACTIONS = "is not in fractions of the image's size. Divide x by the width and y by the height"
_FURTHEST = 2

Refuse = Callable[[np.ndarray, str], None]


def _read(files: list[str], class_list: ClassList | None) -> LabelTable:
    keypoints = bool(class_list and class_list.keypoints)
    table = cached_table("yolo" + "-keypoints" * keypoints, files, partial(_read_files, files, keypoints))
    if class_list:
        fault = f"has a class outside 0 to {len(class_list.names) - 1}. Correct the first number, or add the class to"
        refuse_rows(files, table.counts, table.labels >= len(class_list.names), f"{fault} {class_list.path}")
    return table


def _read_files(files: list[str], keypoints: bool) -> LabelTable:
    values, lengths, counts = read_ragged(files)
    header, refuse = TableHeader(fractions=True), partial(refuse_rows, files, counts)
    refuse(lengths < 5, _NOT_A_ROW)
    polygons = None
    if (lengths == 5).all():
        rows = values.reshape(-1, 5)
    else:
        starts = offsets_of(lengths)[:-1]
        rows = values[starts[:, None] + np.arange(5)]
        if keypoints or _has_keypoints(values, lengths):
            meaning, outlined = "keypoints", np.zeros(len(rows), bool)
        else:
            meaning, outlined = _further_columns(values, lengths, counts, rows, refuse)
        if (further := (lengths > 5) & ~outlined).any():
            message = f"YOLO rows read as a box with {meaning}"
            header.remark(
                message, locate_row(files, counts, int(further.argmax()))[0], int(further.sum()), problem=False
            )
        if outlined.any():
            polygons = _polygons(values, lengths, outlined, rows, refuse)
    refuse(rows_beyond(rows[:, :1], MAX_CLASSES - 1), "does not start with a class's number. Correct it")
    labels = rows[:, 0].astype(np.int16)
    refuse((labels != rows[:, 0]) | (labels < 0), "does not start with a class's number. Correct it")
    refuse(rows_beyond(rows[:, 1:], _FURTHEST), _NOT_FRACTIONS)
    boxes = np.empty((len(rows), 4))
    for axis in (0, 1):  # in place: there can be millions of rows
        low, high = boxes[:, axis], boxes[:, 2 + axis]
        np.divide(rows[:, 3 + axis], 2, out=high)
        np.subtract(rows[:, 1 + axis], high, out=low)
        high += rows[:, 1 + axis]
    return LabelTable(header, counts, boxes, labels, np.zeros(len(rows), np.uint8), polygons=polygons)


def _has_keypoints(values: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether every box is followed by the same number of points with a visibility of 0, 1 or 2."""
    length = int(lengths[0])
    regular = length > 5 and length % 3 == 2 and (lengths == length).all()
    return bool(regular and np.isin(values.reshape(-1, length)[:, 7::3], (0, 1, 2)).all())


def _further_columns(
    values: np.ndarray, lengths: np.ndarray, counts: np.ndarray, rows: np.ndarray, refuse: Refuse
) -> tuple[str, np.ndarray]:
    """What the rows of six and seven numbers hold besides a box, and which rows are polygons.

    A track id is whole and occurs once in a file, which tells it from an angle or a triangle's coordinate.
    """
    starts, owners = offsets_of(lengths)[:-1], np.repeat(np.arange(len(counts)), counts)

    def column(marked: np.ndarray, place: int) -> np.ndarray:
        return values[starts[marked] + place]

    def scores(marked: np.ndarray, place: int) -> bool:
        return bool(((column(marked, place) > 0) & (column(marked, place) <= 1)).all())

    def tracks(marked: np.ndarray, place: int) -> bool:
        ids = column(marked, place)
        if not (np.isfinite(ids).all() and (ids % 1 == 0).all()):
            return False
        keys = np.stack([owners[marked], rows[marked, 0], ids])[:, ids >= 0]  # -1 is a box without a track
        return not (np.diff(keys[:, np.lexsort(keys)]) == 0).all(axis=0).any()

    six, seven, outlined = lengths == 6, lengths == 7, lengths > 7
    refuse(outlined & (lengths % 2 == 0), _NOT_A_ROW)
    meaning = "a score and a track id"
    if seven.any():
        tracked = (scores(seven, 5) and tracks(seven, 6)) or (tracks(seven, 5) and scores(seven, 6))
        if not tracked or (outlined.any() and max(column(seven, 5).max(), column(seven, 6).max()) <= 1):
            if not outlined.any():
                refuse(
                    seven,
                    "may be a triangle, or a box with two more numbers that are not a score and a track id. "
                    "Keep the first five numbers of a box, or repeat a triangle's last point",
                )
            outlined |= seven
    if six.any():
        if tracks(six, 1) and scores(six, 5) and column(six, 3).all() and (column(six, 1).any() or six.sum() == 1):
            meaning = "a track id before it"
            rows[six, 1:] = values[starts[six, None] + np.arange(2, 6)]
        elif scores(six, 5) or tracks(six, 5):
            meaning = "a track id" if tracks(six, 5) else "a score"
        else:
            fault = "has a sixth number that is not a score or a track id. If it is an angle, write the four corners"
            refuse(six, f"{fault}; else remove it")
    return meaning, outlined


def _polygons(
    values: np.ndarray, lengths: np.ndarray, outlined: np.ndarray, rows: np.ndarray, refuse: Refuse
) -> Polygons:
    """The outlines of the rows marked, whose boxes are written into `rows`."""
    coordinates = np.repeat(outlined, lengths)
    coordinates[offsets_of(lengths)[:-1]] = False
    polygons = Polygons(offsets_of(np.where(outlined, lengths // 2, 0)), values[coordinates].reshape(-1, 2))
    firsts = polygons.offsets[:-1][outlined]
    low, high = (extreme.reduceat(polygons.vertices, firsts) for extreme in (np.minimum, np.maximum))
    far = outlined.copy()
    far[outlined] = rows_beyond(np.hstack([low, high]), _FURTHEST)
    refuse(far, _NOT_FRACTIONS)
    rows[outlined, 1:] = np.hstack([(low + high) / 2, high - low])
    return polygons


FORMAT = Format(
    "yolo",
    "YOLO",
    ".txt",
    lambda tree, folder, files: files if look_like(files, _ROW) else [],
    _read,
    per_image=True,
    numbered=True,
    points=True,
    where=line_of_row,
)
