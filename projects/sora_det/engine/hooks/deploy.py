"""Preparing the weights for validation and testing."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap
from sora_det.evaluation.thresholds import DEFAULT_THRESHOLD


class DeployHook(Hook):
    """Before validation and testing, fuses a copy of the averaged weights. `options` are `Detector`'s."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def before_val(self, runner: Runner) -> None:
        self._deploy(runner, runner.val_loop)

    def before_test(self, runner: Runner) -> None:
        self._deploy(runner, runner.test_loop)
        if metric := metric_of(runner.test_loop):  # a test chooses nothing
            spec = unwrap(runner.model).spec
            metric.thresholds = spec.thresholds or (DEFAULT_THRESHOLD,) * len(spec.classes)

    def _deploy(self, runner: Runner, loop: Any) -> None:
        model, options = unwrap(runner.model), {"batch": getattr(loop, "batch", None)}
        if metric := metric_of(loop):
            metric.min_score = self.options.get("conf") or model.postprocessing.score_thr
        options["max_detections"] = model.test_cfg.get("max_per_img") or (metric and metric.cap)
        model.deploy(**{**options, **self.options})
