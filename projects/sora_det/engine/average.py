"""The exponential moving average of a network's weights and batch-norm statistics."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor, nn

from sora_det.models.network import Network


class WeightAverage:
    """`network` is a copy of the live one that holds the average. Update t decays by `decay * (1 - exp(-t / ramp))`."""

    def __init__(self, live: Network, decay: float, ramp: float) -> None:
        self.network = copy.deepcopy(live).eval().requires_grad_(False)
        self.decay, self.ramp = decay, ramp
        self.updates = 0
        self._live, self._averaged = _floats(live), _floats(self.network)

    def update(self) -> None:
        self.updates += 1
        torch._foreach_lerp_(self._averaged, self._live, 1 - self.decay * (1 - math.exp(-self.updates / self.ramp)))


def _floats(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]


def statistics(module: nn.Module) -> list[Tensor]:
    """The running means and variances."""
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]
