"""How large a network is."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sora_det.models.fusion import fuse
from sora_det.models.network import Network


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def measure(network: Network, size: int = 640) -> dict[str, float]:
    """Parameter counts, and GFLOPs: twice the multiply-adds of the fused network on one square image.

    `params_train` leaves out the side branch that only training runs; `params_with_auxiliary` counts it too.
    """
    fused = fuse(network)
    everything = count_parameters(network)
    side = sum(count_parameters(part) for name, part in network.named_children() if name.startswith("auxiliary"))
    device = "meta" if network.static else next(fused.parameters()).device
    # The counter knows attention only when it is spelt out in matrix products.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        fused.to(device).candidates(torch.zeros(1, 3, size, size, dtype=torch.uint8, device=device), 1)
    return {
        "params_train": everything - side,
        "params_fused": count_parameters(fused),
        "params_with_auxiliary": everything,
        "gflops": round(counter.get_total_flops() / 1e9, 2),
    }
