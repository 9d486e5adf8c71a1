"""Checkpoints that hold only tensors and plain data, are written atomically, and resume exactly."""

from __future__ import annotations

import io
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.engine.architecture import same_layers
from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap
from sora_det.engine.settings import config_name, describe_run
from sora_det.evaluation.record import write_record
from sora_det.models.size import measure
from sora_det.weights.files import NETWORK_PREFIX, SPEC_KEY, Weights, load_weights, save_weights
from sora_det.weights.finetune import adopt_weights
from sora_det.weights.spec import ModelSpec

CHECKPOINT = "last.pth"
LAST = "last.safetensors"
BEST = "best.safetensors"

logger = logging.getLogger("sora_det")


def as_checkpoint(spec: ModelSpec, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Weights in the form that mmengine's and MMDetection's loaders take."""
    tensors = OrderedDict((NETWORK_PREFIX + name, value.cpu()) for name, value in state.items())
    tensors._metadata = {"": {SPEC_KEY: spec.to_json()}}  # type: ignore[attr-defined]
    return {"meta": {SPEC_KEY: spec.to_json(), "dataset_meta": {"classes": spec.classes}}, "state_dict": tensors}


@CheckpointLoader.register_scheme(prefixes=r".*\.safetensors$", force=True)
def _load_weights_file(filename: str, map_location: Any) -> dict[str, Any]:
    weights = load_weights(Path(filename).expanduser())
    return as_checkpoint(weights.spec, weights.state)


def fitness(row: Mapping[str, float]) -> float:
    """The score by which the best epoch is chosen."""
    return 0.9 * row["AP"] + 0.1 * row["AP50"]


class RunFilesHook(Hook):
    """Writes `last.pth` and the `last` and `best` weights after every epoch of `TrainLoop`, and loads them.

    A checkpoint's `state_dict` holds the averaged weights, which are the ones to use; the live ones lie beside it.
    With `load_from` and no `resume`, training starts from those weights, whatever their classes.

    Args:
        interval: epochs between writes, for very short epochs. A validated epoch and the last are always written.
        given: JSON of what the command line gave, kept in the checkpoint for a resume.
    """

    def __init__(self, interval: int = 1, given: str = "{}") -> None:
        self.interval, self.given = interval, given
        self._best = -math.inf
        self._resumed: dict[str, Any] | None = None
        self._size: dict[str, float] = {}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        source, model = Path(runner._load_from or Path(runner.work_dir, CHECKPOINT)), unwrap(runner.model)
        if SPEC_KEY not in checkpoint.get("meta", {}):
            raise UserError(f"{source}: is not a SORA-DET checkpoint. Give one that `sora-det train` wrote.")
        checkpoint["meta"].pop("config", None)  # the Runner would execute it
        spec = ModelSpec.from_json(checkpoint["meta"][SPEC_KEY], source)
        if isinstance(runner._train_loop, dict | None):
            return
        if not runner._resume:
            state = {name.removeprefix(NETWORK_PREFIX): value for name, value in checkpoint["state_dict"].items()}
            adopt_weights(
                model.network, model.spec.classes, Weights(spec, state, source), model.spec.preprocessing.bands
            )
            model.adopt_normalisation(spec)
            checkpoint["state_dict"] = model.state_dict()
            return
        if "training" not in checkpoint:
            raise UserError(f"{source}: holds weights only, so it cannot be resumed. Resume from {CHECKPOINT}.")
        if spec.classes != model.spec.classes or not same_layers(spec.architecture, model.spec.architecture):
            raise UserError(
                f"{source}: was trained with another model or other classes. Resume with the same config and data, "
                "or start a new run from it with --weights."
            )
        model.adopt_normalisation(spec)
        self._resumed = {**checkpoint["training"], "averaged": checkpoint["state_dict"]}
        checkpoint["state_dict"] = checkpoint["training"]["live"]
        if runner.train_loop.budget is None:  # a changed batch or data set changes the length of an epoch
            checkpoint["meta"]["iter"] = checkpoint["meta"]["epoch"] * len(runner.train_dataloader)
        checkpoint["meta"]["dataset_meta"] = runner.train_dataloader.dataset.metainfo

    def before_train(self, runner: Runner) -> None:
        self._settings = describe_run(runner.cfg)
        if metric := metric_of(runner.val_loop):
            model = unwrap(runner.model)
            model.spec = msgspec.structs.replace(model.spec, held_out=metric.split.identify())
        if self._resumed is None:
            return
        resumed, self._resumed = self._resumed, None
        runner.train_loop.history = resumed["history"]
        if Path(runner.work_dir, BEST).exists():  # not so in a new folder
            self._best = resumed["best"]
        runner.train_dataloader.sampler.seed = runner.seed
        if average := unwrap(runner.model).average:
            average.network.load_state_dict({k.removeprefix(NETWORK_PREFIX): v for k, v in resumed["averaged"].items()})
            average.updates = runner.optim_wrapper.steps
        before, now = resumed["settings"], self._settings
        runner.train_loop.replan(before.get("train_cfg.minutes"), resumed.get("epochs"))
        for key in sorted(before.keys() | now.keys()):
            if before.get(key) != now.get(key):
                logger.warning("Resuming with %s=%s, which was %s.", key, now.get(key), before.get(key))

    @master_only
    def after_epoch_end(self, runner: Runner) -> None:
        """The checkpoint goes last: a run killed before it repeats the epoch, and writes the same weights again."""
        folder, model, history = Path(runner.work_dir), unwrap(runner.model), runner.train_loop.history
        row, due = history[-1], "AP" in history[-1] or runner.epoch % self.interval == 0
        if runner.epoch < runner.max_epochs and not (due and runner.optim_wrapper.healthy):
            return
        state = (model.average or model).network.state_dict()
        merit = fitness(row) if "AP" in row else -math.inf
        if merit >= self._best:
            self._best = merit
            save_weights(folder / BEST, model.spec, state)
            self._record(runner)
        save_weights(folder / LAST, model.spec, state)

        checkpoint = as_checkpoint(model.spec, state)
        checkpoint["meta"] |= {"epoch": runner.epoch, "iter": runner.iter, "seed": runner.seed}
        checkpoint |= {
            "training": {
                "live": dict(model.state_dict()),
                "history": history,
                "epochs": runner.max_epochs,
                "settings": self._settings,
                "best": self._best,
                "given": self.given,
            },
            "optimizer": runner.optim_wrapper.state_dict(),
            "message_hub": {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}},
        }
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        torch.save(checkpoint, buffer := io.BytesIO())
        write_file(folder / CHECKPOINT, buffer.getvalue(), durable=True)
        write_file(folder / "last_checkpoint", str(folder / CHECKPOINT))  # where the Runner's `resume` looks

    def _record(self, runner: Runner) -> None:
        metric, model = metric_of(runner.val_loop), unwrap(runner.model)
        if metric is not None and metric.scores is not None:
            self._size = self._size or measure(model.network)
            extra = {"size": model.spec.preprocessing.size, "epoch": runner.epoch, **self._size}
            name = config_name(runner.cfg)
            write_record(runner.work_dir, name, metric.split, metric.detections, metric.scores, extra)
