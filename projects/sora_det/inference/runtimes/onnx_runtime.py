"""Running an ONNX export with ONNX Runtime: on the CPU, with CUDA, or through its TensorRT provider."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from sora_det.common.cache import cache_folder
from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes.graph_runtime import GraphRuntime
from sora_det.weights.exports import CANVAS, Export

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))

_PIXELS = "canvas_uint8"


class ONNXRuntime(GraphRuntime):
    """Args:

    gpu: its index; None for the CPU.
    insist: fail if that GPU, or TensorRT on it, cannot be used. Otherwise the next best is.
    """

    def __init__(self, export: Export, precision: str | None, gpu: int | None, tensorrt: bool, insist: bool) -> None:
        super().__init__(export)
        tensorrt = tensorrt and gpu is not None
        if precision not in (None, "float32", *(["float16"] if tensorrt and export.details.one_stage else [])):
            raise UserError(f"precision {precision!r}: ONNX Runtime runs {export.path} in float32. Leave it out.")
        wanted: list[tuple[str, dict[str, Any]]] = [] if gpu is None else [(CUDA, {"device_id": gpu})]
        if tensorrt:
            half = precision != "float32" and export.details.one_stage
            wanted.insert(0, (TENSORRT, {"device_id": gpu, **_tensorrt_options(export, gpu, half)}))
        available = import_silently("onnxruntime").get_available_providers()
        self._providers = [each for each in wanted if each[0] in available]
        try:
            self._graph = middle(read_model(export), export.details.inner)
            self._sessions = {False: open_session(self._graph.SerializeToString(), self._threads, self._providers)}
        except Exception as error:
            raise self._cannot_run(error) from error
        # ONNX Runtime falls back on the next provider when one lacks its libraries or its GPU.
        used = self._sessions[False].get_providers()[0]
        if insist and wanted and used != wanted[0][0]:
            raise UserError(
                f"{export.path}: ONNX Runtime cannot use {'TensorRT' if tensorrt else 'CUDA'} on GPU {gpu} here. "
                "Install onnxruntime-gpu in place of onnxruntime, or leave --device and --runtime out."
            )
        if used != CPU:
            self.device, self.streams = f"cuda:{gpu}", 2
            self._sessions[True] = self._sessions[False]

    def _run(self, canvas: np.ndarray, in_stream: bool) -> Sequence[np.ndarray]:
        with self._lock:
            if in_stream not in self._sessions:
                # Each calling thread works too, so the streams and this pool together fill the cores.
                self._sessions[in_stream] = open_session(
                    self._graph.SerializeToString(), self._threads - self.streams + 1
                )
        return self._sessions[in_stream].run(None, {_PIXELS: canvas})


def read_model(export: Export) -> Any:
    return import_silently("onnx").load_model_from_string(export.graph)


def open_session(graph: bytes, threads: int, providers: Sequence[Any] = ()) -> Any:
    onnxruntime = import_silently("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(graph, options, providers=[*providers, CPU])


def middle(model: Any, outputs: Sequence[str]) -> Any:
    """A copy of the part from a uint8 canvas of any shape to these inner tensors."""
    onnx = import_silently("onnx")
    needed, nodes = set(outputs), []
    bands = model.graph.input[0].type.tensor_type.shape.dim[3].dim_value
    for node in reversed(model.graph.node):
        if CANVAS not in node.output and needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Cast", [_PIXELS], [CANVAS], to=onnx.TensorProto.FLOAT), *reversed(nodes)],
        "middle",
        [onnx.helper.make_tensor_value_info(_PIXELS, onnx.TensorProto.UINT8, ["batch", "height", "width", bands])],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in needed],
    )
    return onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def _tensorrt_options(export: Export, gpu: int | None, half: bool) -> dict[str, Any]:
    """The provider names a cached engine after the graph's layout alone, so each model gets a folder of its own."""
    from importlib.metadata import distributions

    makers = sorted(f"{d.name} {d.version}" for d in distributions() if d.name.startswith(("onnxruntime", "tensorrt")))
    key = hashlib.sha256(export.graph + repr((makers, gpu, half)).encode()).hexdigest()[:32]
    (folder := cache_folder() / "engines").mkdir(parents=True, exist_ok=True)
    precisions = {"trt_fp16_enable": half, "trt_int8_enable": export.details.int8}
    return {**precisions, "trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder / key)}
