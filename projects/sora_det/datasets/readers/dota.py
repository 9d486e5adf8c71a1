"""DOTA: for each image, rows of four corners, a class, and whether the object is difficult."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from functools import partial

from sora_det.common.progress import progress
from sora_det.datasets.annotations import Kind
from sora_det.datasets.readers.source import Format
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table
from sora_det.datasets.readers.text import look_like, read_lines, row_error

_ROW = re.compile(r"([-+]?\d[\d.eE+-]*[\s,]+){8}[^\W\d].*")
_HEADER = re.compile(r"([a-z ]+):(.*)", re.IGNORECASE)
_KINDS = {"0": Kind.OBJECT, "1": Kind.DIFFICULT, "2": Kind.DIFFICULT}  # 2 marks objects that a crop cuts


def _read_files(files: list[str]) -> LabelTable:
    recorder = Recorder()
    for path in progress(files, "Reading annotations", unit="file"):
        rows, gsd = _rows(path)
        recorder.image(path, gsd=gsd)
        for number, line in rows:
            fields = line.replace(",", " ").split()
            kind = _KINDS[fields.pop()] if len(fields) > 9 and fields[-1] in _KINDS else Kind.OBJECT
            try:
                if not fields[8][0].isalpha() and len(fields) > 9:
                    raise ValueError(line)
                recorder.polygon(" ".join(fields[8:]), list(map(float, fields[:8])), kind)
            except (ValueError, IndexError) as error:
                fault = "should be `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`. Correct or remove it"
                raise row_error(path, number, line, fault) from error
    return recorder.finish(_where)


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
