"""Checkpoints that hold only tensors and plain data, are written atomically, and resume exactly."""

from __future__ import annotations

import io
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner
from msgspec.structs import replace
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.names import normalise_name
from sora_det.datasets.identity import pack_images, was_trained_on
from sora_det.engine.architecture import same_layers
from sora_det.engine.hooks.named_checkpoints import NamedCheckpoints
from sora_det.engine.metric import FITNESS, metric_of, summarise
from sora_det.engine.parallel import unwrap
from sora_det.engine.settings import config_name, describe_run
from sora_det.evaluation.record import write_record
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections
from sora_det.models.own_parts import LOADING_KEYS
from sora_det.models.size import measure
from sora_det.weights.files import NETWORK_PREFIX, SPEC_KEY, Weights, load_checkpoint, load_weights, save_weights
from sora_det.weights.finetune import adopt_weights
from sora_det.weights.spec import ModelSpec
from sora_det.weights.transfer import transfer_weights

CHECKPOINT = "last.pth"
LAST = "last.safetensors"
BEST = "best.safetensors"
POINTER = "last_checkpoint"
"""The file in which the Runner looks for the path of the checkpoint to resume from."""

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


class Candidate(NamedTuple):
    """Weights that may become `best`, with their row of the history and their validation, if they had one."""

    spec: ModelSpec
    state: Mapping[str, Tensor]
    row: Mapping[str, float]
    detections: Sequence[Detections] | None
    scores: Scores | None


class RunFilesHook(Hook):
    """Writes `last.pth` and the `last` and `best` weights after every epoch of `TrainLoop`, and loads them.

    A checkpoint's `state_dict` holds the averaged weights, which are the ones to use; the live ones lie beside it.
    With `load_from` and no `resume`, training starts from those weights, whatever their classes. They are validated
    first, and stay `best` unless an epoch beats them.

    Args:
        interval: epochs between writes, for very short epochs. A validated epoch and the last are always written.
        save_best, rule, max_keep_ckpts: as in mmengine's `CheckpointHook`; see `NamedCheckpoints`.
        strict: refuse a `load_from` of another architecture, instead of copying the blocks that fit.
        given: JSON of what the command line gave, kept in the checkpoint for a resume.

    Attributes:
        best: the best weights since this process started, if any beat those before.
    """

    def __init__(
        self,
        interval: int = 1,
        save_best: str | Sequence[str] | None = None,
        rule: str | Sequence[str] | None = None,
        max_keep_ckpts: int | None = None,
        strict: bool = False,
        given: str = "{}",
    ) -> None:
        self.interval, self.strict, self.given = interval, strict, given
        self.best: Candidate | None = None
        self._named = NamedCheckpoints(save_best, rule, max_keep_ckpts)
        self._merit = -math.inf
        self._source: ModelSpec | None = None
        self._start: Candidate | None = None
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
        self._source = spec
        if not runner._resume:
            state = {name.removeprefix(NETWORK_PREFIX): value for name, value in checkpoint["state_dict"].items()}
            weights = Weights(spec, state, source)
            try:
                adopt_weights(model.network, model.spec.classes, weights, model.spec.preprocessing.bands)
            except UserError:
                if self.strict:
                    raise
                logger.warning("%s", transfer_weights(model.network, source, model.spec.classes))
            model.adopt_normalisation(spec)
            checkpoint["state_dict"] = model.state_dict()
            return
        if "training" not in checkpoint:
            raise UserError(f"{source}: holds weights only, so it cannot be resumed. Resume from {CHECKPOINT}.")
        alike = (spec.classes, spec.preprocessing.bands) == (model.spec.classes, model.spec.preprocessing.bands)
        if not alike or not same_layers(spec.architecture, model.spec.architecture):
            raise UserError(
                f"{source}: was trained with another model or other classes. Resume with the same config and data, "
                "or start a new run from it with --weights."
            )
        model.adopt_normalisation(spec)
        self._resumed = {**checkpoint["training"], "averaged": checkpoint["state_dict"]}
        model.update_spec(thresholds=spec.thresholds, count_calibration=spec.count_calibration)
        if (latest := Path(runner.work_dir, CHECKPOINT)).exists() and not latest.samefile(source):
            later = load_checkpoint(latest)["training"]  # an earlier epoch is resumed, and `best` may be a later one
            self._resumed |= {key: later[key] for key in ("best", "named") if key in later}
        checkpoint["state_dict"] = checkpoint["training"]["live"]
        if runner.train_loop.budget is None:  # a changed batch or data set changes the length of an epoch
            checkpoint["meta"]["iter"] = checkpoint["meta"]["epoch"] * len(runner.train_dataloader)
        checkpoint["meta"]["dataset_meta"] = runner.train_dataloader.dataset.metainfo

    def before_train(self, runner: Runner) -> None:
        self._settings = describe_run(runner.cfg)
        model = unwrap(runner.model)
        if metric := metric_of(runner.val_loop):
            model.update_spec(held_out=metric.split.identify())
        if is_main_process() and (split := getattr(runner.train_dataloader.dataset, "split", None)):
            model.update_spec(trained_on=pack_images(split, self._source.trained_on if self._source else None))
        if self._resumed is None:
            return
        resumed, self._resumed = self._resumed, None
        runner.train_loop.history = resumed["history"]
        if Path(runner.work_dir, BEST).exists():  # not so in a new folder
            self._merit, self._named.merits = resumed["best"], resumed.get("named", {})
        runner.train_dataloader.sampler.seed = runner.seed
        if average := model.average:
            average.network.load_state_dict({k.removeprefix(NETWORK_PREFIX): v for k, v in resumed["averaged"].items()})
            average.updates = runner.optim_wrapper.steps
        before, now = resumed["settings"], self._settings
        runner.train_loop.replan(before.get("train_cfg.minutes"), resumed.get("epochs"))
        for key in sorted(before.keys() | now.keys()):
            if before.get(key) != now.get(key) and not set(key.split(".")) & set(LOADING_KEYS):
                logger.warning("Resuming with %s=%s, which was %s.", key, now.get(key), before.get(key))

    def before_first_epoch(self, runner: Runner) -> None:
        """Validate the weights that a fine-tune starts from, as `sora-det test` would: at their own scale."""
        model, source, own = unwrap(runner.model), self._source, unwrap(runner.model).spec
        if source is None or runner.epoch or runner.val_loop is None or (start := _as_start(source, own)) is None:
            return
        metric = metric_of(runner.val_loop)
        if metric and is_main_process() and (seen := was_trained_on(metric.split, source.trained_on).sum()):
            logger.warning("The starting weights were trained on %d validation images, which flatters them.", seen)
        model.spec = start
        try:
            candidate = self._candidate(runner, {"epoch": 0, **runner.train_loop.validate()})
        finally:
            model.spec = own
        self._start = candidate._replace(state={name: x.to("cpu", copy=True) for name, x in candidate.state.items()})
        if candidate.scores is not None:
            logger.info("The start: %s.", summarise(candidate.scores))

    def _candidate(self, runner: Runner, row: Mapping[str, float]) -> Candidate:
        model, metric = unwrap(runner.model), metric_of(runner.val_loop)
        if metric is None or FITNESS not in row:
            return Candidate(model.spec, model.averaged.state_dict(), row, None, None)
        model.update_spec(**metric.counting)
        return Candidate(model.spec, model.averaged.state_dict(), row, metric.detections, metric.scores)

    @master_only
    def after_epoch_end(self, runner: Runner) -> None:
        """The checkpoint goes last: a run killed before it repeats the epoch, and writes the same weights again."""
        folder, model, history = Path(runner.work_dir), unwrap(runner.model), runner.train_loop.history
        last = runner.epoch >= runner.max_epochs or runner.train_loop.stop_training
        row, periodic = history[-1], last or (self.interval > 0 and runner.epoch % self.interval == 0)
        if not last and not ((periodic or FITNESS in row) and runner.optim_wrapper.healthy):
            return
        latest = self._candidate(runner, row)
        # Of equals the later wins. The start is written only now, so that a run that fails at once leaves no files.
        best = max(filter(None, (latest, self._start)), key=lambda each: self._named.merit(each.row))
        self._start, state = None, latest.state
        if (merit := self._named.merit(best.row)) >= self._merit:
            self._merit, self.best = merit, best
            save_weights(folder / BEST, best.spec, best.state)
            self._record(runner, best)
        save_weights(folder / LAST, latest.spec, state)
        self._named.write_best(folder, best.row, lambda: _to_bytes(as_checkpoint(best.spec, best.state)))
        self._named.write_best(folder, row, lambda: _to_bytes(as_checkpoint(latest.spec, state)))

        checkpoint = as_checkpoint(model.spec, state)
        checkpoint["meta"] |= {"epoch": runner.epoch, "iter": runner.iter, "seed": runner.seed}
        checkpoint |= {
            "training": {
                "live": dict(model.state_dict()),
                "history": history,
                "epochs": runner.max_epochs,
                "settings": self._settings,
                "best": self._merit,
                "named": self._named.merits,
                "given": self.given,
            },
            "optimizer": runner.optim_wrapper.state_dict(),
            "message_hub": {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}},
        }
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        content = _to_bytes(checkpoint)
        if periodic:
            self._named.write_epoch(folder, runner.epoch, content)
        write_file(folder / CHECKPOINT, content, durable=True)
        write_file(folder / POINTER, str(folder / CHECKPOINT))
        self._named.check(row)

    def _record(self, runner: Runner, best: Candidate) -> None:
        if (metric := metric_of(runner.val_loop)) and best.scores is not None and best.detections is not None:
            self._size = self._size or measure(unwrap(runner.model).network)
            extra = {"size": best.spec.preprocessing.size, "epoch": best.row["epoch"], **self._size}
            write_record(runner.work_dir, config_name(runner.cfg), metric.split, best.detections, best.scores, extra)


def _as_start(source: ModelSpec, own: ModelSpec) -> ModelSpec | None:
    """The run's description at the scale of the weights that it starts from; None if they cannot be its result.

    That takes most of its classes, and its kind of box. Validating other weights could use up a short run.
    """
    known = {normalise_name(name): index for index, name in enumerate(source.classes)}
    places = [known.get(normalise_name(name)) for name in own.classes]
    if 2 * places.count(None) >= len(places) or (source.geometry == "oriented") != (own.geometry == "oriented"):
        return None
    preprocessing = source.preprocessing
    if (preprocessing.bands, source.geometry == "point") != (own.preprocessing.bands, own.geometry == "point"):
        return own
    if (scale := preprocessing.scale) and len(scale.object_sides) == len(source.classes):
        sides = tuple(0.0 if place is None else scale.object_sides[place] for place in places)
        preprocessing = replace(preprocessing, scale=replace(scale, object_sides=sides))
    return replace(own, preprocessing=preprocessing)


def _to_bytes(checkpoint: Mapping[str, Any]) -> bytes:
    torch.save(checkpoint, buffer := io.BytesIO())
    return buffer.getvalue()
