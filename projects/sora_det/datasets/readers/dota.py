"""DOTA: for each image, rows of four corners, a class, and whether the object is difficult."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from functools import partial

import numpy as np

from sora_det.common.limits import MAX_COORDINATE, MAX_NAME_LETTERS
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Kind, Polygons
from sora_det.datasets.readers.layout import check_class_count, rows_beyond
from sora_det.datasets.readers.source import Format
from sora_det.datasets.readers.table import LabelTable, TableHeader, cached_table
from sora_det.datasets.readers.text import locate_row, look_like, read_lines, row_error
from sora_det.geometry.polygons import bounds

_ROW = re.compile(r"([-+]?\d[\d.eE+-]*[\s,]+){8}[^\W\d].*")
_HEADER = re.compile(r"([a-z ]+):(.*)", re.IGNORECASE)
_KINDS = {"0": Kind.OBJECT, "1": Kind.DIFFICULT, "2": Kind.DIFFICULT}  # 2 marks objects that a crop cuts
_NOT_A_ROW = "should be `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`. Correct or remove it"
_BATCH_ROWS = 50_000


def _read_files(files: list[str]) -> LabelTable:
    """NumPy parses the corners of many rows at once, and each distinct rest of a row is parsed once."""
    rests: dict[str, int] = {}
    tables, batch, counts, gsds = [np.zeros((0, 9))], [], [], []
    for number, path in enumerate(progress(files, "Reading annotations", unit="file"), 1):
        rows, gsd = _rows(path)
        batch += [line.replace(",", " ") for _, line in rows]
        counts.append(len(rows))
        gsds.append(gsd)
        if batch and (len(batch) >= _BATCH_ROWS or number == len(files)):
            tables.append(_parse(batch, rests))
            batch.clear()
    table, refuse = np.concatenate(tables), partial(_refuse, files, np.array(counts))
    corners, places = table[:, :8].reshape(-1, 4, 2), table[:, 8].astype(np.int64)
    meanings = [_class_and_kind(rest) for rest in rests]
    refuse(np.array([not 0 < len(name) <= MAX_NAME_LETTERS for name, _ in meanings], bool)[places], _NOT_A_ROW)
    refuse(rows_beyond(table[:, :8], MAX_COORDINATE), "has a number that is not a pixel position. Correct or remove it")
    names: dict[str, int] = {}
    labels = np.array([names.setdefault(name, len(names)) for name, _ in meanings], np.int64)[places]
    check_class_count(len(names), locate_row(files, np.array(counts), int(labels.argmax()))[0] if names else "")
    return LabelTable(
        TableHeader(names=list(names)),
        np.array(counts, np.int64),
        bounds(corners),
        labels.astype(np.int16),
        np.array([kind for _, kind in meanings], np.uint8)[places],
        gsds=None if np.isnan(gsds).all() else np.array(gsds),
        polygons=Polygons(4 * np.arange(len(table) + 1), corners.reshape(-1, 2)) if len(table) else None,
    )


def _parse(rows: list[str], rests: dict[str, int]) -> np.ndarray:
    """`(N, 9)`: the corners, and the number in `rests` of what follows them. That is "" in a faulty row."""
    with suppress(ValueError, IndexError):
        places = [rests.setdefault(row.split(None, 8)[8], len(rests)) for row in rows]
        return np.column_stack([np.loadtxt(rows, usecols=range(8), comments=None, ndmin=2), places])
    table = np.zeros((len(rows), 9))
    table[:, 8] = rests.setdefault("", len(rests))
    if len(rows) > 1:  # halve until the first fault is found; the rows after it do not matter
        half = len(rows) // 2
        table[:half] = _parse(rows[:half], rests)
        if (table[:half, 8] != rests[""]).all():
            table[half:] = _parse(rows[half:], rests)
    return table


def _class_and_kind(rest: str) -> tuple[str, Kind]:
    """From what follows a row's corners. The class is "" if that is nothing, or starts like a ninth number."""
    words = rest.split()
    kind = _KINDS[words.pop()] if len(words) > 1 and words[-1] in _KINDS else Kind.OBJECT
    return "" if len(words) > 1 and not words[0][0].isalpha() else " ".join(words), kind


def _refuse(files: list[str], counts: np.ndarray, bad: np.ndarray, fault: str) -> None:
    if bad.any():
        path, row = locate_row(files, counts, int(bad.argmax()))
        raise row_error(path, *_rows(path)[0][row], fault)


def _rows(path: str) -> tuple[list[tuple[int, str]], float]:
    """A file's numbered rows, and the GSD that the lines before them state."""
    lines, gsd, start = read_lines(path), math.nan, 0
    while start < len(lines) and (header := _HEADER.match(lines[start][1])):
        start += 1
        if header[1].lower() == "gsd":
            with suppress(ValueError):  # "null" for some images
                gsd = float(header[2])
    return lines[start:], gsd if 0 < gsd < math.inf else math.nan


def _where(path: str, row: int) -> str:
    return f", line {_rows(path)[0][row][0]}"


FORMAT = Format(
    "dota",
    "DOTA",
    ".txt",
    lambda tree, folder, files: files if look_like(files, _ROW) else [],
    lambda files, _: cached_table("dota", files, partial(_read_files, files)),
    per_image=True,
    where=_where,
)
