"""Training, from a config and a data set to weights and a report."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, is_main_process
from mmengine.runner import Runner

from sora_det.common.errors import UserError
from sora_det.datasets.crops import Cropping
from sora_det.datasets.dataset import DataOptions, keep_open
from sora_det.engine.config import Data, load_config
from sora_det.engine.conventions import dataset_of, drop_keys, rescale_pipelines, uses_our_loop
from sora_det.engine.failures import disk_failure, loader_failure, out_of_memory
from sora_det.engine.hooks.checkpoints import BEST, LAST
from sora_det.engine.hooks.reporting import REPORT, ReportHook
from sora_det.engine.initialisation import local_file
from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap
from sora_det.engine.session import build_runner, building, console, processes
from sora_det.engine.settings import config_name, dotted, plain, type_name
from sora_det.engine.workers import stop_workers
from sora_det.models.build import PARTS
from sora_det.models.own_parts import LOADING_KEYS
from sora_det.weights.files import Weights, load_weights
from sora_det.weights.spec import weights_path
from sora_det.weights.transfer import read_source
from sora_det.workflows.calibrate import calibrate_run, calibration_seconds
from sora_det.workflows.config_data import follow_data
from sora_det.workflows.fitting import SIDE, fit
from sora_det.workflows.fitting_geometry import check_network, wanted_geometry
from sora_det.workflows.run_folder import choose_folder, claim, find_checkpoint, latest_checkpoint, note_command, recall

_STARTS = ("weights", "transfer", "backbone")

logger = logging.getLogger("sora_det")


def train(
    config: str | Path,
    data: Data | None = None,
    *,
    data_options: DataOptions | Mapping[str, Any] | None = None,
    splits: Sequence[str] | None = None,
    work_dir: str | Path | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    size: int | None = None,
    oriented: bool = False,
    weights: str | Path | None = None,
    transfer: str | Path | None = None,
    backbone: str | None = None,
    resume: bool | str | Path = False,
    amp: bool = False,
    auto_scale_lr: bool = False,
    device: str | None = None,
    launcher: str = "none",
    options: Mapping[str, Any] | None = None,
    verbose: bool = False,
    started: float | None = None,
) -> Path:
    """Train, and return the run's folder.

    Args:
        data: a data set, or several to train on together. `data_options` say how to read them.
        splits: the names of the splits to train and to validate on.
        minutes: how long the whole call takes, in place of `epochs`.
        oriented: learn oriented boxes. Oriented weights and runs stay so without it.
        weights: a file to start from, or "bundled".
        transfer: another model's weights, from which the blocks that both have are copied; see `transfer_weights`.
        backbone: the name or file of a pretrained timm backbone.
        resume: True goes on from the folder's checkpoint, or starts if there is none; a path names the checkpoint.
            The data and options that are not given again are those that the run was given.
        amp, auto_scale_lr: as MMDetection's flags.
        options: dotted config keys, as in `--cfg-options`.
        verbose: also print mmengine's log.
        started: the `time.monotonic()` from which the minutes count; by default now.
    """
    started = time.monotonic() if started is None else started
    if epochs and minutes is not None:
        raise UserError("Both epochs and minutes are given. Give one of the two.")
    shortcuts: dict[str, Any] = {
        "train_cfg.max_epochs": epochs,
        "train_dataloader.batch_size": batch,
        "model.size": size,
        "model.geometry": oriented and "oriented",
    }
    shortcuts |= {"optim_wrapper.type": amp and "AmpOptimWrapper", "auto_scale_lr.enable": auto_scale_lr}
    options = {**(options or {}), **{key: value for key, value in shortcuts.items() if value}}
    if minutes is not None or "train_cfg.max_epochs" in options:
        options.setdefault("train_cfg.minutes", minutes)
    cfg = load_config(config, options)
    check_network(cfg)
    with processes(cfg, launcher, device) as chosen, keep_open(), ExitStack() as stack:
        if not resume and cfg.get("resume"):
            resume = cfg.load_from if str(cfg.get("load_from")).endswith(".pth") else True
        folder = all_gather_object(choose_folder(config_name(cfg), work_dir or cfg.get("work_dir"), resume))[0]
        stack.enter_context(claim(folder))
        checkpoint, ours = find_checkpoint(folder, resume), type_name(cfg.model) == "AerialDetector"
        options, earlier, classes = recall(checkpoint, options, folder if resume else None, ours=ours)
        if resume:
            cfg, launched = load_config(config, options), cfg.launcher
            cfg.launcher = launched
        if weights or transfer or backbone:
            earlier = {name: value for name, value in earlier.items() if name not in _STARTS}
        paths = [_absolute(each) for each in ([data] if isinstance(data, str | Path) else data or ())]
        given: dict[str, Any] = {
            "data": paths[0] if len(paths) == 1 else paths,
            "data_options": {**earlier.get("data_options", {}), **DataOptions.of(data_options).to_dict()},
            "splits": splits and list(splits),
            "weights": _absolute(weights and weights_path(weights)),
            "transfer": _absolute(transfer and weights_path(transfer)),
            "backbone": backbone,
        }
        given = {name: value or earlier.get(name) for name, value in given.items()}
        start: Path | None
        if checkpoint:
            start, transfer = checkpoint, None
            source = load_weights(checkpoint) if ours and uses_our_loop(cfg) else None
        else:
            start, source, transfer = _choose_start(cfg, given["weights"], given["transfer"])
        geometry = wanted_geometry(cfg, source.spec if source else None)
        reading = DataOptions.of(given["data_options"]).for_geometry(geometry).to_dict()
        dataset = follow_data(cfg, given["data"], reading, given["splits"], classes, folder)
        if "model.size" in options and not uses_our_loop(cfg):
            rescale_pipelines(cfg, cfg.model.size / load_config(config).model.get("size", cfg.model.size))

        if ours and dataset and uses_our_loop(cfg):
            split = partial(dataset.training_split, (dataset_of(cfg, "train").get("roles") or {}).get("train"))
            origin: dict[str, Any] = {"start": source, "resuming": bool(checkpoint), "transfer": bool(transfer)}
            options = fit(
                cfg, options, split, chosen, **origin, backbone=given["backbone"], bands=dataset.options.bands
            )
        elif given["backbone"]:
            raise UserError(f"--backbone: is for our recipes, and not for {config_name(cfg)}. Use sora_det_fast.")
        given = {"options": plain(options), **{name: value for name, value in given.items() if value}}
        if uses_our_loop(cfg):
            kept = {name: value for name, value in given.items() if name not in _STARTS}
            cfg.default_hooks.checkpoint.update(given=json.dumps(kept, default=str), strict="weights" in given)
        if transfer:
            cfg.custom_hooks = [*(cfg.get("custom_hooks") or []), {"type": "TransferHook", "source": str(transfer)}]
        if checkpoint:
            drop_keys(cfg.model, LOADING_KEYS)
        _settle_lr_scaling(cfg)
        cfg.update(work_dir=str(folder), resume=checkpoint is not None, load_from=str(start) if start else None)
        _run(cfg, chosen, verbose, started, json.dumps(given, default=str))
    if uses_our_loop(cfg):
        logger.info("The weights are %s and %s; the report is %s.", folder / BEST, folder / LAST, folder / REPORT)
    else:
        logger.info("The checkpoints and the log are in %s.", folder)
    return folder


def _absolute(path: str | Path | None) -> str | None:
    return str(Path(path).expanduser().absolute()) if path else None


def _choose_start(
    cfg: Config, weights: str | None, transfer: str | None
) -> tuple[Path | None, Weights | None, Path | None]:
    """The file for the Runner to load and, if it is ours, its content; or else a file to copy blocks from.

    Either is read now, for a clear error.
    """
    source = weights or (cfg.get("load_from") and weights_path(str(local_file(cfg.load_from))))
    if transfer and source:
        raise UserError(f"--transfer {transfer}: the run already starts from {source}. Give only one of the two.")
    if type_name(cfg.model) != "AerialDetector":
        if transfer:
            raise UserError(f"--transfer: is for an AerialDetector. Give {cfg.model.type} a load_from instead.")
        return Path(source) if source else None, None, None
    if source:
        try:
            loaded = load_weights(source)
            if uses_our_loop(cfg):
                return Path(source), loaded, None
        except UserError:
            if weights or not Path(source).is_file():  # a config's load_from may be any project's
                raise
    if copied := transfer or source:
        read_source(copied)
    return None, None, Path(copied) if copied else None


def _settle_lr_scaling(cfg: Config) -> None:
    scaling = cfg.get("auto_scale_lr") or {}
    if scaling.get("enable") and "base_batch_size" not in scaling:
        if not cfg.optim_wrapper.get("images_per_step") or cfg.optim_wrapper.get("accumulative_counts"):
            raise UserError("--auto-scale-lr: set auto_scale_lr.base_batch_size to the batch that the rate is for.")
        logger.info("--auto-scale-lr: this recipe sums the images' gradients, so its steps follow the batch already.")
        cfg.auto_scale_lr = None


def _run(cfg: Config, device: torch.device, verbose: bool, started: float, given: str) -> None:
    runner, folder = None, Path(cfg.work_dir)
    try:
        runner = build_runner(cfg, verbose=verbose)
        with building(cfg), console(verbose=verbose):
            dataset, loop, _ = runner.train_dataloader.dataset, runner.train_loop, runner.val_loop
        if not cfg.resume:
            note_command(folder, given)
        _check_portable(unwrap(runner.model), folder)
        length = f"{loop.max_epochs} epochs" if hasattr(loop, "run_epoch") else f"{loop.max_iters} iterations"
        if uses_our_loop(cfg):
            loop.stopwatch.started = started
            length = f"{loop.budget.seconds / 60:g} minutes" if loop.budget else length
            if loop.budget:
                loop.budget.reserved = _calibration_seconds(runner, loop.budget.seconds)
        images = len(getattr(dataset, "split", dataset))
        logger.info("Training on %d images for %s on %s, into %s.", images, length, device, folder)
        try:
            with console(verbose=verbose):
                runner.train()
        finally:
            _close(runner)
        if uses_our_loop(cfg) and is_main_process():
            spent = loop.budget.seconds if loop.budget else time.monotonic() - loop.stopwatch.started
            if seconds := _calibration_seconds(runner, spent):
                calibrate_run(folder / BEST, dataset.split, runner.val_dataloader.dataset.split, seconds, str(device))
    except Exception as error:
        failure = loader_failure(error)
        if failure is None and out_of_memory(error):
            validating = runner is not None and runner.message_hub.get_info("loop_stage") == "val"
            failure = _memory_advice(cfg, device, validating)
        failure = failure or disk_failure(error, folder)
        if failure is None:
            raise
        checkpoint = latest_checkpoint(folder)
        then = f" Then add --resume to go on from {checkpoint}." if checkpoint.exists() else ""
        raise UserError(f"{failure}{then}") from error


def _calibration_seconds(runner: Runner, run_seconds: float) -> float:
    metric, has_split = metric_of(runner.val_loop), hasattr(runner.train_dataloader.dataset, "split")
    return calibration_seconds(run_seconds, metric.split if metric and has_split else None)


def _check_portable(model: Any, folder: Path) -> None:
    """A config may name any class or path, and a weights file may not: say so before the time is spent."""
    settings = dotted(model.spec.architecture) if hasattr(model, "spec") else {}
    if any(key.endswith("type") and value not in PARTS for key, value in settings.items()):
        try:
            Weights(model.spec, model.network.state_dict(), folder / BEST).build()
        except UserError as error:
            cause = error.__cause__ or error
            logger.warning("These weights will open only beside their config, as in tools/test.py: %s.", cause)


def _close(runner: Runner) -> None:
    """A run that is cut short still gets its report. Whatever cut it short may fail these too, and is told once."""
    reports = [partial(hook.after_train, runner) for hook in runner.hooks if isinstance(hook, ReportHook)]
    for step in (partial(stop_workers, runner.train_dataloader), runner.visualizer.close, *reports):
        with suppress(Exception):
            step()


def _memory_advice(cfg: Config, device: torch.device, validating: bool) -> UserError:
    """With crops, the memory of training follows their side and not the size."""
    size, crops = f"--size (now {cfg.model.get('size')})", cfg.train_dataloader.dataset.get("crops")
    if validating:
        fix = size if device.type == "cpu" else f"{size} or default_hooks.deploy.batch"
    else:
        pixels = f"{SIDE} (now {crops.get('side', Cropping.side)})" if crops else size
        fix = f"--batch (now {cfg.train_dataloader.batch_size}) or {pixels}"
        fix += "" if cfg.model.get("with_cp") else ", or set model.with_cp=True"
    cache = " train_dataloader.dataset.cache_gib=0 frees the image cache." if device.type == "cpu" else ""
    return UserError(f"{device} ran out of memory in {'validation' if validating else 'training'}. Lower {fix}.{cache}")
