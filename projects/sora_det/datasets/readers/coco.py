"""COCO JSON, and its dialects: SeaDronesSee, CVAT's export, HIT-UAV and TinyPerson."""

from __future__ import annotations

import math
import mmap
import os
import re
from contextlib import suppress
from functools import partial
from itertools import chain

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES, MAX_COORDINATE, MAX_TEXT_BYTES
from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import Kind, LazyPolygons, Polygons, marks_region, offsets_of
from sora_det.datasets.readers.folders import is_inner_folder, stem
from sora_det.datasets.readers.layout import distinct_classes, rows_beyond
from sora_det.datasets.readers.source import ClassList, Format, LabelSource, UnreadFormat, each_file
from sora_det.datasets.readers.table import LabelTable, TableHeader, cached_table, rotated_corners
from sora_det.datasets.readers.text import read_json, read_start
from sora_det.geometry.boxes import from_xywh

SEADRONESSEE_CLASSES = ("swimmer", "boat", "jetski", "life_saving_appliances", "buoy")

_SURE_NAME = re.compile(r"instances|_annotations|.*\.coco$", re.IGNORECASE)
_OTHER_TASKS = re.compile(r"captions|person_keypoints|stuff|panoptic", re.IGNORECASE)


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    filename: str = ""
    width: float | None = None
    height: float | None = None
    corner: object = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    uncertain: bool | None = None
    segmentation: msgspec.Raw = msgspec.Raw()
    attributes: msgspec.Raw = msgspec.Raw()


class _Attributes(msgspec.Struct, gc=False):
    rotation: float = 0


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: object = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None

    @property
    def rows(self) -> list[_Annotation]:
        return self.annotations or self.annotation or []


def _is_coco(path: str) -> bool:
    """Judged without parsing, so that a damaged file is reported and not passed over."""
    start = read_start(path).lstrip()
    if start.startswith("[") or _OTHER_TASKS.match(stem(path)):
        return False
    if _SURE_NAME.match(stem(path)):
        return True
    if not start.startswith("{"):
        return is_inner_folder(stem(path))
    return _mentions(path, b'"images"') and _mentions(path, b'"file_name"', b'"filename"', b'"categories"')


def _mentions(path: str, *keys: bytes) -> bool:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        with mmap.mmap(
            file.fileno(), size if size <= MAX_COCO_BYTES else MAX_TEXT_BYTES, access=mmap.ACCESS_READ
        ) as data:
            return any(data.find(key) >= 0 for key in keys)


def _read(files: list[str], _: ClassList | None) -> LabelTable:
    table = cached_table("coco", files, partial(_read_file, files[0]))
    if table.header.outlines:
        table.polygons = LazyPolygons(partial(_outlines, files[0]))
    return table


def _parse(path: str) -> tuple[_File, np.ndarray]:
    """A file with its images in the order of their ids, and the image of each row; -1 if there is none."""
    content = read_json(path, _File, "COCO", MAX_COCO_BYTES)
    content.images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    places = _places(path, "image", [image.id for image in content.images])
    return content, np.array([places.get(str(row.image_id), -1) for row in content.rows], np.int64)


def _read_file(path: str) -> LabelTable:
    content, owners = _parse(path)
    images, rows = content.images, content.rows
    if not images:
        raise UserError(f"{path}: lists no images. Add them under `images`, or remove the file.")
    if any(image.corner for image in images):
        raise UnreadFormat(
            f"{path}: describes TinyPerson's crops (`corner`), which are not read. Give the file for the whole "
            "images, such as tiny_set_train.json."
        )
    if not rows and _mentions(path, b'"bbox"'):
        raise UserError(f"{path}: has boxes, but not under `annotations`. Rename the key that holds them.")
    _places(path, "category", [category.id for category in content.categories])
    names = _names(content.categories, {row.category_id for row in rows})
    distinct_classes([name for name in names.values() if not marks_region(name)], path)

    def refuse(bad: np.ndarray, fault: str) -> None:
        if bad.any():
            index = int(bad.argmax())
            raise UserError(f"{path}: annotations[{index}] {fault.format(rows[index])}.")

    refuse(owners < 0, "has the image_id {0.image_id!r}, which is not among the images. Add the image or remove it")
    places = {category_id: place for place, category_id in enumerate(names)}
    labels = np.array([places.get(row.category_id, -1) for row in rows], np.int64)
    refuse(labels < 0, "has the category_id {0.category_id}, which is not among the categories. Add or correct it")
    boxes = np.array([row.bbox for row in rows], np.float64).reshape(-1, 4)
    refuse(rows_beyond(boxes, MAX_COORDINATE), "has the bbox {0.bbox}, which is not in pixels. Correct it")
    shapes = np.array([(image.height or 0, image.width or 0) for image in images], np.float64)
    if rows_beyond(shapes, MAX_COORDINATE).any():
        raise UserError(f"{path}: an image's width or height is not a number of pixels. Correct it.")
    if len(rows) and 0 < boxes.max() <= 1:
        raise UserError(f"{path}: every bbox lies within one pixel. Multiply fractions by the image's size.")
    areas = np.array([row.area for row in rows], np.float64)
    areas = np.where(np.isnan(areas), boxes[:, 2:].clip(0).prod(axis=1), areas)
    angles = np.array([_angle(row) if row.attributes else 0 for row in rows], np.float64)
    header = TableHeader(
        list(names.values()),
        declared=True,
        category_ids=list(names),
        images=[image.file_name or image.filename or f"{image.id}.jpg" for image in images],
        image_ids=[image.id for image in images],
        withheld=not rows,
        outlines=bool(angles.any()) or any(len(row.segmentation) > 8 for row in rows),
    )
    boxes = from_xywh(boxes)
    if turned := np.flatnonzero(angles).tolist():
        corners = np.reshape([_corners(rows[index]) for index in turned], (-1, 4, 2))
        boxes[turned] = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    order = np.argsort(owners, kind="stable")
    return LabelTable(
        header,
        np.bincount(owners, minlength=len(images)),
        boxes[order],
        labels[order],
        _kinds(path, rows, header)[order],
        shapes,
        areas=areas[order],
        angles=np.where(angles, angles, np.nan)[order] if turned else None,
    )


def _kinds(path: str, rows: list[_Annotation], header: TableHeader) -> np.ndarray:
    """CVAT, whose rows have `attributes`, marks every mask as a crowd; so do tools whose rows all are."""
    crowd, difficult = int(Kind.CROWD), int(Kind.DIFFICULT)
    kinds = np.array([crowd if r.iscrowd else difficult if r.ignore or r.uncertain else 0 for r in rows], np.uint8)
    crowds = np.flatnonzero(kinds == crowd).tolist()
    masks = [index for index in crowds if memoryview(rows[index].segmentation)[:1] == b"{"]
    if len(masks) < len(rows):
        masks = [index for index in masks if rows[index].attributes]
    if masks:
        kinds[masks] = Kind.OBJECT
        header.remark("Masks marked `iscrowd` by their tool, read as objects", path, len(masks), problem=False)
    return kinds


_decode_attributes = msgspec.json.Decoder(_Attributes, strict=False).decode


def _angle(row: _Annotation) -> float:
    """CVAT writes the box before its turn, and the degrees among the attributes."""
    try:
        degrees = _decode_attributes(row.attributes).rotation
    except (msgspec.DecodeError, UnicodeDecodeError):
        return 0
    return math.radians(degrees % 360) if math.isfinite(degrees) else 0


def _corners(row: _Annotation) -> list[float]:
    left, top, width, height = row.bbox
    return rotated_corners(left + width / 2, top + height / 2, width, height, _angle(row))


def _joined(parts: list[list[float]]) -> list[float]:
    parts = [part for part in parts if part and len(part) % 2 == 0 and max(map(abs, part)) <= MAX_COORDINATE]
    if len(parts) < 2:
        return parts[0] if parts else []
    import cv2

    points = np.concatenate(parts).reshape(-1, 2)
    return points[cv2.convexHull(points.astype(np.float32), returnPoints=False).ravel().astype(int)].ravel().tolist()


def _outlines(path: str) -> Polygons:
    """Each row's rotated box, else its segmentation; the convex hull, if that has several parts. A mask has none."""
    content, owners = _parse(path)
    decode = msgspec.json.Decoder(list[list[float]], strict=False).decode
    outlines: list[list[float]] = []
    for index in np.argsort(owners, kind="stable").tolist():
        row = content.rows[index]
        xys = _corners(row) if row.attributes and _angle(row) else []
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            xys = xys or _joined(decode(row.segmentation))
        outlines.append(xys)
    vertices = np.fromiter(chain.from_iterable(outlines), np.float64).reshape(-1, 2)
    return Polygons(offsets_of([len(xys) // 2 for xys in outlines]), vertices)


def _places(path: str, what: str, ids: list[int | str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, id_ in enumerate(ids):
        if places.setdefault(str(id_), place) != place:
            raise UserError(f"{path}: the {what} id {id_!r} is used twice. Give each {what} its own.")
    return places


def _names(categories: list[_Category], used: set[int]) -> dict[int, str]:
    """The categories' names by id, in the order of their ids. Roboflow lists the project itself, which is left out."""
    parents = {each.supercategory for each in categories if isinstance(each.supercategory, str)}
    return {
        each.id: str(each.name).strip()
        for each in sorted(categories, key=lambda category: category.id)
        if not (each.supercategory == "none" and str(each.name).strip() in parents and each.id not in used)
    }


def _edition(source: LabelSource) -> tuple[str, tuple[str, ...]] | None:
    names = tuple(name for name in (source.table and source.table.header.names) or () if not marks_region(name))
    return ("seadronessee", names) if set(map(normalise_name, names)) == set(SEADRONESSEE_CLASSES) else None


FORMAT = Format("coco", "COCO JSON", ".json", each_file(_is_coco), _read, points=True, edition=_edition)
