"""The XML files of Pascal VOC. Coordinates are taken as written; the `voc` protocol adds its own extra pixel."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COORDINATE, MAX_NAME_LETTERS, MAX_TEXT_BYTES
from sora_det.common.progress import progress
from sora_det.common.reading import read_file
from sora_det.datasets.index_cache import Columns
from sora_det.datasets.readers.layout import check_class_count, rows_beyond
from sora_det.datasets.readers.text import locate_row

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "2": True, "true": True}


def read_files(paths: Sequence[str]) -> Columns:
    """`shapes` (zero if not given) and `counts` per file; `boxes`, `difficult` and `labels` into `names` per object."""
    names: dict[str, int] = {}
    shapes: list[float] = []
    counts: list[int] = []
    rows: list[float] = []
    for path in progress(paths, "Reading annotations", unit="file"):
        root = _parse(path)
        shapes += _shape(path, root)
        objects = root.findall("object")
        counts.append(len(objects))
        for index, element in enumerate(objects):
            try:
                text = element.find("bndbox").findtext  # type: ignore[union-attr]
                name = element.findtext("name", "").strip()
                if not 0 < len(name) <= MAX_NAME_LETTERS:
                    raise ValueError(name)
                rows += (
                    float(text("xmin", "")),
                    float(text("ymin", "")),
                    float(text("xmax", "")),
                    float(text("ymax", "")),
                    names.setdefault(name, len(names)),
                    _FLAGS[element.findtext("difficult", "").strip().lower()],
                )
            except (AttributeError, ValueError, KeyError) as error:
                raise _object_error(path, index) from error
        check_class_count(len(names), path)
    table = np.array(rows, np.float64).reshape(-1, 6)
    if (bad := rows_beyond(table, MAX_COORDINATE)).any():
        raise _object_error(*locate_row(paths, np.array(counts), int(bad.argmax())))
    return {
        "names": np.array(list(names), str),
        "shapes": np.array(shapes, np.float64).reshape(-1, 2),
        "counts": np.array(counts, np.int64),
        "boxes": table[:, :4].copy(),
        "labels": table[:, 4].astype(np.int64),
        "difficult": table[:, 5] > 0,
    }


def line_of_object(path: str, index: int) -> int:
    """The line on which a file's object number `index` starts."""
    data = read_file(path, MAX_TEXT_BYTES)
    body = _without_leading_space(data)
    parser = expat.ParserCreate()
    lines: list[int] = []
    open_tags: list[str] = []

    def start(tag: str, _: object) -> None:
        if tag == "object" and len(open_tags) == 1:
            lines.append(parser.CurrentLineNumber)
        open_tags.append(tag)

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: open_tags.pop()
    parser.Parse(body)
    return lines[index] + data.count(b"\n", 0, len(data) - len(body))


def _without_leading_space(data: bytes) -> bytes:
    return data.removeprefix(codecs.BOM_UTF8).lstrip()


def _parse(path: str) -> ElementTree.Element:
    data = read_file(path, MAX_TEXT_BYTES)
    body = _without_leading_space(data)
    try:
        if b"<!" in body or b"\0" in body:  # may declare entities: worth the slower parser, which refuses them
            from defusedxml.ElementTree import fromstring

            root = fromstring(body)
        else:
            root = ElementTree.fromstring(body)
    except ElementTree.ParseError as error:
        line = error.position[0] + data.count(b"\n", 0, len(data) - len(body))
        fault = expat.ErrorString(error.code)
        raise UserError(
            f"{path}, line {line}: is not valid XML ({fault}). Correct it, and save it as UTF-8."
        ) from error
    except (ValueError, LookupError) as error:
        raise UserError(
            f"{path}: declares entities or an encoding that is not read ({error}). Save it as plain XML in UTF-8."
        ) from error
    if root.tag != "annotation":
        raise UserError(f"{path}: starts with <{root.tag}>, not VOC's <annotation>. Move it out of this folder.")
    return root


def _shape(path: str, root: ElementTree.Element) -> tuple[float, float]:
    size = root.find("size")
    if size is None:
        return 0, 0
    try:
        height, width = float(size.findtext("height") or 0), float(size.findtext("width") or 0)
        if abs(height) + abs(width) < MAX_COORDINATE:
            return height, width
    except ValueError:
        pass
    raise UserError(f"{path}: its <size> is not a width and height in pixels. Correct or remove it.")


def _object_error(path: str, index: int) -> UserError:
    return UserError(
        f"{path}, line {line_of_object(path, index)}: an <object> needs a <name>, a <bndbox> with plain numbers in "
        "xmin, ymin, xmax and ymax, and 0 or 1 in <difficult> if it has that. Correct or remove the object."
    )
