"""The exponential moving average of a network's weights and batch-norm statistics."""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor, nn

from sora_det.models.detectors.network import Network


class ModelEMA:
    """`network` is a copy of the live one that holds the average. Update t decays by `decay * (1 - exp(-t / ramp))`.

    With a `power` it decays by `min(decay, 1 - t ** -power)`, which suits a run of any length.
    """

    def __init__(self, live: Network, decay: float, ramp: float, power: float | None = None) -> None:
        self.network = copy.deepcopy(live).eval().requires_grad_(False)
        self.decay, self.ramp, self.power = decay, ramp, power
        self.updates = 0
        self._live, self._averaged = _floats(live), _floats(self.network)

    def update(self) -> None:
        self.updates += 1
        if self.power is None:
            decay = self.decay * (1 - math.exp(-self.updates / self.ramp))
        else:
            decay = min(self.decay, 1 - self.updates**-self.power)
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)


def _floats(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]


def statistics(module: nn.Module) -> list[Tensor]:
    """The running means and variances."""
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]
