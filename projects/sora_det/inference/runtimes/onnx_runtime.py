"""Running an ONNX export with ONNX Runtime: on the CPU, with CUDA, or through its TensorRT provider."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes.graph_runtime import GraphRuntime, last_line
from sora_det.inference.runtimes.onnx_graphs import PIXELS, runnable
from sora_det.inference.runtimes.onnx_providers import (
    CPU,
    TENSORRT,
    Provider,
    ProviderError,
    cuda_provider,
    engine_takes,
    load_libraries,
    tensorrt_provider,
)
from sora_det.weights.exports import Export

logger = logging.getLogger("sora_det")


class ONNXRuntime(GraphRuntime):
    """`device` is "cpu" or "cuda:N". Raises `ProviderError` unless that GPU, or TensorRT on it, runs the graph."""

    def __init__(self, export: Export, device: str, precision: str | None, *, tensorrt: bool = False) -> None:
        super().__init__(export)
        half = tensorrt and export.details.one_stage and precision != "float32"
        if precision not in (None, "float32", *(["float16"] if half else [])):
            raise UserError(f"precision {precision!r}: ONNX Runtime runs {export.path} in float32. Leave it out.")
        import_silently("onnxruntime")
        self.name = "tensorrt" if tensorrt else "onnxruntime"
        self.precision = "float16" if half and not export.details.int8 else self.precision
        self._export, self._engine, self.device = export, None, device
        try:
            self._graph = runnable(export).SerializeToString()
            self._sessions = {False: open_session(self._graph, self._threads)} if device == "cpu" else {}
        except Exception as error:
            raise self._cannot_run(error) from error
        if device != "cpu":
            gpu, self.streams = int(device.partition(":")[2]), 2
            if tensorrt:
                self._engine = self._open_on_gpu(tensorrt_provider(export, gpu, half), cuda_provider(gpu))
            self._sessions = dict.fromkeys((False, True), self._open_on_gpu(cuda_provider(gpu)))

    def _open_on_gpu(self, *providers: Provider) -> Any:
        """ONNX Runtime passes over a provider that lacks its libraries, and finds a lack of kernels only in a run."""
        name, gpu = providers[0][0], providers[0][1]["device_id"]
        if name not in import_silently("onnxruntime").get_available_providers():
            raise ProviderError.of(self._export, name, gpu, "this build has no such provider")
        load_libraries(name)
        if name == TENSORRT:
            logger.info("Starting TensorRT. The first run builds an engine, which takes some minutes.")
        try:
            session = open_session(self._graph, self._threads, providers)
            if session.get_providers()[0] != name:
                raise RuntimeError("its libraries cannot be loaded")
            batch, *sides = session.get_inputs()[0].shape
            shape = [
                batch if isinstance(batch, int) else 1,
                *(each if isinstance(each, int) else 256 for each in sides),
            ]
            session.run(None, {PIXELS: np.zeros(shape, np.uint8)})
        except Exception as error:  # it raises kinds of its own
            raise ProviderError.of(self._export, name, gpu, last_line(error)) from error
        return session

    def _run(self, canvas: np.ndarray, in_stream: bool) -> Sequence[np.ndarray]:
        if self._engine is not None and engine_takes(self._export, canvas.shape):
            return self._engine.run(None, {PIXELS: canvas})
        with self._lock:
            if in_stream not in self._sessions:
                # Each calling thread works too, so the streams and this pool together fill the cores.
                self._sessions[in_stream] = open_session(self._graph, self._threads - self.streams + 1)
        return self._sessions[in_stream].run(None, {PIXELS: canvas})


def open_tensorrt(export: Export, device: str, precision: str | None) -> ONNXRuntime:
    return ONNXRuntime(export, device, precision, tensorrt=True)


def open_session(graph: bytes, threads: int, providers: Sequence[Provider] = ()) -> Any:
    """A session that raises where a provider fails, instead of printing that and moving to another."""
    onnxruntime = import_silently("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(graph, options, providers=[*providers, CPU], enable_fallback=False)
    session.disable_fallback()
    return session
