"""Which runtime an exported model gets."""

from __future__ import annotations

import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from sora_det.common.errors import UserError
from sora_det.inference.runtimes.graph_runtime import GraphRuntime
from sora_det.weights.exports import Export


def open_export(export: Export, device: str | None, precision: str | None, runtime: str | None) -> GraphRuntime:
    """By default a GPU if ONNX Runtime has one; else OpenVINO if it is installed, which is the faster on a CPU."""
    from sora_det.inference.runtimes.onnx_runtime import ONNXRuntime
    from sora_det.inference.runtimes.openvino_runtime import OpenVINORuntime

    named = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?(\d{1,4})", "cuda" if device is None else str(device))
    if named is None:
        raise UserError(f"--device {device}: is not a device that SORA-DET runs on. Use cpu, cuda or cuda:N.")
    gpu, is_onnx = None if named[1] else int(named[2] or 0), export.tensors is None
    if runtime == "pytorch" or (not is_onnx and runtime not in (None, "openvino")):
        raise UserError(f"{export.path}: cannot be run by {runtime}. Leave --runtime out.")
    if runtime == "tensorrt" and gpu is None:
        raise UserError("--runtime tensorrt: needs a GPU. Leave --device cpu out.")
    insist = gpu is not None and (device is not None or runtime == "tensorrt")
    if runtime == "openvino" or not is_onnx:
        if insist:
            raise UserError(f"--device {device}: OpenVINO runs {export.path} on the CPU. Leave --device out.")
        return OpenVINORuntime(export, precision)
    if gpu is not None and (insist or installed_version("onnxruntime-gpu")):
        tensorrt = runtime == "tensorrt" or (runtime is None and export.details.target == "tensorrt")
        opened = ONNXRuntime(export, precision, gpu, tensorrt, insist)
        if opened.device != "cpu":
            return opened
    if runtime is None and find_spec("openvino") and (export.details.one_stage or not find_spec("onnxruntime")):
        return OpenVINORuntime(export, precision)
    return ONNXRuntime(export, precision, None, tensorrt=False, insist=False)


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
