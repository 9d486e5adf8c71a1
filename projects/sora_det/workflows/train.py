"""Training, from a config and a data set to weights and a report."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import all_gather_object, is_main_process

from sora_det.common.errors import UserError
from sora_det.common.files import numbered
from sora_det.datasets.dataset import open_dataset
from sora_det.engine.checkpoints import BEST, CHECKPOINT, LAST
from sora_det.engine.config import load_config, set_data
from sora_det.engine.reporting import REPORT, ReportHook
from sora_det.engine.session import build_runner, console, processes
from sora_det.models.transfer import read_source
from sora_det.models.weights import BUNDLED, load_checkpoint, load_weights

logger = logging.getLogger("sora_det")

_KEYS = {"epochs": "train_cfg.max_epochs", "batch": "train_dataloader.batch_size", "size": "model.size"}
_DATA_KEY = "train_dataloader.dataset.data_root"


def train(
    config: str | Path,
    data: str | Path | None = None,
    *,
    work_dir: str | Path | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    size: int | None = None,
    weights: str | Path | None = None,
    transfer: str | Path | None = None,
    resume: bool | str | Path = False,
    device: str | None = None,
    launcher: str = "none",
    options: Mapping[str, Any] | None = None,
    verbose: bool = False,
) -> Path:
    """Train, and return the run's folder.

    Args:
        weights: a file to start from, or "bundled".
        transfer: another model's weights, from which the blocks that both have are copied; see `transfer_weights`.
        resume: True goes on from the folder's checkpoint, or starts if there is none; a path names the checkpoint.
            The data, epochs, batch and size that are not given again are the checkpoint's.
        options: dotted config keys, as in `--cfg-options`.
        verbose: also print mmengine's log.
    """
    cfg = load_config(config, options)
    with processes(cfg, launcher, device) as chosen:
        resume = resume or cfg.get("resume", False)
        folder = all_gather_object(_choose_folder(cfg, work_dir, resume))[0]
        checkpoint = _find_checkpoint(cfg, folder, resume)
        earlier = load_checkpoint(checkpoint).get("training", {}).get("settings", {}) if checkpoint else {}
        earlier = {key: value for key, value in earlier.items() if key not in (options or {})}
        for key, value in zip(_KEYS.values(), (epochs, batch, size), strict=True):
            if value := value or earlier.get(key):
                cfg.merge_from_dict({key: value})
        _follow_data(cfg, data or earlier.get(_DATA_KEY), earlier.get("model.classes"))

        start = checkpoint or (BUNDLED if weights == "bundled" else weights) or cfg.get("load_from")
        if start and not checkpoint:
            load_weights(start)  # a clear error now, before anything is written
        if transfer and not checkpoint:
            _add_transfer(cfg, transfer, start)
        cfg.update(work_dir=str(folder), resume=checkpoint is not None, load_from=str(start) if start else None)
        with _claim(folder):
            _run(cfg, chosen, verbose)
    logger.info("The weights are %s and %s; the report is %s.", folder / BEST, folder / LAST, folder / REPORT)
    return folder


def _choose_folder(cfg: Config, given: str | Path | None, resume: bool | str | Path) -> Path:
    """Without a name, a new run gets the next free number and a resumed one the highest that is taken."""
    if not isinstance(resume, bool) and not given and Path(resume).name == CHECKPOINT:
        given = Path(resume).parent
    if named := given or cfg.get("work_dir"):
        return Path(named)
    first = Path("work_dirs", Path(cfg.filename).stem)
    taken = list(takewhile(Path.exists, (numbered(first, number) for number in count(1))))
    return taken[-1] if taken and resume is True else numbered(first, len(taken) + 1)


def _find_checkpoint(cfg: Config, folder: Path, resume: bool | str | Path) -> Path | None:
    """What to resume from, if anything. A folder's earlier results are never trained over."""
    own = folder / CHECKPOINT
    checkpoint = own if resume is True else Path(resume) if resume else None
    if resume is True and not own.exists():
        logger.info("%s has no checkpoint yet, so training starts from the beginning.", folder)
        return None
    if checkpoint is not None and not checkpoint.is_file():
        raise UserError(f"{checkpoint}: no such checkpoint. Give the {CHECKPOINT} of a run.")
    taken = any((folder / name).exists() for name in (CHECKPOINT, BEST, LAST))
    if taken and not (checkpoint and own.exists() and checkpoint.samefile(own)):
        raise UserError(f"{folder}: holds an earlier run. Add --resume to go on with it, or choose another --work-dir.")
    return checkpoint


def _follow_data(cfg: Config, data: str | Path | None, order: list[str] | None) -> None:
    """Point the config at the data, and give the head its classes, in the resumed `order` if there is one."""
    root = Path(data or cfg.train_dataloader.dataset.data_root).expanduser()
    if not data and not root.exists():
        raise UserError(f"{root}: no such folder. Say where the data set is with --data.")
    set_data(cfg, root.absolute())
    cfg.model.classes = list(order or open_dataset(root).classes)


def _add_transfer(cfg: Config, source: str | Path, weights: str | Path | None) -> None:
    if weights:
        raise UserError(f"--transfer {source}: the run already starts from {weights}. Give only one of the two.")
    read_source(source)  # a clear error now, before anything is written
    cfg.custom_hooks = [*cfg.get("custom_hooks", []), {"type": "TransferHook", "source": str(source)}]


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    """Keep a second run out of the folder, and clear away what a killed one was in the middle of writing."""
    if not is_main_process():
        yield
        return
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"{folder}: another run is training here. Stop it, or choose another --work-dir.") from error
    except OSError as error:
        raise UserError(f"{folder}: cannot be written ({error.strerror}). Choose another --work-dir.") from error
    try:
        for leftover in folder.glob(".*.????????.part*"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def _run(cfg: Config, device: torch.device, verbose: bool) -> None:
    runner = build_runner(cfg, verbose=verbose)
    images, epochs = len(runner.train_dataloader.dataset), runner.max_epochs
    logger.info("Training on %d images for %d epochs on %s, into %s.", images, epochs, device, cfg.work_dir)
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
