"""How large a network is."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from sora_det.models.detectors.network import Network
from sora_det.models.fusion import fuse

_aten = torch.ops.aten
_LEFT_FACTOR = {_aten.mm: 0, _aten.bmm: 0, _aten.addmm: 1, _aten.baddbmm: 1}


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def measure(network: Network, size: int = 640, *, fused: Network | None = None) -> dict[str, float]:
    """Parameter counts, and GFLOPs: twice the multiply-adds of the fused network on one square image.

    `params_train` leaves out the side branch that only training runs; `params_with_auxiliary` counts it too.
    A caller that already has `fuse(network)` gives it as `fused`.
    """
    fused = fused or fuse(network)
    everything = count_parameters(network)
    side = sum(count_parameters(part) for name, part in network.named_children() if name.startswith("auxiliary"))
    image = torch.zeros(1, size, size, network.in_channels, dtype=torch.uint8, device=next(fused.parameters()).device)
    # The counter knows attention only when it is spelt out in matrix products.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), _Counter(shapes_only=network.fixed_shapes) as counter:
        fused.candidates(image.permute(0, 3, 1, 2), 1)
    return {
        "params_train": everything - side,
        "params_fused": count_parameters(fused),
        "params_with_auxiliary": everything,
        "gflops": round(2 * counter.multiply_adds / 1e9, 2),
    }


class _Counter(TorchDispatchMode):
    """Counts as `FlopCounterMode` does. That and the meta device import PyTorch's compiler, which takes seconds.

    With `shapes_only`, convolutions give zeros instead of being computed.
    """

    def __init__(self, shapes_only: bool) -> None:
        super().__init__()
        self.shapes_only, self.multiply_adds = shapes_only, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Telling the compiler to skip this class would import it."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = func.overloadpacket
        if kind is _aten.convolution:
            x, kernel, _, *geometry, transposed = args[:7]
            skipped = self.shapes_only and x.ndim == 4 and not transposed
            result = _zero_output(x, kernel, *geometry) if skipped else func(*args)
            self.multiply_adds += (x if transposed else result).numel() * math.prod(kernel.shape[1:])
            return result
        result = func(*args, **(kwargs or {}))
        if kind in _LEFT_FACTOR:
            self.multiply_adds += result.numel() * args[_LEFT_FACTOR[kind]].shape[-1]
        return result


def _zero_output(x: Tensor, kernel: Tensor, *geometry: list[int]) -> Tensor:
    """`geometry` is the stride, padding and dilation, each for both axes or for one at a time."""
    axes = zip(x.shape[2:], kernel.shape[2:], *((each * 2)[:2] for each in geometry), strict=True)
    sides = [(side + 2 * pad - gap * (taps - 1) - 1) // stride + 1 for side, taps, stride, pad, gap in axes]
    return x.new_zeros(len(x), *sides, len(kernel)).permute(0, 3, 1, 2)
