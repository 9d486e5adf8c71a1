"""Choosing the device, and the fastest precision that it has."""

from __future__ import annotations

import torch

from sora_det.common.errors import UserError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device; by default a GPU if there is one. A GPU always has its index."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = (f"cuda:{name}" if str(name).isdecimal() else str(name)).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index == "" or index.isdecimal()):
        raise UserError(f"--device {name}: is not a device that SORA-DET runs on. Use cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise UserError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here. Leave --device out.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; else float16 on a GPU and float32 on a CPU, where emulating it is slower."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32
