"""Finding the convolutions that INT8 would spoil, from a few images and no labels."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sora_det.models.detectors.network import Network

MAX_NOISE = 0.1
"""A layer stays in float if rounding it alone adds more noise than this share of its output's spread."""


def layer_noise(network: Network, canvases: Iterable[np.ndarray]) -> dict[str, float]:
    """By name of each convolution of a fused network, worst first: rounding noise over signal, in its output.

    Its input is rounded to 8 bits around 0, and each of its filters to 7. A fused Rep kernel, whose centre can
    dwarf the rest, shows here, and so does an input whose range a few channels set. Each output channel counts
    alike, however small its values: the next layer may magnify it.
    """
    sums: dict[str, Tensor] = {}

    def record(name: str, conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        [x] = inputs
        weight = _round(conv.weight, conv.weight.abs().amax((1, 2, 3), keepdim=True) / 63)
        error = conv._conv_forward(_round(x, x.abs().max() / 127), weight, conv.bias) - output
        # The error's mean is left out: bias correction removes it.
        sums[name] = sums.get(name, 0) + torch.stack([each.var((0, 2, 3), correction=0) for each in (error, output)])

    convolutions = ((name, module) for name, module in network.named_modules() if isinstance(module, nn.Conv2d))
    hooks = [conv.register_forward_hook(partial(record, name)) for name, conv in convolutions]
    try:
        with torch.inference_mode():
            for canvas in canvases:
                network(torch.from_numpy(canvas).permute(0, 3, 1, 2))
    finally:
        for hook in hooks:
            hook.remove()
    noise = {
        name: (error / (signal + 1e-12)).clamp(max=1).mean().sqrt().item() for name, (error, signal) in sums.items()
    }
    return dict(sorted(noise.items(), key=lambda item: -item[1]))


def _round(values: Tensor, step: Tensor) -> Tensor:
    step = step.clamp(min=1e-20)
    return (values / step).round() * step
