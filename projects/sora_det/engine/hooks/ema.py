"""Keeping the EMA of the weights."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from sora_det.engine.optim.ema import ModelEMA
from sora_det.engine.parallel import unwrap


class StepEMAHook(Hook):
    """Keeps `model.average`, updating it once per optimiser step; mmengine's hook updates it every iteration.

    Args:
        decay, ramp, power: see `ModelEMA`.
        norm_momentum: replaces that of every batch norm. At their own 0.03, the statistics of a run of a few hundred
            steps still hold enough of their starting values to ruin detection. The average smooths a higher one.
    """

    priority = "ABOVE_NORMAL"

    def __init__(
        self, decay: float = 0.9999, ramp: float = 2000, power: float | None = None, norm_momentum: float | None = None
    ) -> None:
        self.decay, self.ramp, self.power, self.norm_momentum = decay, ramp, power, norm_momentum

    def before_train(self, runner: Runner) -> None:
        model = unwrap(runner.model)
        for module in model.modules():
            if self.norm_momentum and isinstance(module, nn.BatchNorm2d):
                module.momentum = self.norm_momentum
        self._average = model.average = ModelEMA(model.network, self.decay, self.ramp, self.power)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.optim_wrapper.steps > self._average.updates:
            self._average.update()
