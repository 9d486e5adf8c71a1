"""VisDrone: DET has a text file for each image, VID and MOT one for each folder of `sequences`."""

from __future__ import annotations

import os
import re
from functools import partial

import numpy as np

from sora_det.common.limits import MAX_COORDINATE
from sora_det.datasets.annotations import Kind
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.readers.folders import LABEL_FOLDER, Folder, Tree, stem
from sora_det.datasets.readers.layout import rows_beyond
from sora_det.datasets.readers.mot import by_frame
from sora_det.datasets.readers.source import ClassList, Format
from sora_det.datasets.readers.table import LabelTable, TableHeader
from sora_det.datasets.readers.text import line_of_row, look_like, numbers, read_rows, refuse_rows

CLASSES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
CATEGORIES = ("ignored regions", *CLASSES, "others")
"""The names of the numbers in its files."""

_REGION, _OTHERS = 0, 11
_COLUMNS = "left,top,width,height,score,category,truncation,occlusion"
_ROW = re.compile(r"[-+\d.eE]+(\s*[,;]\s*[-+\d.eE]+){5,}")
_VIDEO_ROW = re.compile(r"[\d.eE+]+(\s*,\s*[-+\d.eE]+){9}")
_SHIPPED_NAME = re.compile(r"visdrone.*det", re.IGNORECASE)


def is_shipped(folder: Folder) -> bool:
    """Whether a folder lies in one that is named as VisDrone-DET's are."""
    return bool(_SHIPPED_NAME.search(os.path.basename(os.path.dirname(folder.path))))


def _claim(row: re.Pattern[str], tree: Tree, folder: Folder, files: list[str]) -> list[str]:
    if folder.name.lower() == "annotations" and is_shipped(folder):
        return files if row is _ROW else []
    # Result files have the same columns, so below the root only its name or its images mark a folder as ground truth.
    names = tree.below_root(folder.path)
    likely = not names or any(map(LABEL_FOLDER.search, names)) or folder.images
    return files if likely and look_like(files, row) else []


def _read(files: list[str], _: ClassList | None) -> LabelTable:
    columns = cached_columns("visdrone", files, partial(_read_files, files, 0))
    return _table(columns["rows"], columns["counts"])


def _read_video(files: list[str], _: ClassList | None) -> LabelTable:
    rows = cached_columns("visdrone-vid", files, partial(_read_files, files, 2))["rows"]
    order, frames, counts = by_frame(files[0], rows[:, 0])
    table = _table(rows[order, 2:], counts)
    table.header.frames = frames
    return table


def _table(rows: np.ndarray, counts: np.ndarray) -> LabelTable:
    boxes = rows[:, :4].astype(np.float64)
    for axis in (0, 1):  # in place: there can be millions of rows
        boxes[:, 2 + axis] += rows[:, axis]
    score, category = rows[:, 4], rows[:, 5].astype(np.int8)
    kinds = np.full(len(rows), Kind.OBJECT, np.uint8)
    kinds[(score == 0) | (category == _OTHERS)] = Kind.FLAGGED
    kinds[category == _REGION] = Kind.REGION
    category[category == _OTHERS] = _REGION
    return LabelTable(TableHeader(list(CLASSES), declared=True), counts, boxes, category - 1, kinds)


def _read_files(files: list[str], first: int) -> Columns:
    """`first` columns come before the box."""
    columns = read_rows(files, first + 8, ",", partial(_parse_line, first), video=bool(first))
    rows = columns["rows"][:, : first + 6]
    refuse = partial(refuse_rows, files, columns["counts"])
    refuse(rows_beyond(rows, MAX_COORDINATE), "holds a number that is not a pixel position. Correct it")
    refuse(
        (rows[:, -2] != 0) & (rows[:, -2] != 1),
        "has a score other than 0 or 1, as result files do. Give the ground truth as the data",
    )
    refuse(~np.isin(rows[:, -1], range(_OTHERS + 1)), "has a category outside 0 to 11. Correct it")
    small = rows.astype(np.int32)  # whole numbers, as shipped, take half the room in the cache
    return {"rows": small if np.array_equal(small, rows) else rows, "counts": columns["counts"]}


def _parse_line(first: int, line: str) -> list[float]:
    fields = line.split(",")
    if len(fields) not in ((first + 8,) if first else (6, 8)):
        raise ValueError(f"should be {'frame,id,' * bool(first)}{_COLUMNS}. Correct or remove it")
    return [*numbers(fields), 0, 0][: first + 8]


def _frames(tree: Tree, path: str) -> list[str | None]:
    places: tuple[list[str], ...] = (["..", "sequences"], ["..", "images"], [".."], [])
    return [tree.descend(os.path.dirname(path), [*place, stem(path)]) for place in places]


FORMAT = Format(
    "visdrone",
    "VisDrone",
    ".txt",
    partial(_claim, _ROW),
    _read,
    per_image=True,
    edition=lambda source: ("visdrone", CLASSES),
    where=line_of_row,
)
VIDEO = Format(
    "visdrone",
    "VisDrone-VID",
    ".txt",
    partial(_claim, _VIDEO_ROW),
    _read_video,
    edition=lambda source: ("visdrone-vid", CLASSES),
    frames=_frames,
)
