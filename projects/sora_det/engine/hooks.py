"""Averaging the weights, and deploying them for validation."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.engine.average import WeightAverage
from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap


class StepEMAHook(Hook):
    """Keeps `model.average`, updating it once per optimiser step; mmengine's hook updates it every iteration."""

    priority = "ABOVE_NORMAL"

    def __init__(self, decay: float = 0.9999, ramp: float = 2000, power: float | None = None) -> None:
        self.decay, self.ramp, self.power = decay, ramp, power

    def before_train(self, runner: Runner) -> None:
        model = unwrap(runner.model)
        self._average = model.average = WeightAverage(model.network, self.decay, self.ramp, self.power)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.optim_wrapper.steps > self._average.updates:
            self._average.update()


class DeployHook(Hook):
    """Before validation and testing, fuses a copy of the averaged weights. `options` are `Detector`'s."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def before_val(self, runner: Runner) -> None:
        self._deploy(runner, runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        self._deploy(runner, runner.test_loop)

    def _deploy(self, runner: Runner, loop: Any) -> None:
        metric = metric_of(loop)
        unwrap(runner.model).deploy(**{"max_detections": metric and metric.cap, **self.options})
