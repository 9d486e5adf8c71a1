"""What each runtime can run, and where. It imports nothing heavy, so that `--help` stays quick."""

from __future__ import annotations

from typing import NamedTuple


class RuntimeInfo(NamedTuple):
    """One row of `RUNTIMES`.

    Attributes:
        package: what must be installed.
        formats: the models that it reads: "weights", "onnx" or "openvino".
        devices: "cpu", "cuda" or both.
        target: the `export --to` that converts weights for it.
        opener: the module of this package and its function that takes a model, a device and a precision.
    """

    package: str
    formats: tuple[str, ...]
    devices: tuple[str, ...]
    target: str | None
    opener: tuple[str, str]


RUNTIMES = {
    "pytorch": RuntimeInfo("torch", ("weights",), ("cpu", "cuda"), None, ("torch_runtime", "open_weights")),
    "tensorrt": RuntimeInfo("onnxruntime", ("onnx",), ("cuda",), "tensorrt", ("onnx_runtime", "open_tensorrt")),
    "openvino": RuntimeInfo(
        "openvino", ("onnx", "openvino"), ("cpu",), "openvino", ("openvino_runtime", "OpenVINORuntime")
    ),
    "onnxruntime": RuntimeInfo("onnxruntime", ("onnx",), ("cpu", "cuda"), "onnx", ("onnx_runtime", "ONNXRuntime")),
}
"""For each format and device, the faster runtime comes first."""

TARGETS = tuple(sorted(info.target for info in RUNTIMES.values() if info.target))
