"""Label Studio's JSON export: a list of tasks, with shapes in percent of the image's sides."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES
from sora_det.datasets.readers.folders import IMAGE_TYPES, local_name
from sora_det.datasets.readers.source import Format, UnreadFormat, each_file
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table, ellipse_reach, rotated_corners
from sora_det.datasets.readers.text import read_json, read_start

_START = re.compile(r'\s*(\[\s*\{.*"(result"\s*:\s*\[|data"\s*:\s*\{|completed_by")|\{.*"from_name")', re.DOTALL)
_SHAPES = ("rectangle", "polygon", "ellipse", "keypoint")
_OTHER_SHAPES = ("brush", "bitmask", "magicwand", "vector")


class _Value(msgspec.Struct, gc=False):
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    rotation: float | None = None
    radius_x: float = msgspec.field(default=math.nan, name="radiusX")
    radius_y: float = msgspec.field(default=math.nan, name="radiusY")
    points: list[tuple[float, float]] | None = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    ellipselabels: list[str] | None = None
    keypointlabels: list[str] | None = None
    labels: list[str] | None = None


class _Result(msgspec.Struct, gc=False):
    type: str = ""
    id: int | str | None = None
    value: _Value | None = None
    original_width: float | None = None
    original_height: float | None = None
    parent: int | str | None = msgspec.field(default=None, name="parentID")


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | float | None = None


class _Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []


def _read_file(path: str) -> LabelTable:
    tasks: Any = read_json(path, list[_Task] | _Task, "Label Studio", MAX_COCO_BYTES)  # type: ignore[arg-type]
    recorder = Recorder(fractions=True)
    header = recorder.header
    for index, task in enumerate(tasks if isinstance(tasks, list) else [tasks]):
        done = [each for each in task.annotations or task.completions if not each.was_cancelled]
        if len(done) > 1:
            header.remark("Annotations left out for a later one of the same task", path, len(done) - 1)
            done.sort(key=lambda each: (each.ground_truth, str(each.updated_at or "")))
        results = done[-1].result if done else []
        if any(result.type == "videorectangle" for result in results):
            raise UnreadFormat(f"{path}: holds Label Studio's video tracks, which are not read. Label the frames.")
        sized = next((result for result in results if result.original_width), _Result())
        try:
            header.images.append(_image_name(task.data))
            header.unlabelled += [] if done else [index]
            recorder.image(path, sized.original_height or 0, sized.original_width or 0)
            _record_all(recorder, results)
        except ValueError as error:
            raise UserError(f"{path}, task {index + 1}: {error}. Correct it, or export the project again.") from error
    return recorder.finish()


def _image_name(data: dict[str, Any]) -> str:
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str) and local_name(value).lower().endswith(IMAGE_TYPES):
            return value
    raise ValueError("its data names no image")


def _record_all(recorder: Recorder, results: list[_Result]) -> None:
    # With separate tags for shapes and labels, a shape's class is in a second result of the same id.
    separate = {each.id: each.value.labels for each in results if each.type == "labels" and each.value}
    drawn = {each.id for each in results if each.id is not None and each.type.startswith(_SHAPES + _OTHER_SHAPES)}
    for result in results:
        form, value = result.type.strip().lower().removesuffix("labels"), result.value
        if form == "keypoint" and result.parent is not None:
            recorder.header.remark("Keypoints of boxes, which are left out", recorder.file, problem=False)
        elif form in _SHAPES and value:
            names = getattr(value, f"{form}labels") or value.labels or separate.get(result.id) or [""]
            if len(names) > 1:
                recorder.header.remark("Shapes with several classes, of which the first is used", recorder.file)
            _record(recorder, form, names[0], value, result)
        elif form in _OTHER_SHAPES:
            recorder.skip("painted masks or lines")
        elif value and (value.points or not math.isnan(value.x)) and result.id not in drawn:
            recorder.skip("of another type")


def _record(recorder: Recorder, form: str, name: str, value: _Value, result: _Result) -> None:
    x, y, angle = value.x / 100, value.y / 100, math.radians((value.rotation or 0) % 360)
    if angle and not (result.original_width and result.original_height):
        raise ValueError("a rotated shape lacks original_width and original_height")
    aspect = (result.original_width or 1) / (result.original_height or 1)  # shapes turn in pixels
    if form == "polygon":
        recorder.polygon(name, [each / 100 for point in value.points or () for each in point])
    elif form == "keypoint":
        recorder.point(name, x, y)
    elif form == "ellipse":
        across, down = ellipse_reach(value.radius_x / 100 * aspect, value.radius_y / 100, angle)
        recorder.box(name, x - across / aspect, y - down, x + across / aspect, y + down)
    elif angle:  # about the box's first corner
        corners = rotated_corners(0, 0, value.width / 100 * aspect, value.height / 100, angle)
        xs = [x + (each - corners[0]) / aspect for each in corners[::2]]
        ys = [y + each - corners[1] for each in corners[1::2]]
        recorder.polygon(name, [each for corner in zip(xs, ys, strict=True) for each in corner], angle=angle)
    else:
        recorder.box(name, x, y, x + value.width / 100, y + value.height / 100)


FORMAT = Format(
    "labelstudio",
    "Label Studio JSON",
    ".json",
    each_file(lambda path: _START.match(read_start(path))),
    lambda files, _: cached_table("labelstudio", files, partial(_read_file, files[0])),
    points=True,
)
