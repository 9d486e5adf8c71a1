"""Pascal VOC's XML, one file for each image, and its rotated dialects: roLabelImg, DIOR-R, DroneVehicle and FAIR1M.

Coordinates are taken as written; the `voc` protocol adds its own extra pixel.
"""

from __future__ import annotations

import math
import os
import re
from functools import partial
from xml.etree.ElementTree import Element

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Kind
from sora_det.datasets.readers.source import Format, LabelSource, whole_folder
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table
from sora_det.datasets.readers.text import read_start
from sora_det.datasets.readers.xml_files import parse_tree, read_xml, stream_parser

DIOR_CLASSES = (
    "airplane",
    "airport",
    "baseballfield",
    "basketballcourt",
    "bridge",
    "chimney",
    "dam",
    "Expressway-Service-area",
    "Expressway-toll-station",
    "golffield",
    "groundtrackfield",
    "harbor",
    "overpass",
    "ship",
    "stadium",
    "storagetank",
    "tenniscourt",
    "trainstation",
    "vehicle",
    "windmill",
)

_START = re.compile(r"<annotation[\s>/]")
_KINDS = dict.fromkeys(("", "0", "false", "unspecified"), 0) | dict.fromkeys(("1", "2", "true"), int(Kind.DIFFICULT))
_DIOR_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]


def _read_files(paths: list[str]) -> LabelTable:
    recorder = Recorder()
    for path in progress(paths, "Reading annotations", unit="file"):
        root = parse_tree(path)
        if root.tag != "annotation":
            raise UserError(f"{path}: starts with <{root.tag}>, not VOC's <annotation>. Give a VOC or CVAT file.")
        try:
            recorder.image(path, *_shape(root))
        except ValueError as error:
            raise UserError(f"{path}: its <size> is not a width and height in pixels. Correct or remove it.") from error
        for index, element in enumerate(_objects(path, root)):
            try:
                _record(recorder, element)
            except (ValueError, KeyError) as error:
                raise UserError(
                    f"{path}{_where(path, index)}: an <object> needs a <name>, a <bndbox> with plain numbers in xmin, "
                    "ymin, xmax and ymax (or a <robndbox>, <polygon> or <points>), and 0 or 1 in <difficult> if it "
                    "has that. Correct the object."
                ) from error
    return recorder.finish(_where)


def _shape(root: Element) -> tuple[float, float]:
    size = root.find("size")
    return (0, 0) if size is None else (float(size.findtext("height") or 0), float(size.findtext("width") or 0))


def _objects(path: str, root: Element) -> list[Element]:
    objects = root.findall("object") or root.findall("objects/object")
    if not objects and (box := next((each for each in root.iter() if each.tag.lower() == "xmin"), None)) is not None:
        raise UserError(f"{path}: has an <{box.tag}> outside VOC's <object>. Export it as Pascal VOC or COCO JSON.")
    return objects


def _record(recorder: Recorder, element: Element) -> None:
    name = (element.findtext("name") or element.findtext("possibleresult/name") or "").strip()
    kind = _KINDS[element.findtext("difficult", "").strip().lower()]
    if not name:
        raise ValueError("no name")
    if (rotated := element.find("robndbox")) is not None:
        if rotated.find("cx") is None:
            recorder.polygon(name, [float(rotated.findtext(tag, "")) for tag in _DIOR_CORNERS], kind)
        else:
            x, y, width, height, angle = (float(rotated.findtext(tag, "")) for tag in ("cx", "cy", "w", "h", "angle"))
            recorder.rotated(name, x, y, width, height, angle, kind)
    elif (box := element.find("bndbox")) is not None:
        text = box.findtext
        left, top = float(text("xmin", "")), float(text("ymin", ""))
        right, bottom = float(text("xmax", "")), float(text("ymax", ""))
        if element.find("attributes") is not None and (angle := _cvat_rotation(element)):
            recorder.rotated(name, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle, kind)
        else:
            recorder.box(name, left, top, right, bottom, kind)
    elif (polygon := element.find("polygon")) is not None:
        if points := polygon.findall("pt"):
            texts = [point.findtext(axis, "") for point in points for axis in "xy"]
        else:
            corners = {child.tag: child.text or "" for child in polygon}
            texts = [corners[f"{axis}{number}"] for number in range(1, len(corners) // 2 + 1) for axis in "xy"]
        recorder.polygon(name, list(map(float, texts)), kind)
    elif points := element.findall("points/point"):
        xys = [float(text) for point in points for text in (point.text or "").split(",")]
        recorder.polygon(name, xys[:-2] if xys[:2] == xys[-2:] else xys, kind)
    else:
        x, y = float(element.findtext("point/x", "")), float(element.findtext("point/y", ""))
        recorder.box(name, x, y, x, y, kind)


def _cvat_rotation(element: Element) -> float:
    return math.radians(float(element.findtext("attributes/attribute[name='rotation']/value") or 0))


def _where(path: str, index: int) -> str:
    body, skipped = read_xml(path)
    parser = stream_parser()
    lines: list[int] = []
    open_tags: list[str] = []

    def start(tag: str, _: object) -> None:
        if tag == "object" and (len(open_tags) == 1 or open_tags[-1] == "objects"):
            lines.append(parser.CurrentLineNumber)
        open_tags.append(tag)

    parser.StartElementHandler, parser.EndElementHandler = start, lambda _: open_tags.pop()
    parser.Parse(body)
    return f", line {lines[index] + skipped}"


def _edition(source: LabelSource) -> tuple[str, tuple[str, ...]] | None:
    is_dior = os.path.basename(source.path).lower() in ("horizontal bounding boxes", "oriented bounding boxes")
    return ("dior", DIOR_CLASSES) if is_dior or "<database>DIOR<" in read_start(source.files[0]) else None


FORMAT = Format(
    "voc",
    "Pascal VOC",
    ".xml",
    whole_folder(lambda path: _START.search(read_start(path).replace("\0", ""))),
    lambda files, _: cached_table("voc", files, partial(_read_files, files)),
    per_image=True,
    edition=_edition,
    where=_where,
)
