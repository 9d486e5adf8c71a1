"""MOTChallenge sequences, which CVAT also exports: `gt/gt.txt` beside the frames in `img1`."""

from __future__ import annotations

import os
from functools import partial

import numpy as np

from sora_det.common.limits import MAX_CLASSES, MAX_COORDINATE
from sora_det.datasets.annotations import NAMELESS, NO_CLASS, Kind
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.readers.folders import Folder, Tree, stem
from sora_det.datasets.readers.layout import rows_beyond
from sora_det.datasets.readers.source import ClassList, Format
from sora_det.datasets.readers.table import LabelTable, TableHeader
from sora_det.datasets.readers.text import numbers, read_rows, read_start, refuse_rows
from sora_det.geometry.boxes import from_xywh


def by_frame(path: str, column: np.ndarray) -> tuple[np.ndarray, list[int], np.ndarray]:
    """For a file's frame numbers: the order that sorts its rows, the frames from 0, and the rows in each."""
    bad = (column < 1) | (column % 1 != 0)
    refuse_rows([path], np.array([len(column)]), bad, "does not start with a frame's number, from 1. Correct it")
    frames, counts = np.unique(column.astype(np.int64) - 1, return_counts=True)
    return np.argsort(column, kind="stable"), frames.tolist(), counts


def _claim(tree: Tree, folder: Folder, files: list[str]) -> list[str]:
    named = [file for file in files if stem(file).lower() == "gt"] if len(files) < 100 else []
    return [file for file in named if folder.name.lower() == "gt" or read_start(file).count(",") >= 5]


def _read(files: list[str], class_list: ClassList | None) -> LabelTable:
    """Without a class list the numbers serve as names, and rows that do not count have no class."""
    rows = cached_columns("mot", files, partial(_read_file, files))["rows"]
    counted, classes = rows[:, 6] != 0, rows[:, 7].astype(np.int64)
    if class_list:
        names, labels = list(class_list.names), np.maximum(classes, 1) - 1
        unnamed = (labels >= len(names)) | ((classes < 1) & (len(names) > 1))
        fault = f"has a class that {class_list.path} does not list. Correct the eighth number, or the list"
        refuse_rows(files, np.array([len(rows)]), unnamed & counted, fault)
        labels[unnamed] = NO_CLASS
    else:
        used = np.unique(classes[counted])
        names = [str(number) if number >= 0 else NAMELESS for number in used.tolist()]
        labels = np.where(counted, np.searchsorted(used, classes), NO_CLASS)
    order, frames, counts = by_frame(files[0], rows[:, 0])
    kinds = np.where(counted, Kind.OBJECT, Kind.FLAGGED).astype(np.uint8)
    header = TableHeader(names, declared=bool(class_list), frames=frames)
    return LabelTable(header, counts, from_xywh(rows[order, 2:6]), labels[order], kinds[order])


def _read_file(files: list[str]) -> Columns:
    columns = read_rows(files, 9, ",", _parse_line, video=True)
    rows, refuse = columns["rows"][:, :8], partial(refuse_rows, files, columns["counts"])
    refuse(rows_beyond(rows, MAX_COORDINATE), "holds a number that is not a pixel position. Correct it")
    refuse(~np.isin(rows[:, 7], range(-1, MAX_CLASSES)), "has no class number in its eighth place. Correct it")
    return {"rows": rows}


def _parse_line(line: str) -> list[float]:
    if not 5 <= line.count(",") <= 9:
        raise ValueError("should be frame,id,left,top,width,height,counted,class,visibility. Correct or remove it")
    row = numbers(line.split(","))
    if len(row) == 10:  # MOT15 ends in a position in the world, and has no classes
        del row[7:]
    return row + [1.0, -1.0, 1.0][len(row) - 6 :]


def _frames(tree: Tree, path: str) -> list[str | None]:
    places: tuple[list[str], ...] = (["img1"], ["..", "img1"], ["images"], ["..", "images"], ["..", "img"], [], [".."])
    return [tree.descend(os.path.dirname(path), place) for place in places]


FORMAT = Format("mot", "MOT", ".txt", _claim, _read, frames=_frames)
