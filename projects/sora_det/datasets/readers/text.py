"""Text files: lists of names, rows of numbers, and JSON."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_BOXES_PER_IMAGE, MAX_TEXT_BYTES
from sora_det.common.progress import progress
from sora_det.common.reading import open_file, read_file
from sora_det.datasets.index_cache import Columns
from sora_det.datasets.readers.folders import Folder, split_word, stem
from sora_det.datasets.readers.layout import check_box_counts, too_many_boxes

T = TypeVar("T")

_CLASS_LIST = re.compile(
    r"(predefined_|_)?class(es|_names|_list)?\.txt|(labels|label_list|names)\.txt|.*\.names|_darknet\.labels",
    re.IGNORECASE,
)
_PROSE = re.compile(r"readme|licen[cs]e", re.IGNORECASE)
# Outside strings: a trailing comma, or what Python writes for a missing altitude or the like.
_LAX_JSON = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*"?)|,(?=\s*[]}])|NaN|-?Infinity')
_BATCH_FILES, _BATCH_LINES = 256, 200_000
_LF, _CR = b"\n\r"
_SPLIT_LISTS = ("train", "val", "valid", "validate", "validation", "trainval", "test")


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return read_file(path, limit).decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: str, type: type[T], title: str, limit: int = MAX_TEXT_BYTES) -> T:
    """A file's content as `type`. `title` names its format in an error."""
    data = read_file(path, limit).removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(data, type=type, strict=False)
        except msgspec.DecodeError as error:
            if "malformed" not in str(error):
                raise
        data = _LAX_JSON.sub(lambda match: match[1] or (b"" if match[0] == b"," else b"null"), data)
        return msgspec.json.decode(data, type=type, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: is not a {title} annotation file ({error}). Correct it, or give another.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(
            f"{path}{json_line(data, error)}: is not valid JSON in UTF-8 ({error}). Correct it or export it again."
        ) from error


def read_lines(path: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = enumerate(read_text(path).splitlines(), 1)
    return [(number, stripped) for number, line in lines if (stripped := line.strip().rstrip(", \t"))]


def look_like(paths: Sequence[str], row: re.Pattern[str]) -> bool:
    """Whether most rows in a sample of these files match. A few bad rows thus cannot hide a folder from its reader."""
    rows: list[str] = []
    for path in paths[:: len(paths) // 1000 + 1]:
        lines = (line.strip().rstrip(", \t") for line in read_start(path).splitlines()[:7])
        rows += (line for line in lines if line.lstrip("-")[:1].isdigit())
        if len(rows) >= 30:
            break
    return 2 * sum(bool(row.fullmatch(line)) for line in rows) >= max(len(rows), 1)


def read_start(path: str) -> str:
    try:
        with open_file(path) as file:
            return file.read(4096).decode("utf-8-sig", "replace")
    except (OSError, UserError):
        return ""


def label_files(folder: Folder, files: list[str]) -> list[str]:
    """Some of a folder's files, without the lists and notes that labelling tools leave among the labels."""
    start = len(folder.prefix)
    litter = {
        path
        for path in files
        if (not path[start].isdigit() and (_CLASS_LIST.fullmatch(path, start) or _PROSE.match(path, start)))
        or path.endswith(".aux.xml")
    }
    litter = {path for path in litter if path.endswith(".aux.xml") or not folder.image_finder.matches(stem(path))}
    return [path for path in files if path not in litter] if litter else files


def is_class_list(path: str) -> bool:
    """Whether a file is named like a list of class names."""
    return bool(_CLASS_LIST.fullmatch(os.path.basename(path)))


def class_list_files(folder: Folder) -> list[str]:
    """The files in a folder that list class names, one a line."""
    start = len(folder.prefix)
    paths = (path for path in folder.files(".txt", ".names", ".labels") if _CLASS_LIST.fullmatch(path, start))
    return [path for path in paths if not folder.image_finder.matches(stem(path)) and read_lines(path)]


def split_lists(folder: Folder) -> dict[str, str]:
    """The files in a folder that list a split's images, by split."""
    paths = [path for path in folder.files(".txt") if path[len(folder.prefix) : -4].lower() in _SPLIT_LISTS]
    return {split_word(stem(path)) or "": path for path in paths if read_lines(path)}


def missing_image(listing: str, number: int, line: str) -> UserError:
    return row_error(listing, number, line, "names an image that was not found. Correct or remove the line")


def read_rows(
    paths: Sequence[str],
    columns: int,
    delimiter: str | None,
    parse_line: Callable[[str], list[float]],
    *,
    video: bool = False,
) -> Columns:
    """The `rows`, `(N, columns)`, of all files, and the `counts` of rows in each."""
    values, _, counts = read_ragged(paths, columns, delimiter, parse_line, video=video)
    return {"rows": values.reshape(-1, columns), "counts": counts}


def read_ragged(
    paths: Sequence[str],
    columns: int | None = None,
    delimiter: str | None = None,
    parse_line: Callable[[str], list[float]] = lambda line: numbers(line.split()),
    *,
    video: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All numbers of these files, the length of each row, and the rows in each file.

    NumPy parses batches whose rows are of one length, which is `columns` if that is given. Any other batch goes line
    by line through `parse_line`, whose ValueError says what is wrong. One image's limit does not bind a `video`.
    """
    values, lengths = [np.zeros(0)], [np.zeros(0, np.int32)]
    counts: list[int] = []
    total = 0
    with progress(None, "Reading annotations", total=len(paths), unit="file") as bar:
        for batch, files in _batches(paths, video):
            table = _parse_regular([line.rstrip(", ") for lines in files for line in lines], columns, delimiter)
            if table is None:
                parsed = [_parse_lines(path, parse_line) for path in batch]
                values.append(np.array([number for rows in parsed for row in rows for number in row], np.float64))
                lengths.append(np.array([len(row) for rows in parsed for row in rows], np.int32))
                counts += map(len, parsed)
            else:
                values.append(table.ravel())
                lengths.append(np.full(len(table), table.shape[1], np.int32))
                counts += map(len, files)
            check_box_counts(batch, [] if video else counts[-len(batch) :], total)
            total += len(lengths[-1])
            bar.update(len(batch))
    return np.concatenate(values), np.concatenate(lengths), np.array(counts, np.int64)


def line_of_row(path: str, row: int) -> str:
    """The line of a file's nth row, to follow its name."""
    return f", line {read_lines(path)[row][0]}"


def refuse_rows(paths: Sequence[str], counts: np.ndarray, bad: np.ndarray, fault: str) -> None:
    """Raise a UserError with the file and line of the first of `read_rows`' rows that is marked `bad`."""
    if bad.any():
        path, place = locate_row(paths, counts, int(bad.argmax()))
        raise row_error(path, *read_lines(path)[place], fault)


def locate_row(paths: Sequence[str], counts: np.ndarray, row: int) -> tuple[str, int]:
    """The file that a row came from, and its place among that file's rows."""
    file = int(np.searchsorted(np.cumsum(counts), row, side="right"))
    return paths[file], row - int(counts[:file].sum())


def json_line(data: bytes, error: Exception) -> str:
    """The line that a decoder's error speaks of, to follow a file's name; nothing if it names no place."""
    byte = re.search(r"\(byte (\d+)\)", str(error))
    return f", line {1 + max(data.count(end, 0, int(byte[1])) for end in (_LF, _CR))}" if byte else ""


def numbers(fields: Sequence[str]) -> list[float]:
    try:
        return list(map(float, fields))
    except ValueError:
        raise ValueError("holds something other than plain numbers. Correct or remove the line") from None


def _batches(paths: Sequence[str], video: bool) -> Iterator[tuple[Sequence[str], list[list[str]]]]:
    """A few files at a time, and the lines of each. As lines, a file takes many times its size."""
    files: list[list[str]] = []
    lines = 0
    for stop, path in enumerate(paths, 1):
        text = read_text(path).strip()
        if not video and len(text) > MAX_BOXES_PER_IMAGE and max(map(text.count, "\n\r")) >= MAX_BOXES_PER_IMAGE:
            raise too_many_boxes(path)
        files.append(text.splitlines())
        lines += len(files[-1])
        if len(files) == _BATCH_FILES or lines >= _BATCH_LINES or stop == len(paths):
            yield paths[stop - len(files) : stop], files
            files, lines = [], 0


def _parse_regular(lines: list[str], columns: int | None, delimiter: str | None) -> np.ndarray | None:
    if not any(lines):
        return None
    try:
        table = np.loadtxt(lines, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(lines), columns or table.shape[1]) else None


def _parse_lines(path: str, parse_line: Callable[[str], list[float]]) -> list[list[float]]:
    rows = []
    for number, line in read_lines(path):
        try:
            rows.append(parse_line(line))
        except ValueError as error:
            raise row_error(path, number, line, str(error)) from error
    return rows


def row_error(path: str, number: int, line: str, fault: str) -> UserError:
    return UserError(f"{path}, line {number}: {line[:80]!r} {fault}.")
