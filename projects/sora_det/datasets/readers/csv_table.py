"""CSV with a row for each object, in pixels: DeepForest's columns, and the names that other tools give them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES
from sora_det.datasets.readers.source import Format, each_file
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table
from sora_det.datasets.readers.text import read_start, read_text

# Names are compared by their letters and digits alone. Each column's likeliest name comes first.
_IMAGE = ("imagepath", "filename", "image", "images", "imagename", "imagefile", "file", "path")
_LABEL = ("label", "class", "classname", "labels", "category", "species")
_BOX, _POINT, _SHAPE = ("xmin", "ymin", "xmax", "ymax"), ("x", "y"), ("geometry",)
_WKT = re.compile(r"\s*(POINT|POLYGON)\s*\(+([^()]*)\)", re.IGNORECASE)


class _Columns(NamedTuple):
    """What the header in the line numbered `line` says: the places of the columns."""

    line: int
    delimiter: str
    width: int
    image: int
    label: int | None
    coordinates: tuple[int, ...]


def _columns(text: str) -> _Columns | None:
    for number, line in enumerate(text[:4096].splitlines()[:20], 1):
        delimiter = max(",;\t|", key=line.count)
        names = [re.sub(r"[\W_]", "", name.lower()) for name in line.split(delimiter)]
        image, label = (next((names.index(n) for n in known if n in names), None) for known in (_IMAGE, _LABEL))
        # With a width, x and y are some corner or the centre of a box; without a class, a camera's position.
        forms = (_BOX, _SHAPE, *([_POINT] if label is not None and not {"w", "width"} & set(names) else []))
        form = next((each for each in forms if set(each) <= set(names)), None)
        if image is not None and form:
            return _Columns(number, delimiter, len(names), image, label, tuple(map(names.index, form)))
    return None


def _read_file(path: str) -> LabelTable:
    text = read_text(path, MAX_COCO_BYTES)
    if (columns := _columns(text)) is None:
        raise UserError(f"{path}: has no header such as image_path,xmin,ymin,xmax,ymax,label. Add or correct it.")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=columns.delimiter, skipinitialspace=True)
    images: dict[str, list[tuple[int, list[str]]]] = {}
    recorder, line = Recorder(), 0
    pick: Callable[[list[str]], tuple[str, ...]] = itemgetter(*columns.coordinates, columns.image)
    try:
        for row in reader:
            line = reader.line_num
            if line > columns.line and any(row) and "".join(row).strip():
                if len(row) <= columns.image or not row[columns.image].strip():
                    raise ValueError("the row names no image")
                if len(row) != columns.width:
                    if any(row[columns.width :]):
                        raise ValueError(f"the row has {len(row)} values, and the header {columns.width}")
                    row += [""] * (columns.width - len(row))
                images.setdefault(row[columns.image].strip(), []).append((line, row))
        with_suffix = sum("." in image for image in images)
        for image, rows in images.items():
            if "." not in image and 2 * with_suffix >= len(images):  # a row of totals, say
                line = rows[0][0]
                raise ValueError(f"{image[:40]!r} is not an image's file name")
            recorder.header.images.append(image)
            recorder.image(path)
            for line, row in rows:  # noqa: B007
                _record(recorder, "" if columns.label is None else row[columns.label], pick(row)[:-1], columns)
    except (csv.Error, ValueError) as error:
        raise UserError(f"{path}, line {line}: {error}. Correct or remove the line.") from error
    if not images:
        raise UserError(f"{path}: has no rows below its header. Give another file, or remove it.")
    return recorder.finish()


def _record(recorder: Recorder, name: str, cells: tuple[str, ...], columns: _Columns) -> None:
    """A row without coordinates, or with zeros as DeepForest writes, stands for an image without objects."""
    try:
        values = list(map(float, cells))
    except ValueError:
        if not "".join(cells).strip():
            return
        if len(cells) == 1 and (shape := _WKT.match(cells[0])):
            values = list(map(float, shape[2].replace(",", " ").split()))
            if shape[1].upper() == "POLYGON":
                recorder.polygon(name, values[:-2] if values[:2] == values[-2:] else values)
                return
        else:
            values = [_number(cell, columns.delimiter) for cell in cells]
    if len(values) == 2:
        recorder.point(name, values[0], values[1])
    elif len(values) != 4:
        raise ValueError("its geometry is no POINT or POLYGON")
    elif any(values):
        recorder.box(name, values[0], values[1], values[2], values[3])


def _number(cell: str, delimiter: str) -> float:
    """Spreadsheets that part their cells by semicolons write a decimal comma."""
    try:
        return float(cell.replace(",", ".") if delimiter == ";" else cell)
    except ValueError:
        raise ValueError(f"{cell[:40]!r} is not a plain number of pixels") from None


FORMAT = Format(
    "csv",
    "CSV",
    ".csv",
    each_file(lambda path: _columns(read_start(path).replace("\0", ""))),
    lambda files, _: cached_table("csv", files, partial(_read_file, files[0])),
    points=True,
)
