"""One row of a paper's table, trained and tested so that a restart repeats nothing and takes nothing on trust.

A run's folder is named by a digest of everything that decides its weights. Other settings therefore mean another
folder, and tables that share a row share its run.
"""

from __future__ import annotations

import copy
import gc
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import Dataset, check_images
from sora_det.engine.config import load_config
from sora_det.engine.hooks.checkpoints import BEST, CHECKPOINT, LAST
from sora_det.engine.settings import describe_run, plain
from sora_det.evaluation.papers import PaperRow
from sora_det.evaluation.record import FILE_NAME
from sora_det.models.precision import choose_device
from sora_det.weights.files import load_checkpoint
from sora_det.workflows.test import test
from sora_det.workflows.train import train

logger = logging.getLogger("sora_det")

STATE = "reproduce.json"
STATUSES = {
    "new": "starts",
    "started": "resumes",
    "trained": "needs testing",
    "finished": "is finished",
    "altered": "has been altered",
}
"""How far a run can be, and how that is told."""

_AFRESH = "Move the run's folder elsewhere, and it starts afresh."
_RECIPE = ("train_dataloader", "val_dataloader", "train_cfg", "optim_wrapper", "default_hooks")
_ALSO_DECISIVE = ("randomness", "val_evaluator", "custom_hooks", "param_scheduler")
# These change where or how fast a run goes, and not its result.
_INCIDENTAL = ("data_root", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "log_interval")


class Experiment:
    """Attributes:

    training, validation: the splits that it trains on, and that choose its best epoch.
    settings: what its folder's digest is made from.
    """

    def __init__(
        self, row: PaperRow, data: Dataset, root: Path, options: Mapping[str, Any], transfer: str | None = None
    ) -> None:
        assert row.config
        self.name, self.config, self._data = row.name, row.config, data
        self._recipe, self._given = row.recipe, options
        cfg = load_config(row.config, self._options())
        self.training, self.validation = data.for_training(**cfg.train_dataloader.dataset.roles)
        self._transfer = _transfer_source(transfer, cfg)
        start = self._transfer or cfg.get("load_from")
        self._run_settings = _decisive({**describe_run(cfg), "model.classes": list(data.classes)})
        self.settings = {
            **self._run_settings,
            **{key: plain(cfg.get(key)) for key in _ALSO_DECISIVE},
            "training data": split_digest(self.training),
            "validation data": split_digest(self.validation),
            "starting weights": start and _file_digest(Path(start).expanduser()),
        }
        self._root = root
        self._key = hashlib.sha256(json.dumps(self.settings, sort_keys=True, default=str).encode()).hexdigest()[:10]

    @property
    def folder(self) -> Path:
        """Named after the first config that asked for these settings."""
        return min(self._root.glob(f"*-{self._key}"), default=self._root / f"{self.config}-{self._key}")

    def status(self, split: Split, device: str | None) -> str:
        """One of `STATUSES`."""
        state, weights = self._state(), self.weights(split)
        if not isinstance(state.get("trained"), dict):
            return "started" if (self.folder / CHECKPOINT).exists() else "new"
        if not weights.is_file() or _file_digest(weights) != state["trained"].get(weights.name):
            return "altered"
        return "finished" if state.get("tested") == self._test_stamp(split, device) else "trained"

    def finish(self, split: Split, device: str | None, command: str | None) -> bool:
        """Do whatever is left. False if another process is at work on this run."""
        lock = FileLock(self.folder / ".reproduce.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        except OSError as error:
            raise UserError(f"{self.folder}: cannot be written ({error.strerror}). Choose another --out.") from error
        try:
            status = self.status(split, device)
            if status == "altered":
                raise UserError(f"{self.weights(split)}: is gone, or has changed since training ended. {_AFRESH}")
            if status in ("new", "started"):
                self._train(device)
            if self.status(split, device) == "trained":
                self._test(split, device, command)
        finally:
            lock.release()
            gc.collect()  # a Runner is full of cycles, and the next one needs its memory
            torch.cuda.empty_cache()
        return True

    def differences(self) -> str | None:
        """How the nearest other run of this config differs, for someone who expected it to go on."""
        others = []
        for path in self._root.glob(f"{self.config}-*/{STATE}"):
            if path.parent != self.folder and (earlier := _read_state(path).get("settings")):
                others.append((_changes(earlier, self.settings), path.parent))
        if not others:
            return None
        changes, folder = min(others, key=lambda other: len(other[0]))
        return f"{folder} had other settings ({'; '.join(changes[:3])})"

    def weights(self, split: Split) -> Path:
        """The best epoch's; but the last epoch's where a test split would otherwise have chosen its own winner."""
        chose = split.name != "val" and not set(split.paths).isdisjoint(self.validation.paths)
        return self.folder / (LAST if chose else BEST)

    def _train(self, device: str | None) -> None:
        folder = self.folder
        if (folder / CHECKPOINT).exists():
            self._check_checkpoint()
        self._save()
        # mmengine keeps one visualizer for each name, with the folder that it first wrote to.
        options = {**self._options(), "visualizer.name": f"{folder.name}-{os.urandom(4).hex()}"}
        data, transfer = self._data.path, self._transfer
        train(self.config, data, work_dir=folder, resume=True, device=device, options=options, transfer=transfer)
        self._check_checkpoint()
        self._save(trained={name: _file_digest(folder / name) for name in (BEST, LAST)})

    def _options(self) -> dict[str, Any]:
        """Made afresh for each use, since merging them into a config strips their `_delete_` marks."""
        return {**(_recipe(self._recipe) if self._recipe else {}), **copy.deepcopy(dict(self._given))}

    def _check_checkpoint(self) -> None:
        used = load_checkpoint(self.folder / CHECKPOINT).get("training", {}).get("settings", {})
        if changes := _changes(_decisive(used), self._run_settings):
            raise UserError(f"{self.folder}: was trained with other settings ({'; '.join(changes[:3])}). {_AFRESH}")

    def _test(self, split: Split, device: str | None, command: str | None) -> None:
        test(
            [self.weights(split)],
            self._data.path,
            split=split.name,
            out=self.folder / "test",
            name=self.config,
            command=command,
            device=device,
        )
        self._save(trained=self._state()["trained"], tested=self._test_stamp(split, device))

    def _test_stamp(self, split: Split, device: str | None) -> dict[str, Any]:
        record = self.folder / "test" / FILE_NAME
        return {
            "split": split.name,
            "data": split_digest(split),
            "device": choose_device(device).type,
            "record": _file_digest(record) if record.is_file() else None,
        }

    def _state(self) -> dict[str, Any]:
        return _read_state(self.folder / STATE)

    def _save(self, **steps: Any) -> None:
        text = json.dumps({"settings": self.settings, **steps}, indent=1, default=str)
        write_file(self.folder / STATE, text + "\n", durable=True)


def split_digest(split: Split) -> str:
    """Of the annotations and the images' names and lengths, so that it stays when the data is moved or copied."""
    digest = hashlib.sha256(json.dumps([split.classes, [os.path.basename(path) for path in split.paths]]).encode())
    try:
        digest.update(str([os.path.getsize(path) for path in split.paths]).encode())
    except OSError:
        check_images(split)  # says which image, and why
        raise
    for column in (split.shapes, split.offsets, split.boxes, split.labels, split.kinds):
        digest.update(column.tobytes())
    return digest.hexdigest()[:16]


def _recipe(name: str) -> dict[str, Any]:
    cfg = load_config(name)
    model = {f"model.{key}": cfg.model[key] for key in ("size", "with_cp") if key in cfg.model}
    return {**model, **{key: {"_delete_": True, **cfg[key]} for key in _RECIPE}}


def _transfer_source(pattern: str | None, cfg: Config) -> str | None:
    if pattern is None or "{scale}" not in pattern:
        return pattern
    scale = cfg.model.get("backbone", {}).get("scale")
    if scale is None:
        raise UserError(f"--transfer: {Path(cfg.filename).stem} has no scale to put for {{scale}}. Name one file.")
    return pattern.replace("{scale}", scale)


def _decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.rpartition(".")[2] not in _INCIDENTAL}


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    keys = sorted(before.keys() | now.keys())
    return [f"{key}: {before.get(key)}, not {now.get(key)}" for key in keys if before.get(key) != now.get(key)]


def _file_digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error


def _read_state(path: Path) -> dict[str, Any]:
    """A missing or damaged file vouches for nothing."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return state if isinstance(state, dict) else {}
