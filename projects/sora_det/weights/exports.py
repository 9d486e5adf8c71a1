"""Exported models as files: what they hold, and reading them without trusting them. Nothing here needs torch."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_EXPORT_BYTES
from sora_det.common.reading import read_file
from sora_det.compat.telemetry import import_silently
from sora_det.weights.spec import SPEC_KEY, ModelSpec
from sora_det.weights.ultralytics import YOLO_EXPORT_AGAIN, GraphLayout, describe_graph, is_ultralytics

DETAILS_KEY = "sora_det_export"
FOLDER_MODEL = "model.xml"

INPUT = "images"
OUTPUTS = ("boxes", "scores", "labels")
CANVAS = "canvas"
"""The inner tensor that holds the resized and padded images: float32 `(B, H, W, bands)`, from 0 to 255."""
CANDIDATES = ("candidate_boxes", "candidate_scores", "candidate_labels")
"""The inner tensors after the first top-k, in pixels of the canvas."""
LOGITS = ("box_logits", "class_logits", "anchors")
"""The inner tensors that hold a one-stage head's `Predictions`."""

EXPORT_AGAIN = "Write it again with `sora-det export`."


class Details(msgspec.Struct, frozen=True):
    """What an export holds besides its `ModelSpec`.

    Attributes:
        one_stage: whether the graph has `LOGITS`. Other graphs decode their boxes in the network's own precision.
        candidates: the K of the first top-k.
        frame, batch: the input's fixed height and width, and its fixed number of images; None if free.
        sizes: the parameter counts and GFLOPs of the network that it was made from, as far as they are known.
        tensors_sha256: of OpenVINO's .bin file, which ties it to its .xml.
    """

    target: Literal["onnx", "openvino", "tensorrt"]
    one_stage: bool
    candidates: int
    nms: bool
    frame: tuple[int, int] | None
    batch: int | None
    int8: bool
    sizes: dict[Literal["params_train", "params_fused", "params_with_auxiliary", "gflops"], int | float]
    tensors_sha256: str = ""

    @property
    def inner(self) -> tuple[str, ...]:
        """The tensors that our runtimes ask the graph for."""
        return LOGITS if self.one_stage else CANDIDATES


@dataclass(frozen=True, eq=False)
class Export:
    """An exported model in memory: the bytes of an ONNX file, or of OpenVINO's .xml with its .bin as `tensors`.

    `ultralytics` is set for a graph that Ultralytics wrote.
    """

    spec: ModelSpec
    details: Details
    path: Path
    graph: bytes
    tensors: bytes | None = None
    ultralytics: GraphLayout | None = None

    @property
    def format(self) -> str:
        return "onnx" if self.tensors is None else "openvino"

    @property
    def remedy(self) -> str:
        """What to do about a damaged graph."""
        return EXPORT_AGAIN if self.ultralytics is None else YOLO_EXPORT_AGAIN


def export_file(path: str | os.PathLike[str]) -> Path | None:
    """The graph's file, if `path` names an exported model: an .onnx, an .xml, or a folder with a model.xml."""
    path = Path(path).expanduser()
    if os.path.isfile(path / FOLDER_MODEL):
        return path / FOLDER_MODEL
    return path if path.suffix.lower() in (".onnx", ".xml", ".engine", ".plan") else None


def load_export(path: Path) -> Export:
    """The runtimes get these bytes and never the path, so a graph cannot make them open another file."""
    if path.suffix.lower() == ".onnx":
        return _load_onnx(path)
    if path.suffix.lower() != ".xml":
        raise UserError(
            f"{path}: a TensorRT engine is machine code, which SORA-DET does not load from outside. Give the .onnx "
            "file from `sora-det export --to tensorrt`."
        )
    graph = _read(path)
    spec, details = _description(_openvino_metadata(graph, path), path)
    tensors = _read(path.with_suffix(".bin"))
    if hashlib.sha256(tensors).hexdigest() != details.tensors_sha256:
        raise UserError(f"{path.with_suffix('.bin')}: is damaged or belongs to another export. Copy both files again.")
    return Export(spec, details, path, graph, tensors)


def to_metadata(spec: ModelSpec, details: Details) -> dict[str, str]:
    return {SPEC_KEY: spec.to_json(), DETAILS_KEY: msgspec.json.encode(details).decode()}


def _read(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise UserError(f"{path}: no such file. Give a model from `sora-det export`; OpenVINO's is an .xml and a .bin.")
    return read_file(path, MAX_EXPORT_BYTES)


def _description(metadata: Mapping[str, str], path: Path) -> tuple[ModelSpec, Details]:
    if SPEC_KEY not in metadata or DETAILS_KEY not in metadata:
        raise UserError(
            f"{path}: holds no SORA-DET model description. Give a model that `sora-det export` wrote, or an .onnx file "
            "from Ultralytics' `yolo export`."
        )
    spec = ModelSpec.from_json(metadata[SPEC_KEY], path)
    try:
        details = msgspec.json.decode(metadata[DETAILS_KEY], type=Details)
        if len(details.sizes) < 4:
            raise msgspec.DecodeError("a size is missing")
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: its model description is damaged ({error}). {EXPORT_AGAIN}") from error
    return spec, details


def _load_onnx(path: Path) -> Export:
    graph, onnx = _read(path), import_silently("onnx")
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(graph)
    except DecodeError as error:
        raise UserError(f"{path}: is damaged or is not an ONNX file. Copy it again.") from error
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    is_foreign = SPEC_KEY not in metadata and is_ultralytics(metadata)
    _check_contents(model, path, YOLO_EXPORT_AGAIN if is_foreign else EXPORT_AGAIN)
    if not is_foreign:
        return Export(*_description(metadata, path), path, graph)
    spec, layout = describe_graph(model.graph, metadata, path)
    details = Details(
        "onnx",
        one_stage=False,
        candidates=0,
        nms=layout.gives_rows,
        frame=layout.frame,
        batch=layout.batch,
        int8=any(node.op_type == "QuantizeLinear" for node in model.graph.node),
        sizes={"params_fused": layout.parameters},
    )
    return Export(spec, details, path, graph, ultralytics=layout)


def _check_contents(model: Any, path: Path, remedy: str) -> None:
    onnx = import_silently("onnx")
    for part in _messages(model):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location != part.DEFAULT):
            raise UserError(f"{path}: refers to tensors in other files, which are never read. {remedy}")
        if isinstance(part, onnx.NodeProto) and (part.domain not in ("", "ai.onnx") or part.op_type == "Loop"):
            raise UserError(f"{path}: has the operator {part.op_type!r}, which is a custom one or a loop. {remedy}")


def _messages(message: Any) -> Iterator[Any]:
    """A protobuf message and all within it: subgraphs, functions and attributes can hold tensors and nodes too."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _openvino_metadata(graph: bytes, path: Path) -> dict[str, str]:
    from defusedxml import ElementTree

    try:
        net = ElementTree.fromstring(graph)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: is damaged or is not an OpenVINO model ({error}). Copy it again.") from error
    for layer in net.iter("layer"):
        if not layer.get("version", "").startswith("opset") or layer.get("type") in ("Loop", "TensorIterator"):
            raise UserError(
                f"{path}: has the layer {layer.get('type')!r}, which is a custom one or a loop. {EXPORT_AGAIN}"
            )
    return {entry.tag: entry.get("value", "") for entry in net.findall("rt_info/*")}
