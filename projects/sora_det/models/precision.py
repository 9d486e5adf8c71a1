"""Choosing the device, and the fastest precision that it has."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Sequence
from functools import cache

import torch

from sora_det.common.errors import UserError

logger = logging.getLogger("sora_det")

_OTHER_BUILD = "Install a PyTorch that has them: for a V100 or a GTX 10xx card, its build for CUDA 12.6."


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device; by default a GPU that this PyTorch can run on, if there is one. A GPU always has its index."""
    if name is None:
        if not (gpus := usable_gpus()):
            if torch.cuda.is_available():
                _warn_of_unused_gpu()
            return torch.device("cpu")
        return torch.device("cuda", current if (current := torch.cuda.current_device()) in gpus else gpus[0])
    kind, _, number = (f"cuda:{name}" if str(name).isdecimal() else str(name)).partition(":")
    if kind == "cpu" and not number:
        return torch.device("cpu")
    if kind != "cuda" or not (number == "" or number.isdecimal()):
        raise UserError(f"--device {name}: is not a device that SORA-DET runs on. Use cpu, cuda or cuda:N.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(number or 0) >= count:
        raise UserError(f"--device {name}: PyTorch sees {count} GPUs here. Leave --device out.")
    gpus = usable_gpus()
    index = int(number) if number else torch.cuda.current_device()
    if index not in gpus:
        raise UserError(f"--device {name}: this PyTorch has no kernels for {_gpu_name(index)}. {_OTHER_BUILD}")
    return torch.device("cuda", index)


def usable_gpus() -> list[int]:
    """Those that this PyTorch has kernels for. `torch.cuda.is_available` accepts others too."""
    if not torch.cuda.is_available():
        return []
    built_for = [] if torch.version.hip else torch.cuda.get_arch_list()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own warning about such a GPU runs to many lines
        capabilities = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    return [index for index, each in enumerate(capabilities) if not built_for or _has_kernels(each, built_for)]


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; else float16 on a GPU with tensor cores; else float32."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        has_tensor_cores = major >= 7 and "GTX" not in torch.cuda.get_device_name(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if has_tensor_cores else torch.float32
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def _has_kernels(capability: tuple[int, int], built_for: Sequence[str]) -> bool:
    """Machine code ("sm_86") runs on later GPUs of its major version, and PTX ("compute_86") on every later one."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built_for)):
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return True
    return False


def _gpu_name(index: int) -> str:
    return f"GPU {index}, a {torch.cuda.get_device_name(index)}"


@cache
def _warn_of_unused_gpu() -> None:
    logger.warning("Running on the CPU: this PyTorch has no kernels for %s. %s", _gpu_name(0), _OTHER_BUILD)
