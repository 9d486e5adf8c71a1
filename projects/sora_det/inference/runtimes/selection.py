"""Choosing a model's runtime and device from `RUNTIMES`, and opening it."""

from __future__ import annotations

import logging
import os
import re
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from sora_det.common.errors import UserError
from sora_det.inference.runtimes.onnx_providers import ProviderError
from sora_det.inference.runtimes.table import RUNTIMES
from sora_det.weights.exports import Export, export_file, load_export

logger = logging.getLogger("sora_det")


def open_model(model: Any, device: str | None, precision: str | None, runtime: str | None) -> Any:
    """The first `Runtime` that starts, for `Weights` or an `Export`. What the caller names is never replaced."""
    if not isinstance(model, Export):
        if runtime not in (None, "pytorch"):
            raise UserError(f"{model.path}: {runtime} runs exported models only. Write one with `sora-det export`.")
        return _open("pytorch", model, device, precision)
    *preferred, last = _choices(model, device, runtime)
    for name, place in preferred:
        try:
            return _open(name, model, place, precision)
        except ProviderError as error:
            logger.warning("%s A slower runtime is used meanwhile.", error)
    return _open(last[0], model, last[1], precision)


def uses_gpu(model: object, runtime: str | None = None) -> bool:
    """Whether this model, or its file, would go to a GPU if there were one and no device were named."""
    if isinstance(model, str | os.PathLike) and (file := export_file(model)):
        model = load_export(file)
    if isinstance(model, Export):
        return _choices(model, None, runtime)[0][1] != "cpu"
    info = RUNTIMES[runtime or "pytorch"]
    return "cuda" in info.devices and (info.package == "torch" or "cpu" not in info.devices or _has_gpu_build())


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _choices(export: Export, device: str | None, runtime: str | None) -> list[tuple[str, str]]:
    """The runtimes and devices to try, in order. There is at least one."""
    parsed = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?(\d{1,4})", "cuda" if device is None else str(device))
    if parsed is None:
        raise UserError(f"--device {device}: is not a device that SORA-DET runs on. Use cpu, cuda or cuda:N.")
    names = [name for name, info in RUNTIMES.items() if export.format in info.formats and runtime in (None, name)]
    if not names:
        raise UserError(f"{export.path}: cannot be run by {runtime}. Leave --runtime out.")
    if runtime is None:
        names = [name for name in names if name != "tensorrt" or export.details.target == "tensorrt"]
        if not export.details.one_stage:  # a graph that decodes its own boxes is checked in ONNX Runtime
            names.sort(key=lambda name: name == "openvino")
    on_cpu = [name for name in names if "cpu" in RUNTIMES[name].devices]
    on_cpu.sort(key=lambda name: find_spec(RUNTIMES[name].package) is None)
    cpu = [(name, "cpu") for name in on_cpu[:1]]
    gpu = [(name, f"cuda:{int(parsed[2] or 0)}") for name in names if "cuda" in RUNTIMES[name].devices]
    if device is None:
        return gpu + cpu if _has_gpu_build() else cpu or gpu
    if parsed[1] and not cpu:
        raise UserError(f"--runtime {runtime}: needs a GPU. Leave --device cpu out.")
    if not parsed[1] and not gpu:
        raise UserError(f"--device {device}: OpenVINO runs {export.path} on the CPU. Leave --device out.")
    return cpu if parsed[1] else gpu


def _has_gpu_build() -> bool:
    return installed_version("onnxruntime-gpu") is not None


def _open(runtime: str, model: Any, device: str | None, precision: str | None) -> Any:
    module, function = RUNTIMES[runtime].opener
    return getattr(import_module(f"{__package__}.{module}"), function)(model, device, precision)
