"""From a network to an `Export` in memory: traced to ONNX, converted for OpenVINO, and serialised."""

from __future__ import annotations

import copy
import hashlib
import io
import secrets
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import torch

from sora_det import __version__
from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently
from sora_det.compat.tracing import tracing
from sora_det.deploy.graph import Detect, WholeGraph
from sora_det.deploy.tensorrt import MAX_TOP_K
from sora_det.geometry.kinds import GEOMETRIES
from sora_det.geometry.resize import fitted_shape
from sora_det.inference.runtimes.openvino_runtime import from_onnx
from sora_det.inference.tta import candidate_limit
from sora_det.models.detectors.network import Network
from sora_det.weights.exports import CANDIDATES, CANVAS, INPUT, LOGITS, OUTPUTS, Details, Export, to_metadata
from sora_det.weights.spec import ModelSpec

OPSET = 17

_LOOSE_CANVAS = "loose_canvas"
_FREE_SIDES = {INPUT: ("batch", "height", "width"), _LOOSE_CANVAS: ("canvases", "rows", "columns")}


def candidates_for(spec: ModelSpec, target: str) -> int:
    """As many as `Detector` takes, or as TensorRT can."""
    if target != "tensorrt":
        return candidate_limit(spec.max_detections)
    if spec.max_detections > MAX_TOP_K:
        raise UserError(
            f"TensorRT sorts at most {MAX_TOP_K:,} boxes, and the model keeps {spec.max_detections:,}. "
            "Lower --max-detections."
        )
    return MAX_TOP_K


def trace(network: Network, spec: ModelSpec, details: Details) -> bytes:
    """An ONNX graph with a free size and batch, which gives its inner tensors after `OUTPUTS`.

    `network` is fused, unless the unfused one is to be timed. The graph stays bytes on its way to OpenVINO: the
    protobuf that mmdeploy holds us to is pure Python, and takes a third of a second each way.
    """
    is_fitted = details.frame is not None and fitted_shape(details.frame, spec.preprocessing.size) == details.frame
    graph = WholeGraph(Detect(network, spec, details.candidates, details.nms), resize=not is_fitted).eval()
    shape, bands = (64, 4 * 64), len(spec.preprocessing.bands)  # the trace holds at any size
    examples = {INPUT: torch.zeros(2, *shape, bands, dtype=torch.uint8)}
    if details.target == "openvino":
        # OpenVINO simplifies across whatever is joined, and our runtime has to cut the graph at the canvas again.
        examples[_LOOSE_CANVAS] = torch.zeros(2, *shape, bands)
    file = io.BytesIO()
    with tracing(), torch.no_grad():
        torch.onnx.export(
            graph,
            tuple(examples.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            autograd_inlining=False,
            opset_version=OPSET,
            input_names=list(examples),
            output_names=[*OUTPUTS, CANVAS, *CANDIDATES, *(LOGITS if details.one_stage else ())],
            dynamic_axes={name: dict(enumerate(_FREE_SIDES[name])) for name in examples},
        )
    return file.getvalue()


def for_target(traced: bytes, spec: ModelSpec, details: Details) -> Any:
    """The model as the target's own tools hold it, with `OUTPUTS` alone."""
    return _for_openvino(traced) if details.target == "openvino" else _for_onnx(traced, spec, details)


def _for_onnx(traced: bytes, spec: ModelSpec, details: Details) -> Any:
    onnx = import_silently("onnx")
    model = onnx.load_model_from_string(traced)
    del model.graph.output[len(OUTPUTS) :]
    rows = ["batch", spec.max_detections if details.nms else details.candidates]
    boxes = [*rows, GEOMETRIES[spec.geometry].columns]
    for output, shape in zip(model.graph.output, (boxes, rows, rows), strict=True):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))
    model.producer_name, model.producer_version = "sora-det", __version__
    return model


def _for_openvino(traced: bytes) -> Any:
    model = from_onnx(traced)
    images, loose = model.get_parameters()
    for reader in loose.output(0).get_target_inputs():
        reader.replace_source_output(model.get_results()[len(OUTPUTS)].input_value(0))
    return import_silently("openvino").Model(model.get_results()[: len(OUTPUTS)], [images], "sora_det")


def serialise(model: Any, spec: ModelSpec, details: Details, path: Path) -> Export:
    """Fix the sides that are static, add the description, and serialise. Nothing is written to `path`."""
    sides = [details.batch, *(details.frame or (None, None))]
    if details.target != "openvino":
        model = copy.deepcopy(model)
        fixed = dict(zip(_FREE_SIDES[INPUT], sides, strict=True))
        for port in (*model.graph.input, *model.graph.output):
            for side in port.type.tensor_type.shape.dim:
                if fixed.get(side.dim_param):
                    side.dim_value = fixed[side.dim_param]
        del model.graph.value_info[:]
        import_silently("onnx").helper.set_model_props(model, to_metadata(spec, details))
        return Export(spec, details, path, model.SerializeToString())
    model = model.clone()
    model.reshape([*(side or -1 for side in sides), len(spec.preprocessing.bands)])
    # The graph holds the tensors' hash, which is known only once both are serialised.
    blank = secrets.token_hex(32)
    for key, value in to_metadata(spec, msgspec.structs.replace(details, tensors_sha256=blank)).items():
        model.set_rt_info(value, key)
    graph, tensors = _openvino_files(model)
    details = msgspec.structs.replace(details, tensors_sha256=hashlib.sha256(tensors).hexdigest())
    return Export(spec, details, path, graph.replace(blank.encode(), details.tensors_sha256.encode()), tensors)


def _openvino_files(model: Any) -> tuple[bytes, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.xml")
        try:
            import_silently("openvino").save_model(model, file, compress_to_fp16=False)
        except RuntimeError as error:
            if "iostream" not in str(error):
                raise
            raise UserError(
                f"{Path(folder).parent}: cannot be written. Free some space there, or set TMPDIR to another folder."
            ) from error
        return file.read_bytes(), file.with_suffix(".bin").read_bytes()
