"""The Runner's training loop, with everything that waits for the device taken off the hot path."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import psutil
import torch
from mmengine.dist import get_rank, get_world_size, is_main_process
from mmengine.hooks import LoggerHook, RuntimeInfoHook
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.scale import input_pixels
from sora_det.engine.budget import Budget, Stopwatch
from sora_det.engine.data import Batch, DrawSampler, collate
from sora_det.engine.metric import FITNESS
from sora_det.engine.optim.ema import statistics
from sora_det.engine.parallel import average_over_processes, unwrap
from sora_det.engine.settings import type_name
from sora_det.engine.workers import start_worker
from sora_det.models.detectors.network import total_loss

logger = logging.getLogger("sora_det")


class TrainLoop(EpochBasedTrainLoop):
    """Epochs over an `AerialTrainingSet`, for which it supplies the sampler, the collation and the workers.

    It also takes MMDetection's data sets. The log gets the mean loss terms every `log_interval` iterations, and other
    hooks each iteration's, still on the device. Hooks get `before_first_epoch`, and `after_epoch_end` once an epoch
    and its validation have added a row to `history`.

    Args:
        minutes: a `Budget` takes the place of `max_epochs`: it ends each epoch, and may skip a validation.
        default_minutes: the same, unless `max_epochs` is given.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: Mapping[str, Any],
        max_epochs: int | None = None,
        val_begin: int = 1,
        val_interval: int = 1,
        dynamic_intervals: list[tuple[int, int]] | None = None,
        log_interval: int = 50,
        minutes: float | None = None,
        default_minutes: float | None = None,
    ) -> None:
        minutes = default_minutes if minutes is None and max_epochs is None else minutes
        self.stopwatch = Stopwatch()
        self.budget = None if minutes is None else Budget(minutes)
        max_epochs = self.budget.epochs if self.budget else max_epochs
        if max_epochs is None:
            raise ValueError("train_cfg needs max_epochs or minutes")
        if type_name(dataloader["dataset"]) == "AerialTrainingSet":
            dataloader = _complete(dataloader, runner, max_epochs, endless=self.budget is not None)
        elif self.budget:
            raise UserError("A run of so many minutes needs an AerialTrainingSet without a pipeline. Give --epochs.")
        super().__init__(runner, dataloader, max_epochs, val_begin, val_interval, dynamic_intervals)
        if measured := getattr(self.dataloader.dataset, "preprocessing", None):
            unwrap(runner.model).update_spec(preprocessing=measured)
        self.ending = False
        """Whether the present iteration is its epoch's last."""
        self.log_interval = log_interval
        self.history: list[dict[str, float]] = []
        self._pending: list[Tensor] = []
        self._rows: list[Tensor] = []

    def run(self) -> torch.nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        self.stopwatch.started -= 60 * self.history[-1]["minutes"] if self.history else 0
        if self.budget and (split := getattr(runner.val_loop and runner.val_dataloader.dataset, "split", None)):
            seen = unwrap(runner.model).spec.preprocessing
            self.budget.validation_pixels = input_pixels(split, seen.size, seen.scale) // get_world_size()
        intervals = [hook.interval for hook in runner.hooks if isinstance(hook, LoggerHook)]
        self.log_interval = min([self.log_interval, *intervals])
        runner.call_hook("before_first_epoch")
        while self._epoch < self._max_epochs and not self.stop_training:
            steps = runner.optim_wrapper.steps
            if self.budget and self.budget.spent(now := self.stopwatch.read()):
                self._end_after(self._epoch + 1)
                if not self.history:
                    logger.warning("Starting took %.0f s, which leaves no time to train. Give more --minutes.", now)
            self.run_epoch()
            last = self._epoch == self._max_epochs
            if last and runner.optim_wrapper.steps == steps:
                raise runner.optim_wrapper.diverged()
            row = {"epoch": self._epoch, "lr": self._lr, **self._means(self._rows)}
            row |= {"skipped_steps": runner.optim_wrapper.skipped, **(self.validate() if self._due(last) else {})}
            self.history.append({**row, "minutes": self.stopwatch.read() / 60})
            runner.call_hook("after_epoch_end")
        runner.call_hook("after_train")
        return runner.model

    def replan(self, minutes: float | None, epochs: int | None) -> None:
        """On resuming a run that was to last these `minutes`, if any, and so many `epochs`."""
        spent = self.history[-1]["minutes"]
        if self.budget is None:
            if self._epoch >= self._max_epochs:
                logger.info("The run has had %d epochs already. To go on, give more with --epochs.", self._epoch)
        elif minutes is not None and 60 * minutes == self.budget.seconds:
            self._end_after(epochs or self._max_epochs)
        elif (left := self.budget.epochs_left(60 * spent)) > 0:
            self._end_after(self._epoch + left)
        else:
            raise UserError(
                f"--minutes {self.budget.seconds / 60:g}: counts the whole run, which has already taken {spent:.3g} "
                "minutes. Give more than that."
            )

    def _end_after(self, epochs: int) -> None:
        self._max_epochs = self.dataloader.sampler.epochs = epochs

    def _due(self, last: bool) -> bool:
        """Whether to validate after this epoch."""
        self._decide_current_val_interval()
        runner, now = self.runner, self.stopwatch.read()
        due = self._epoch >= self.val_begin and self._epoch % self.val_interval == 0 and runner.optim_wrapper.healthy
        return runner.val_loop is not None and (last or (due and (not self.budget or self.budget.can_validate(now))))

    def validate(self) -> dict[str, float]:
        """The scores, without their prefixes. The `fitness` of a metric that states none is its first score."""
        start = self.stopwatch.read()
        scores = {name.rpartition("/")[2]: float(value) for name, value in self.runner.val_loop.run().items()}
        if self.budget:
            self.budget.validated(self.stopwatch.read() - start)
        return {FITNESS: next(iter(scores.values())), **scores} if scores else {}

    def run_epoch(self) -> None:
        runner, self._rows = self.runner, []
        runner.call_hook("before_train_epoch")
        runner.model.train()
        batches = iter(self.dataloader)
        # Seeded afresh, after the loader has drawn from it, so that a resumed run gets the same numbers.
        torch.manual_seed((runner.seed + self._epoch) * get_world_size() + get_rank())
        label = f"Epoch {self._epoch + 1}/{self._max_epochs}"
        for index, batch in enumerate(self._timed(batches, label) if self.budget else self._counted(batches, label)):
            self.run_iter(index, batch)
        # Each process has gathered its own batch-norm statistics.
        model = unwrap(runner.model)
        average_over_processes(statistics(model) + (statistics(model.average.network) if model.average else []))
        runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _counted(self, batches: Iterator[Any], label: str) -> Iterator[Any]:
        total = len(self.dataloader)
        shown = progress(batches, label, total=total, unit="batch") if is_main_process() else batches
        for number, batch in enumerate(shown, 1):
            self.ending = number == total
            yield batch

    def _timed(self, batches: Iterator[Batch], label: str) -> Iterator[Batch]:
        assert self.budget is not None
        start, self.ending = self.stopwatch.read(), False
        seconds = range(max(1, round(self.budget.start_epoch(start, self._max_epochs - self._epoch))))
        ticks, ticked = iter(progress(seconds, label, unit="s") if is_main_process() else seconds), 0
        done = 0
        while not self.ending:
            batch, now = next(batches), self.stopwatch.read()
            self.ending = self.budget.start_iteration(now, batch.images[:, 0].numel())
            # mmengine's hooks tell an epoch's end, and the time left, from these two lengths.
            in_epoch, in_run = self.budget.forecast(now, done)
            done += 1
            self.dataloader.sampler.expected = (done + (0 if self.ending else in_epoch)) * self.dataloader.batch_size
            self._max_iters = self._iter + 1 + (0 if self.ending and self._epoch + 1 == self._max_epochs else in_run)
            yield batch
            ticked += len(list(islice(ticks, None if self.ending else max(0, int(now - start) - ticked))))

    def run_iter(self, idx: int, data_batch: Any) -> None:
        runner = self.runner
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        terms = runner.model.train_step(data_batch, optim_wrapper=runner.optim_wrapper)
        self._names, self._lr = list(terms), runner.optim_wrapper.get_lr()["lr"][0]
        self._pending.append(torch.stack([value.float().reshape(()) for value in terms.values()]))
        outputs = dict(zip(self._names, self._pending[-1].unbind(), strict=True))
        outputs["loss"], means = total_loss(outputs), None
        if (idx + 1) % self.log_interval == 0 or self.ending:
            means = self._means(self._pending)
            self._rows += self._pending
            self._pending = []
        for hook in runner.hooks:  # RuntimeInfoHook reads back whatever it is given
            given = means if isinstance(hook, RuntimeInfoHook) else outputs
            hook.after_train_iter(runner, batch_idx=idx, data_batch=data_batch, outputs=given)
        self._iter += 1

    def _means(self, rows: list[Tensor]) -> dict[str, float]:
        """Over the finite iterations, with losses per image."""
        table = torch.stack(rows).cpu()
        means = dict(zip(self._names, table[table.isfinite().all(1)].mean(0).tolist(), strict=True))
        losses = {name: value / self.dataloader.batch_size for name, value in means.items() if "loss" in name}
        return {"loss": sum(losses.values()), **means, **losses}


def _complete(loader: Mapping[str, Any], runner: Runner, epochs: int, *, endless: bool) -> dict[str, Any]:
    model = unwrap(runner.model)
    on_gpu = next(model.parameters()).is_cuda
    # On a CPU a sample costs about a hundredth of its training step, and a worker would only take a core away.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    spare = cores // min(get_world_size(), max(1, torch.cuda.device_count())) - 1
    workers = loader.get("num_workers", min(12, max(1, spare)) if on_gpu else 0)
    spec = model.spec
    modelled = {"preprocessing": spec.preprocessing, "classes": spec.classes, "oriented": spec.geometry == "oriented"}
    return {
        "sampler": {"type": DrawSampler, "batch_size": loader["batch_size"], "epochs": epochs, "endless": endless},
        "collate_fn": collate,
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "worker_init_fn": {"type": start_worker},
        "multiprocessing_context": "fork" if workers and sys.platform == "linux" else None,  # starts at once
        "pin_memory": on_gpu,
        **loader,
        "dataset": {**modelled, **loader["dataset"]},
    }
