"""Training, from a config and a data set to weights and a report."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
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
from sora_det.datasets.dataset import DataOptions, Dataset, open_dataset
from sora_det.engine.config import DEFAULT_DATA, Data, load_config, set_data
from sora_det.engine.failures import disk_failure, loader_failure, out_of_memory
from sora_det.engine.hooks.checkpoints import BEST, CHECKPOINT, LAST
from sora_det.engine.hooks.reporting import REPORT, ReportHook
from sora_det.engine.session import build_runner, building, console, processes
from sora_det.engine.settings import config_name, plain
from sora_det.engine.workers import stop_workers
from sora_det.weights.files import load_weights
from sora_det.weights.spec import weights_path
from sora_det.weights.transfer import read_source
from sora_det.workflows.fitting import SIDE, fitted_options, follow_weights
from sora_det.workflows.run_folder import choose_folder, claim, find_checkpoint, note_command, recall

logger = logging.getLogger("sora_det")


def train(
    config: str | Path,
    data: Data | None = None,
    *,
    data_options: DataOptions | Mapping[str, Any] | None = None,
    work_dir: str | Path | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    size: int | None = None,
    weights: str | Path | None = None,
    transfer: str | Path | None = None,
    backbone: str | None = None,
    resume: bool | str | Path = False,
    device: str | None = None,
    launcher: str = "none",
    options: Mapping[str, Any] | None = None,
    verbose: bool = False,
    started: float | None = None,
) -> Path:
    """Train, and return the run's folder.

    Args:
        data: a data set, or several to train on together. `data_options` say how to read them.
        minutes: how long the whole call takes, in place of `epochs`.
        weights: a file to start from, or "bundled".
        transfer: another model's weights, from which the blocks that both have are copied; see `transfer_weights`.
        backbone: the name or file of a pretrained timm backbone.
        resume: True goes on from the folder's checkpoint, or starts if there is none; a path names the checkpoint.
            The data and options that are not given again are those that the run was given.
        options: dotted config keys, as in `--cfg-options`.
        verbose: also print mmengine's log.
        started: the `time.monotonic()` from which the minutes count; by default now.
    """
    started = time.monotonic() if started is None else started
    if epochs and minutes is not None:
        raise UserError("Both epochs and minutes are given. Give one of the two.")
    shortcuts = {"train_cfg.max_epochs": epochs, "train_dataloader.batch_size": batch, "model.size": size}
    options = {**(options or {}), **{key: value for key, value in shortcuts.items() if value}}
    if minutes is not None or "train_cfg.max_epochs" in options:
        options.setdefault("train_cfg.minutes", minutes)
    cfg = load_config(config, options)
    with processes(cfg, launcher, device) as chosen, ExitStack() as stack:
        resume = resume or cfg.get("resume", False)
        folder = all_gather_object(choose_folder(config_name(cfg), work_dir or cfg.get("work_dir"), resume))[0]
        stack.enter_context(claim(folder))
        checkpoint = find_checkpoint(folder, resume)
        options, earlier, classes = recall(checkpoint, options, folder if resume else None)
        if resume:
            cfg, launched = load_config(config, options), cfg.launcher
            cfg.launcher = launched
        reading = {**({} if data else earlier.get("data_options", {})), **DataOptions.of(data_options).to_dict()}
        data = (_absolute(data) if isinstance(data, str | Path | None) else [*map(_absolute, data)]) or earlier.get(
            "data"
        )
        if not (weights or transfer or backbone):
            weights, transfer, backbone = (earlier.get(name) for name in ("weights", "transfer", "backbone"))
        dataset = _follow_data(cfg, data, reading, classes)

        start = checkpoint or (weights and weights_path(weights)) or cfg.get("load_from")
        if start and not checkpoint:
            load_weights(start)  # a clear error now, before anything is written
        if cfg.get("fit_to_data"):
            if not checkpoint:
                split = dataset.training_split(cfg.train_dataloader.dataset.get("roles", {}).get("train"))
                fitted = fitted_options(cfg, options, split, chosen, from_scratch=not (start or transfer))
                cfg.merge_from_dict(fitted)
                options |= fitted
            if start:
                follow_weights(cfg, options, start)
        given = {"options": plain(options), "data": data, "data_options": reading}
        cfg.default_hooks.checkpoint.given = json.dumps(given, default=str)
        given |= {"weights": _absolute(weights and weights_path(weights)), "transfer": _absolute(transfer)}
        given["backbone"] = backbone
        if transfer and not checkpoint:
            _add_transfer(cfg, transfer, start)
        cfg.update(work_dir=str(folder), resume=checkpoint is not None, load_from=str(start) if start else None)
        _run(cfg, chosen, verbose, started, json.dumps(given, default=str))
    logger.info("The weights are %s and %s; the report is %s.", folder / BEST, folder / LAST, folder / REPORT)
    return folder


def _absolute(path: str | Path | None) -> str | None:
    return str(Path(path).expanduser().absolute()) if path else None


def _follow_data(cfg: Config, data: Data | None, reading: Mapping[str, Any], order: list[str] | None) -> Dataset:
    """Point the config at the data, and give the head its classes, in the resumed `order` if there is one."""
    root = data or cfg.train_dataloader.dataset.data_root
    if not data and isinstance(root, str) and not Path(root).expanduser().exists():
        raise UserError(f"{root}: no such folder. Say where the data set is with --data.")
    validation = cfg.val_dataloader.dataset if cfg.get("val_dataloader") else None
    if not data and validation and validation.data_root not in (root, DEFAULT_DATA):
        validation.update(roles=None, split=None)  # a data set of its own, of which nothing needs holding out
    else:
        set_data(cfg, root)
    set_data(cfg, None, reading)
    dataset = open_dataset(root, cfg.train_dataloader.dataset.get("options"))
    if is_main_process():
        dataset.report()
    cfg.model.classes = list(order or dataset.classes)
    return dataset


def _add_transfer(cfg: Config, source: str | Path, weights: str | Path | None) -> None:
    if weights:
        raise UserError(f"--transfer {source}: the run already starts from {weights}. Give only one of the two.")
    read_source(source)  # a clear error now, before anything is written
    cfg.custom_hooks = [*cfg.get("custom_hooks", []), {"type": "TransferHook", "source": str(source)}]


def _run(cfg: Config, device: torch.device, verbose: bool, started: float, given: str) -> None:
    runner, folder = None, Path(cfg.work_dir)
    try:
        runner = build_runner(cfg, verbose=verbose)
        with building(cfg):
            images, loop = len(runner.train_dataloader.dataset.split), runner.train_loop
        if not cfg.resume:
            note_command(folder, given)
        loop.stopwatch.started = started
        length = f"{cfg.train_cfg.minutes:g} minutes" if loop.budget else f"{runner.max_epochs} epochs"
        logger.info("Training on %d images for %s on %s, into %s.", images, length, device, folder)
        try:
            with console(verbose=verbose):
                runner.train()
        finally:
            _close(runner)
    except Exception as error:
        failure = loader_failure(error)
        if failure is None and out_of_memory(error):
            validating = runner is not None and runner.message_hub.get_info("loop_stage") == "val"
            failure = _memory_advice(cfg, device, validating)
        failure = failure or disk_failure(error, folder)
        if failure is None:
            raise
        then = f" Then add --resume to go on from {folder / CHECKPOINT}." if (folder / CHECKPOINT).exists() else ""
        raise UserError(f"{failure}{then}") from error


def _close(runner: Runner) -> None:
    """A run that is cut short still gets its report. Whatever cut it short may fail these too, and is told once."""
    reports = [partial(hook.after_train, runner) for hook in runner.hooks if isinstance(hook, ReportHook)]
    for step in (partial(stop_workers, runner.train_dataloader), runner.visualizer.close, *reports):
        with suppress(Exception):
            step()


def _memory_advice(cfg: Config, device: torch.device, validating: bool) -> UserError:
    """With crops, the memory of training follows their side and not the size."""
    size, crops = f"--size (now {cfg.model.size})", cfg.train_dataloader.dataset.get("crops")
    if validating:
        fix = size if device.type == "cpu" else f"{size} or default_hooks.deploy.batch"
    else:
        pixels = f"{SIDE} (now {crops.get('side', Cropping.side)})" if crops else size
        fix = f"--batch (now {cfg.train_dataloader.batch_size}) or {pixels}"
        fix += "" if cfg.model.get("with_cp") else ", or set model.with_cp=True"
    cache = " train_dataloader.dataset.cache_gib=0 frees the image cache." if device.type == "cpu" else ""
    return UserError(f"{device} ran out of memory in {'validation' if validating else 'training'}. Lower {fix}.{cache}")
