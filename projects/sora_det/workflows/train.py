"""Training, from a config and a data set to weights and a report."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object

from sora_det.common.errors import UserError
from sora_det.common.spec import weights_path
from sora_det.datasets.dataset import Dataset, open_dataset
from sora_det.engine.checkpoints import BEST, LAST
from sora_det.engine.config import DEFAULT_DATA, config_name, load_config, plain, set_data
from sora_det.engine.reporting import REPORT, ReportHook
from sora_det.engine.session import build_runner, building, console, processes
from sora_det.models.transfer import read_source
from sora_det.models.weights import load_weights
from sora_det.workflows.fitting import fitted_options, follow_weights
from sora_det.workflows.run_folder import choose_folder, claim, find_checkpoint, recall

logger = logging.getLogger("sora_det")


def train(
    config: str | Path,
    data: str | Path | None = None,
    *,
    work_dir: str | Path | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch: int | None = None,
    size: int | None = None,
    weights: str | Path | None = None,
    transfer: str | Path | None = None,
    resume: bool | str | Path = False,
    device: str | None = None,
    launcher: str = "none",
    options: Mapping[str, Any] | None = None,
    verbose: bool = False,
    started: float | None = None,
) -> Path:
    """Train, and return the run's folder.

    Args:
        minutes: how long the whole call takes, in place of `epochs`.
        weights: a file to start from, or "bundled".
        transfer: another model's weights, from which the blocks that both have are copied; see `transfer_weights`.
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
    with processes(cfg, launcher, device) as chosen:
        resume = resume or cfg.get("resume", False)
        folder = all_gather_object(choose_folder(config_name(cfg), work_dir or cfg.get("work_dir"), resume))[0]
        checkpoint = find_checkpoint(folder, resume)
        options, earlier_data, classes = recall(checkpoint, options)
        if checkpoint:
            cfg, launched = load_config(config, options), cfg.launcher
            cfg.launcher = launched
        data = str(Path(data).expanduser().absolute()) if data else earlier_data
        dataset = _follow_data(cfg, data, classes)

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
        cfg.default_hooks.checkpoint.given = json.dumps({"options": plain(options), "data": data}, default=str)
        if transfer and not checkpoint:
            _add_transfer(cfg, transfer, start)
        cfg.update(work_dir=str(folder), resume=checkpoint is not None, load_from=str(start) if start else None)
        with claim(folder):
            _run(cfg, chosen, verbose, started)
    logger.info("The weights are %s and %s; the report is %s.", folder / BEST, folder / LAST, folder / REPORT)
    return folder


def _follow_data(cfg: Config, data: str | None, order: list[str] | None) -> Dataset:
    """Point the config at the data, and give the head its classes, in the resumed `order` if there is one."""
    root = data or cfg.train_dataloader.dataset.data_root
    if not data and not Path(root).expanduser().exists():
        raise UserError(f"{root}: no such folder. Say where the data set is with --data.")
    validation = cfg.val_dataloader.dataset if cfg.get("val_dataloader") else None
    if not data and validation and validation.data_root not in (root, DEFAULT_DATA):
        validation.update(roles=None, split=None)  # a data set of its own, of which nothing needs holding out
    else:
        set_data(cfg, root)
    dataset = open_dataset(root)
    cfg.model.classes = list(order or dataset.classes)
    return dataset


def _add_transfer(cfg: Config, source: str | Path, weights: str | Path | None) -> None:
    if weights:
        raise UserError(f"--transfer {source}: the run already starts from {weights}. Give only one of the two.")
    read_source(source)  # a clear error now, before anything is written
    cfg.custom_hooks = [*cfg.get("custom_hooks", []), {"type": "TransferHook", "source": str(source)}]


def _run(cfg: Config, device: torch.device, verbose: bool, started: float) -> None:
    runner = build_runner(cfg, verbose=verbose)
    with building(cfg):
        images, loop = len(runner.train_dataloader.dataset.split), runner.train_loop
    loop.stopwatch.started = started
    length = f"{cfg.train_cfg.minutes:g} minutes" if loop.budget else f"{runner.max_epochs} epochs"
    logger.info("Training on %d images for %s on %s, into %s.", images, length, device, cfg.work_dir)
    try:
        with console(verbose=verbose):
            runner.train()
    except torch.OutOfMemoryError as error:
        now = f"--batch (now {cfg.train_dataloader.batch_size}) or --size (now {cfg.model.size})"
        raise UserError(f"{device} ran out of memory. Lower {now}, and add --resume.") from error
    finally:
        runner.visualizer.close()
        for hook in runner.hooks:
            if isinstance(hook, ReportHook):
                hook.after_train(runner)
