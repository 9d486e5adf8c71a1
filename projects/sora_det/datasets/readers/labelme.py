"""LabelMe's JSON, one file for each image, and X-AnyLabeling's."""

from __future__ import annotations

import math
from functools import partial
from itertools import chain

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Kind
from sora_det.datasets.readers.source import Format, whole_folder
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table
from sora_det.datasets.readers.text import read_json, read_start


class _Shape(msgspec.Struct, gc=False):
    points: list[tuple[float, float]]
    label: str | int | None = None
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_height: float | None = None
    image_width: float | None = None


def _is_labelme(path: str) -> bool:
    start = read_start(path)
    return start.lstrip().startswith("{") and any(key in start for key in ('"shapes"', '"imageData"', '"imagePath"'))


def _read_files(paths: list[str]) -> LabelTable:
    recorder = Recorder()
    for path in progress(paths, "Reading annotations", unit="file"):
        content = read_json(path, _File, "LabelMe")
        place = ""
        try:
            recorder.image(path, content.image_height or 0, content.image_width or 0)
            for index, shape in _objects(recorder, content.shapes):
                place = f", shapes[{index}]"
                _record(recorder, shape)
        except ValueError as error:
            raise UserError(f"{path}{place}: {error}. Correct it.") from error
    return recorder.finish()


def _objects(recorder: Recorder, shapes: list[_Shape]) -> list[tuple[int, _Shape]]:
    """Polygons of one class and group are the pieces of one object, and points in a group with a box its keypoints."""
    boxed = {shape.group_id for shape in shapes if shape.group_id is not None and shape.shape_type != "point"}
    if not boxed:
        return list(enumerate(shapes))
    objects: dict[object, tuple[int, _Shape]] = {}
    for index, shape in enumerate(shapes):
        pieced = shape.group_id is not None and shape.shape_type in (None, "polygon")
        if shape.shape_type == "point" and shape.group_id in boxed:
            recorder.header.remark("Keypoints of boxes, which are left out", recorder.file, problem=False)
        elif (first := objects.setdefault((shape.label, shape.group_id) if pieced else index, (index, shape)))[
            0
        ] < index:
            first[1].points += shape.points
            first[1].shape_type = "mask"
    return list(objects.values())


def _record(recorder: Recorder, shape: _Shape) -> None:
    name, points, form = (
        "" if shape.label is None else str(shape.label),
        shape.points,
        (shape.shape_type or "polygon").strip().lower(),
    )
    kind = Kind.DIFFICULT if shape.difficult else Kind.OBJECT
    if len(points) < (1 if form in ("point", "points") else 2):
        raise ValueError(f"a {form} has too few points")
    if form in ("rectangle", "mask"):  # by two corners in any order, or by four
        xs, ys = zip(*points, strict=True)
        recorder.box(name, min(xs), min(ys), max(xs), max(ys), kind)
    elif form in ("polygon", "quadrilateral"):
        recorder.polygon(name, list(chain.from_iterable(points)), kind)
    elif form in ("rotation", "oriented_rectangle"):
        angle = math.atan2(points[1][1] - points[0][1], points[1][0] - points[0][0])
        recorder.polygon(name, list(chain.from_iterable(points)), kind, angle)
    elif form == "circle":
        (x, y), radius = points[0], math.dist(*points[:2])
        recorder.box(name, x - radius, y - radius, x + radius, y + radius, kind)
    elif form in ("point", "points"):
        for x, y in points:
            recorder.point(name, x, y, kind)
    else:
        recorder.skip("lines" if form.startswith("line") else "of another type")


FORMAT = Format(
    "labelme",
    "LabelMe",
    ".json",
    whole_folder(_is_labelme),
    lambda files, _: cached_table("labelme", files, partial(_read_files, files)),
    per_image=True,
    points=True,
)
