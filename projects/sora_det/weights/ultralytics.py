"""Ultralytics' files: what its ONNX exports say about themselves, and refusing its pickled models unread."""

from __future__ import annotations

import ast
import math
import shlex
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES, MAX_SIZE
from sora_det.common.reading import open_file
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale, Share, Size

YOLO_EXPORT_AGAIN = "Write it again with `yolo export model=FILE.pt format=onnx`."

# The defaults of its `predict`.
NMS_IOU, _MIN_SCORE, _MAX_DETECTIONS = 0.7, 0.25, 300
_MAX_TEXT = 2**20
_MAX_PICKLE_BYTES = 2**27
_MAX_BATCH = 256
_OTHER_TASKS = {"segment": "masks", "pose": "keypoints", "classify": "one class for each image"}


class GraphLayout(NamedTuple):
    """The input and output of an Ultralytics graph.

    Attributes:
        frame, batch: the input's fixed height and width, and its fixed number of images; None if free.
        stride: what must divide a free input's sides.
        channels: 3 for RGB, or 1 for grey.
        gives_rows: whether the output is final `(B, N, 6)` rows, after NMS or an end-to-end head's top-k.
            Otherwise it is `(B, 4 + C, A)`. Oriented boxes add their angle after the last of these numbers.
        min_score: the threshold of the graph's own NMS.
        parameters: how many numbers the graph stores.
    """

    frame: tuple[int, int] | None
    batch: int | None
    stride: int
    channels: int
    gives_rows: bool
    min_score: float
    parameters: int


class _Arguments(msgspec.Struct):
    nms: bool | None = None
    conf: Share | None = None


class _Metadata(msgspec.Struct):
    names: Annotated[dict[int, str | int | float], msgspec.Meta(min_length=1, max_length=MAX_CLASSES)]
    imgsz: tuple[Size, Size]
    stride: Annotated[int, msgspec.Meta(ge=1, le=256)] = 32
    end2end: bool = False
    args: _Arguments = msgspec.field(default_factory=_Arguments)


def is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics" or {"names", "imgsz", "task"} <= set(metadata)


def describe_graph(graph: Any, metadata: Mapping[str, str], path: Path) -> tuple[ModelSpec, GraphLayout]:
    """Of an ONNX graph that Ultralytics wrote. Anything but a YOLO for upright or oriented boxes is refused."""
    if (task := metadata.get("task", "detect")) not in ("detect", "obb"):
        raise UserError(
            f"{path}: is a model for {_OTHER_TASKS.get(task, 'another task')} (task {task[:20]!r}), and SORA-DET runs "
            "only Ultralytics' detectors of boxes. Export one of task 'detect' or 'obb'."
        )
    if metadata.get("head") == "RTDETRDecoder" or any(node.op_type == "GridSample" for node in graph.node):
        raise UserError(f"{path}: is an RT-DETR, and of Ultralytics' models SORA-DET runs only YOLOs. Export a YOLO.")
    facts = _parse(metadata, path)
    inputs, outputs = ([_sides(port) for port in ports] for ports in (graph.input, graph.output))
    if len(outputs) != 1 or not inputs or len(inputs[0]) != 4:
        raise UserError(f"{path}: does not take one batch of images and give one tensor. {YOLO_EXPORT_AGAIN}")
    batch, channels, height, width = inputs[0]
    if channels not in (1, 3):
        raise UserError(f"{path}: takes {channels} bands, and does not say which. Export a model for RGB or grey.")
    frame = (height, width) if height and width else None
    if not (32 <= min(frame or (32,)) <= max(frame or (32,)) <= MAX_SIZE and 0 <= batch <= _MAX_BATCH):
        raise UserError(
            f"{path}: its input is not 32 to {MAX_SIZE:,} px and up to {_MAX_BATCH} images. {YOLO_EXPORT_AGAIN}"
        )
    oriented = task == "obb"
    gives_rows = facts.end2end or bool(facts.args.nms) or outputs[0][-1:] == [6 + oriented]
    min_score = (facts.args.conf or _MIN_SCORE) if facts.args.nms and not facts.end2end else 0
    parameters = sum(math.prod(tensor.dims) for tensor in graph.initializer)
    spec = ModelSpec(
        {"type": "Ultralytics"},
        tuple(str(facts.names[label]) for label in range(len(facts.names))),
        Preprocessing(max(frame or facts.imgsz), scale=Scale(frames=True, zoom=1)),
        geometry="oriented" if oriented else "box",
        nms_iou=1 if gives_rows or oriented else NMS_IOU,  # `Letterbox` suppresses oriented boxes by their own rule
        max_detections=_MAX_DETECTIONS,
    )
    return spec, GraphLayout(frame, batch or None, facts.stride, channels, gives_rows, min_score, parameters)


def refuse_pickled_model(path: Path) -> None:
    """Raise for a .pt file that is not a checkpoint of ours under that name. Its bytes are only searched."""
    if path.suffix.lower() == ".pt" and not _mentions(path, b'"format_version"'):
        what = "is a pickled model, and loading one runs code" if path.exists() else "no such file"
        raise UserError(
            f"{path}: {what}. If it is Ultralytics', export it and give the .onnx file: "
            f"yolo export {shlex.quote(f'model={path}')} format=onnx"
        )


def _mentions(path: Path, text: bytes) -> bool:
    """Whether the pickle in a PyTorch archive holds these bytes."""
    if not path.is_file():
        return False
    with open_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return text in archive.open(name).read(_MAX_PICKLE_BYTES)
        except (zipfile.BadZipFile, zlib.error, StopIteration, OSError, EOFError, RuntimeError, ValueError):
            return False


def _parse(metadata: Mapping[str, str], path: Path) -> _Metadata:
    """The values are Python's `str` of plain data. `literal_eval` reads literals only, and runs nothing."""
    try:
        texts = {key: metadata[key] for key in _Metadata.__struct_fields__ if key in metadata}
        if sum(map(len, texts.values())) > _MAX_TEXT:
            raise ValueError(f"it is over {_MAX_TEXT:,} characters long")
        values = {key: ast.literal_eval(text) for key, text in texts.items()}
        if isinstance(values.get("names"), list):
            values["names"] = dict(enumerate(values["names"]))
        facts = msgspec.convert(values, _Metadata, strict=False)
        if set(facts.names) != set(range(len(facts.names))):
            raise ValueError("its classes are not numbered from 0")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, msgspec.ValidationError) as error:
        raise UserError(
            f"{path}: its Ultralytics metadata is damaged ({str(error)[:100]}). {YOLO_EXPORT_AGAIN}"
        ) from error
    return facts


def _sides(port: Any) -> list[int]:
    """0 for a side that is free."""
    return [side.dim_value for side in port.type.tensor_type.shape.dim]
