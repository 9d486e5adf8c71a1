"""DOTA's result files for oriented boxes: `Task1_<class>.txt`, with rows of `stem score x1 y1 ... x4 y4`."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COORDINATE
from sora_det.common.names import normalise_name, one_line
from sora_det.datasets.readers.layout import check_box_counts, check_class_count
from sora_det.datasets.readers.text import row_error

MAX_LINE_BYTES = 1 << 16

_FILE_NAME = re.compile(r"(?:.*[/\\])?task1_([^/\\]+)\.txt", re.IGNORECASE)
_UNSAFE = re.compile(r'[\s/\\:*?"<>|]+')
_BLOCK = 1 << 21
_NUMBERS = 9
_NOT_A_ROW = "should be `image score x1 y1 x2 y2 x3 y3 x4 y4`. Correct or remove it"


def class_words(classes: Sequence[str]) -> list[str]:
    """Each class as one word that a file's name can hold: with hyphens, as DOTA has "small-vehicle".

    Classes that would then be spelt alike are percent-encoded instead.
    """
    words = [_UNSAFE.sub("-", one_line(name)) for name in classes]
    uses = Counter(map(normalise_name, words))
    return [
        word if uses[normalise_name(word)] == 1 else quote(name, safe="")
        for name, word in zip(classes, words, strict=True)
    ]


def file_names(classes: Sequence[str]) -> list[str]:
    return [f"Task1_{word}.txt" for word in class_words(classes)]


def class_files(source: Path, files: Iterable[str]) -> dict[str, str]:
    """The files that are named like Task1 files, by the class in their names."""
    found: dict[str, str] = {}
    for file in sorted(files):
        if name := _FILE_NAME.fullmatch(file):
            if name[1] in found:
                raise UserError(f"{source}: {found[name[1]]} and {file} are for one class. Give one set of results.")
            found[name[1]] = file
    check_class_count(len(found), source)
    return found


def read_rows(name: str, file: IO[bytes], stems: dict[str, int], earlier: int) -> np.ndarray:
    """float64 `(N, 10)`: each row's image, score and corners.

    Args:
        name: the file's name in messages.
        stems: the number of each image so far, to which new ones are added.
        earlier: how many rows the other files have.
    """
    tables, first = [np.zeros((0, 1 + _NUMBERS))], 1
    for lines in _blocks(name, file):
        if rows := [row for line in lines if (row := line.strip().rstrip(", \t"))]:
            if (parsed := _parse(rows)) is None:
                raise _first_fault(name, lines, first)
            images = [stems.setdefault(stem, len(stems)) for stem in parsed[0]]
            tables.append(np.column_stack([images, parsed[1]]))
        check_box_counts(
            [name], [], earlier + first - 1 + len(lines)
        )  # blank lines too, which a zip packs by the billion
        first += len(lines)
    return np.concatenate(tables)


def _blocks(name: str, file: IO[bytes]) -> Iterator[list[str]]:
    """Some thousand lines at a time, since a whole file of them would take many times its size."""
    rest = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    while (block := file.read(_BLOCK)) or rest:
        data = rest + block
        # A last carriage return may be the first half of a line's end.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if block else len(data)
        rest = data[end:]
        if len(rest) > MAX_LINE_BYTES:
            raise UserError(f"{name}: has a line of over {MAX_LINE_BYTES:,} bytes. Check that it is the right file.")
        try:
            yield data[:end].decode().splitlines()
        except UnicodeDecodeError as error:
            raise UserError(f"{name}: is not UTF-8 text. Save it as UTF-8.") from error


def _parse(rows: list[str]) -> tuple[list[str], np.ndarray] | None:
    """The stems and the numbers, or None if a row is faulty. A stem may hold spaces."""
    with suppress(ValueError):
        numbers = np.loadtxt(rows, usecols=range(-_NUMBERS, 0), comments=None, ndmin=2)
        fields = (row.rsplit(None, _NUMBERS) for row in rows)
        stems = [each[0] for each in fields if len(each) > _NUMBERS]
        if len(stems) == len(numbers) == len(rows) and np.abs(numbers).max() < MAX_COORDINATE:
            return stems, numbers
    return None


def _first_fault(name: str, lines: list[str], first: int) -> UserError:
    rows = [(number, row) for number, line in enumerate(lines, first) if (row := line.strip().rstrip(", \t"))]
    while len(rows) > 1:
        half = rows[: len(rows) // 2]
        rows = rows[len(half) :] if _parse([row for _, row in half]) else half
    return row_error(name, *rows[0], _NOT_A_ROW)
