"""Preparing the weights for validation and testing."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap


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
