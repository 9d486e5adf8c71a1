"""Running an exported model with OpenVINO, on the CPU."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.compat.signal_stack import openvino_core
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes.graph_runtime import GraphRuntime
from sora_det.inference.runtimes.onnx_graphs import runnable
from sora_det.weights.exports import CANVAS, Export

MAX_COMPILED_SHAPES = 4
"""Compiling for one shape takes some tenths of a second and saves a tenth of each pass. Later shapes share a model."""

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class OpenVINORuntime(GraphRuntime):
    """`device` is "cpu"."""

    def __init__(self, export: Export, device: str, precision: str | None) -> None:
        super().__init__(export)
        self.name, self.device = "openvino", device
        self._core = openvino_core()
        precision = self._choose(precision)
        self._precision, self.precision = _PRECISIONS[precision], "int8" if export.details.int8 else precision
        try:
            if export.tensors is None:
                self._model = from_onnx(runnable(export).SerializeToString())
            else:
                self._model = middle(read_model(self._core, export), export.details.inner)
        except Exception as error:
            raise self._cannot_run(error) from error
        self._shapes: set[tuple[int, ...]] = set()
        self._compiled: dict[object, Any] = {}

    def _choose(self, precision: str | None) -> str:
        """bfloat16 where the processor has it, as in PyTorch. Graphs that decode their own boxes get float32."""
        has = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") if self._details.one_stage else []
        offered = [name for name, mark in (("bfloat16", "BF16"), ("float16", "FP16")) if mark in has]
        if precision not in (None, "float32", *offered):
            raise UserError(f"precision {precision!r}: OpenVINO cannot run {self._path} in it here. Leave it out.")
        return precision or ("bfloat16" if "bfloat16" in offered else "float32")

    def _run(self, canvas: np.ndarray, in_stream: bool) -> Sequence[np.ndarray]:
        with self._lock:
            if len(self._shapes) < MAX_COMPILED_SHAPES:
                self._shapes.add(canvas.shape)
        shape = canvas.shape if canvas.shape in self._shapes else None
        key, requests = (shape, in_stream), vars(self._local).setdefault("requests", {})
        if key not in requests:
            with self._lock:
                if key not in self._compiled:
                    self._compiled[key] = self._compile(shape, in_stream)
            requests[key] = self._compiled[key].create_infer_request()
        return requests[key].infer(canvas, share_inputs=True, share_outputs=True).to_tuple()

    def _compile(self, shape: tuple[int, ...] | None, in_stream: bool) -> Any:
        model = self._model.clone()
        if shape is not None:
            model.reshape(list(shape))
        settings = {
            "INFERENCE_PRECISION_HINT": self._precision,
            "INFERENCE_NUM_THREADS": self._threads,
            "NUM_STREAMS": str(self.streams if in_stream else 1),
            "ENABLE_CPU_PINNING": False,
        }
        return self._core.compile_model(model, "CPU", settings)


def read_model(core: Any, export: Export) -> Any:
    """The whole graph of an export in OpenVINO's own format."""
    tensors = np.frombuffer(export.tensors or b"", np.uint8).copy()
    return core.read_model(export.graph, import_silently("openvino").Tensor(tensors))


def from_onnx(graph: bytes) -> Any:
    """`convert_model` also simplifies: without that, INT8 convolutions are not fused with their SiLU."""
    return import_silently("openvino").convert_model(io.BytesIO(graph))


def middle(model: Any, outputs: Sequence[str]) -> Any:
    """A copy of the part from a uint8 canvas of any shape to these inner tensors."""
    openvino = import_silently("openvino")
    model = model.clone()
    tensors = {name: out for node in model.get_ops() for out in node.outputs() for name in out.get_names()}
    canvas = openvino.opset13.parameter([-1, -1, -1, model.input(0).get_partial_shape()[3].get_length()], np.uint8)
    # The ReLU changes no pixel. It keeps the plugin from moving the channels first, only to move them back.
    pixels = openvino.opset13.relu(openvino.opset13.convert(canvas, np.float32)).output(0)
    for reader in tensors[CANVAS].get_target_inputs():
        reader.replace_source_output(pixels)
    part = openvino.Model([tensors[name] for name in outputs], [canvas])
    part.validate_nodes_and_infer_types()
    return part
