"""What a person sees of a run: a line per epoch, the history as data, and the report."""

from __future__ import annotations

import logging
from datetime import timedelta
from pathlib import Path

import msgspec
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.common.files import write_file
from sora_det.engine.hooks.checkpoints import CHECKPOINT, RunFilesHook
from sora_det.engine.metric import FITNESS, metric_of, summarise
from sora_det.engine.parallel import unwrap

HISTORY = "history.json"
REPORT = "report.html"

logger = logging.getLogger("sora_det")


class ReportHook(Hook):
    """Follows `TrainLoop`. The report shows the validation of `best`; if that was before a resume, the latest."""

    def __init__(self) -> None:
        self._stale = False

    @master_only
    def after_epoch_end(self, runner: Runner) -> None:
        history, metric = runner.train_loop.history, metric_of(runner.val_loop)
        row, self._stale = history[-1], True
        line = f"Epoch {runner.epoch}/{runner.max_epochs}: loss {row['loss']:.3f}"
        if FITNESS in row:
            line += f", {summarise(metric.scores)}" if metric and metric.scores else f", score {row[FITNESS]:.3f}"
        if skipped := row["skipped_steps"] - (history[-2].get("skipped_steps", 0) if len(history) > 1 else 0):
            line += f", {skipped} step{'s' * (skipped > 1)} skipped as not finite"
        if runner.epoch < runner.max_epochs:
            budget, spent = runner.train_loop.budget, 60 * row["minutes"]
            left = max(0, budget.seconds - spent) if budget else spent * (runner.max_epochs / runner.epoch - 1)
            line += f", {timedelta(seconds=round(left))} left"
        logger.info(line)
        self._write_history(runner)

    def _write_history(self, runner: Runner) -> None:
        """JSON has no NaN, so a value that is not finite is written as null."""
        text = msgspec.json.encode(runner.train_loop.history, enc_hook=float)
        write_file(Path(runner.work_dir, HISTORY), msgspec.json.format(text, indent=1))

    @master_only
    def before_train(self, runner: Runner) -> None:
        """A run may have been killed just after its checkpoint."""
        if runner.train_loop.history:
            self._write_history(runner)
            report, checkpoint = (Path(runner.work_dir, name) for name in (REPORT, CHECKPOINT))
            both = report.exists() and checkpoint.exists()
            self._stale = not both or report.stat().st_mtime_ns < checkpoint.stat().st_mtime_ns

    @master_only
    def after_train(self, runner: Runner) -> None:
        """Write the report, if an epoch has ended since the last one. A run that is cut short calls this too."""
        if not self._stale:
            return
        from sora_det.visualization.report import write_report

        self._stale = False
        metric, loader, wrapper = metric_of(runner.val_loop), runner.train_dataloader, runner.optim_wrapper
        best = next((hook.best for hook in runner.hooks if isinstance(hook, RunFilesHook)), None)
        detections, scores = (metric.detections, metric.scores) if metric else (None, None)
        epoch = next((row["epoch"] for row in reversed(runner.train_loop.history) if FITNESS in row), None)
        if best is not None and best.scores is not None:
            detections, scores, epoch = list(best.detections or ()), best.scores, best.row["epoch"]
        steps = f"{wrapper.steps:,} taken, {wrapper.skipped:,} skipped as not finite"
        logger.info("Optimiser steps: %s.", steps)
        if epoch == 0:
            logger.warning("No epoch beat the start, so `best` holds the starting weights. Train longer or add images.")
        facts = {
            "Data": str(runner.cfg.get("train_dataloader", {}).get("dataset", {}).get("data_root", "")),
            "Training images": str(len(getattr(loader.dataset, "split", loader.dataset))),
            "Epochs": f"{len(runner.train_loop.history)} of {runner.max_epochs}",
            "Steps": steps,
            "Input": f"{unwrap(runner.model).spec.preprocessing.size} px, batch {loader.batch_size}",
            **({"Scores of": f"epoch {epoch}" if epoch else "the starting weights"} if scores else {}),
        }
        write_report(
            Path(runner.work_dir, REPORT),
            title=Path(runner.work_dir).name,
            split=metric.split if metric else None,
            detections=detections,
            scores=scores,
            history=runner.train_loop.history,
            facts=facts,
        )
