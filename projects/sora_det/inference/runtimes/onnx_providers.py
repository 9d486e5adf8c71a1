"""ONNX Runtime's execution providers for a GPU: loading their libraries, and their settings."""

from __future__ import annotations

import contextlib
import hashlib
import io
from importlib import import_module
from typing import Any

from sora_det.common.cache import cache_folder
from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes.onnx_graphs import PIXELS
from sora_det.weights.exports import Export

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))

Provider = tuple[str, dict[str, Any]]

_MIN_SIDE, _LEAST_MAX_SIDE = 32, 1536


class ProviderError(UserError):
    """A GPU, or TensorRT on it, cannot be used."""

    @classmethod
    def of(cls, export: Export, provider: str, gpu: int, reason: str) -> ProviderError:
        needs = "'onnxruntime-gpu[cuda,cudnn]'" + (" and 'tensorrt<11'" if provider == TENSORRT else "")
        return cls(
            f"{export.path}: ONNX Runtime cannot use {'TensorRT' if provider == TENSORRT else 'CUDA'} on GPU {gpu} "
            f"here ({reason}). Install {needs} in place of onnxruntime, or give --device cpu."
        )


def load_libraries(provider: str) -> None:
    """pip puts CUDA, cuDNN and TensorRT where the providers do not look. One that is loaded already is found."""
    if preload := getattr(import_silently("onnxruntime"), "preload_dlls", None):  # since 1.21
        with contextlib.redirect_stdout(io.StringIO()):
            preload()
    if provider == TENSORRT:
        with contextlib.suppress(ImportError, OSError):
            import_module("tensorrt")


def cuda_provider(gpu: int) -> Provider:
    """By default it would time every convolution algorithm again for each new shape."""
    return CUDA, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC"}


def tensorrt_provider(export: Export, gpu: int, half: bool) -> Provider:
    """One engine for all the shapes that `engine_takes`. Without a profile it is built again for each larger one."""
    from importlib.metadata import distributions

    options: dict[str, Any] = {"device_id": gpu, "trt_fp16_enable": half, "trt_int8_enable": export.details.int8}
    if not _is_fixed(export):
        size = export.spec.preprocessing.size
        bands = export.ultralytics.channels if export.ultralytics else len(export.spec.preprocessing.bands)
        for name, side in (("min", _MIN_SIDE), ("opt", size + -size % 32), ("max", _max_side(export))):
            options[f"trt_profile_{name}_shapes"] = f"{PIXELS}:1x{side}x{side}x{bands}"
    # The provider names a cached engine after the graph's layout alone, so each model gets a folder of its own.
    makers = sorted(f"{d.name} {d.version}" for d in distributions() if d.name.startswith(("onnxruntime", "tensorrt")))
    key = hashlib.sha256(export.graph + repr((makers, options)).encode()).hexdigest()[:32]
    (folder := cache_folder() / "engines").mkdir(parents=True, exist_ok=True)
    return TENSORRT, {**options, "trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder / key)}


def engine_takes(export: Export, shape: tuple[int, ...]) -> bool:
    """Whether a canvas of this shape lies within the engine's profile."""
    return _is_fixed(export) or (shape[0] == 1 and _MIN_SIDE <= min(shape[1:3]) <= max(shape[1:3]) <= _max_side(export))


def _is_fixed(export: Export) -> bool:
    return export.ultralytics is not None and export.ultralytics.frame is not None


def _max_side(export: Export) -> int:
    """Room for tiles and for TTA's largest view."""
    side = max(_LEAST_MAX_SIDE, export.spec.preprocessing.size * 4 // 3)
    return side + -side % 32
