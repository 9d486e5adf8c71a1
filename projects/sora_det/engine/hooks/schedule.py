"""The schedule. Our own follows from the iteration number or the time spent, so a resume restores nothing of it."""

from __future__ import annotations

import math
from typing import Any

from mmengine.dist import get_world_size
from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner

from sora_det.engine.optim.wrapper import NOMINAL_BATCH

MIN_WARMUP = 100

_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")


class ScheduleHook(ParamSchedulerHook):
    """Sets the learning rate, momentum and weight decay, and says which iterations end with an optimiser step.

    The learning rate falls once per epoch. During warm-up it rises per iteration, and so do the momentum and the
    number of accumulated iterations. An epoch's last iteration always steps, so no gradient outlives a checkpoint.

    If the config has a `param_scheduler`, that sets the rate and the momentum instead.

    Args:
        shape: linear or cosine.
        final: the learning rate at the end, as a fraction of the optimiser's.
        warmup_epochs: at least 100 iterations, but at most half of the run.
        warmup_bias_lr: where the biases' learning rate starts; the others' starts at 0.
        warmup_momentum: where SGD's momentum starts.
        warmup_iterations: replaces `warmup_epochs`.
        smooth: lowers the learning rate at every iteration, as a run of so many minutes always does.
        scale_decay: whether the weight decay is stated for 64 images per step, and follows their number.
    """

    priority = "HIGHEST"

    def __init__(
        self,
        shape: str = "linear",
        final: float = 0.01,
        warmup_epochs: float = 3,
        warmup_bias_lr: float = 0.1,
        warmup_momentum: float = 0.8,
        warmup_iterations: int | None = None,
        smooth: bool = False,
        scale_decay: bool = True,
    ) -> None:
        if shape not in ("linear", "cosine"):
            raise ValueError(f"shape is {shape!r}; choose linear or cosine")
        self.shape, self.final, self.warmup_epochs = shape, final, warmup_epochs
        self.warmup_bias_lr, self.warmup_momentum = warmup_bias_lr, warmup_momentum
        self.warmup_iterations, self.smooth, self.scale_decay = warmup_iterations, smooth, scale_decay
        self._resumed: list[dict[str, Any]] = []

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner.param_schedulers:
            groups = runner.optim_wrapper.param_groups
            checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in runner.param_schedulers]
            checkpoint["scheduled"] = [{key: group[key] for key in _SCHEDULED if key in group} for group in groups]

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner._resume and runner.param_schedulers:
            self._resumed = checkpoint.get("scheduled", [])

    def before_train(self, runner: Runner) -> None:
        loader, wrapper = runner.train_dataloader, runner.optim_wrapper
        images = loader.batch_size * get_world_size()
        self._accumulation = wrapper.accumulative_counts or max(1, round(wrapper.images_per_step / images))
        wanted = max(round(self.warmup_epochs * len(loader)), MIN_WARMUP) if self.warmup_epochs else 0
        wanted = wanted if self.warmup_iterations is None else self.warmup_iterations
        self._budget = getattr(runner.train_loop, "budget", None)
        self._warmup = wanted if self._budget else min(wanted, runner.max_iters // 2)
        self._since_step = 0
        self._initial = [(group["lr"], group.get("momentum")) for group in wrapper.param_groups]
        for group in wrapper.param_groups if self.scale_decay and not wrapper.accumulative_counts else ():
            if "weight_decay" in group:
                group["weight_decay"] *= images * self._accumulation / NOMINAL_BATCH
        for group, values in zip(wrapper.param_groups, self._resumed, strict=False):
            group.update({key: values[key] for key in _SCHEDULED if key in values})

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        warm = min(1, runner.iter / self._warmup) if self._warmup else 1
        if self._budget:
            done, last = self._budget.progress, runner.train_loop.ending
            warm = max(warm, min(1, 2 * done))
        else:
            done = runner.iter / runner.max_iters if self.smooth else runner.epoch / runner.max_epochs
            last = self.end_of_epoch(runner.train_dataloader, batch_idx)
        left = 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2

        def rising(start: float, end: float) -> float:
            return start + (end - start) * warm

        wrapper = runner.optim_wrapper
        groups = () if runner.param_schedulers else zip(wrapper.param_groups, self._initial, strict=True)
        for group, (lr, momentum) in groups:
            start = self.warmup_bias_lr * group["lr_mult"] if group.get("role") == "biases" else 0
            group["lr"] = rising(start, lr * (self.final + (1 - self.final) * left))
            if momentum:
                group["momentum"] = rising(self.warmup_momentum, momentum)
        self._since_step += 1
        full = self._since_step >= (wrapper.accumulative_counts or round(rising(1, self._accumulation)))
        wrapper.due, wrapper.accumulated = full or last, self._since_step
        if wrapper.due:
            self._since_step = 0
