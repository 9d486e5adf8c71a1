"""A training run's folder: choosing it, keeping others out of it, and going on from its checkpoint."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from mmengine.dist import all_gather_object, is_main_process

from sora_det.common.errors import UserError
from sora_det.common.files import free_name, write_file
from sora_det.engine.architecture import without
from sora_det.engine.hooks.checkpoints import BEST, CHECKPOINT, LAST, POINTER
from sora_det.engine.hooks.reporting import HISTORY
from sora_det.engine.settings import type_name
from sora_det.models.foreign import check_description
from sora_det.models.own_parts import LOADING_KEYS
from sora_det.weights.files import load_checkpoint

logger = logging.getLogger("sora_det")

Resume = bool | str | Path

_LOCK = ".lock"
_COMMAND = ".command.json"
_RESUMABLE = re.compile(r"(last|(epoch|iter)_\d+)\.pth")


class _Given(msgspec.Struct):
    options: dict[str, Any] = {}
    data: str | list[str] | None = None
    data_options: dict[str, str | bool | list[str]] = {}
    splits: list[str] | None = None
    backbone: str | None = None
    weights: str | None = None
    transfer: str | None = None


def choose_folder(config_name: str, named: str | Path | None, resume: Resume) -> Path:
    """Without a name, a new run gets the next free number, and a resumed one is the newest."""
    if named:
        return Path(named).expanduser()
    if not isinstance(resume, bool) and _RESUMABLE.fullmatch(Path(resume).name):
        return Path(resume).parent
    pattern = re.compile(rf"{re.escape(config_name)}(_\d+)?")
    files = [path for name in (CHECKPOINT, _COMMAND) for path in Path("work_dirs").glob(f"*/{name}")]
    files = [path for path in files if pattern.fullmatch(path.parent.name)]
    runs = [path.parent for path in sorted(files, key=lambda path: path.stat().st_mtime_ns, reverse=True)]
    if resume is True and runs:
        saved = next((run for run in runs if latest_checkpoint(run).exists()), runs[0])
        if saved != runs[0]:
            raise UserError(
                f"--resume: the newest run, {runs[0]}, stopped before its first checkpoint, and {saved} has one. "
                "Say which to go on with, with --work-dir."
            )
        return saved
    return free_name(Path("work_dirs", config_name))


def latest_checkpoint(folder: Path) -> Path:
    """`last.pth`, unless only mmengine's `CheckpointHook` has written here. The folder may have been moved since."""
    if (folder / CHECKPOINT).exists() or not (folder / POINTER).is_file():
        return folder / CHECKPOINT
    return folder / Path((folder / POINTER).read_text(errors="replace").strip()).name


def find_checkpoint(folder: Path, resume: Resume) -> Path | None:
    """What to resume from, if anything. A folder's earlier results are never trained over."""
    own = latest_checkpoint(folder)
    checkpoint = own if resume is True else Path(resume) if resume else None
    if resume is True and not own.exists():
        # The history follows the first checkpoint. Weights without either are from an epoch that never ended.
        if (folder / HISTORY).exists():
            raise UserError(f"{folder}: holds an earlier run, but not its {CHECKPOINT}. Choose another --work-dir.")
        logger.info("%s has no checkpoint yet, so training starts from the beginning.", folder)
        return None
    if checkpoint is not None and not checkpoint.is_file():
        raise UserError(f"{checkpoint}: no such checkpoint. Give the {CHECKPOINT} of a run.")
    taken = any(path.exists() for path in (own, folder / BEST, folder / LAST))
    if taken and not (checkpoint and checkpoint.parent.samefile(folder)):
        raise UserError(f"{folder}: holds an earlier run. Add --resume to go on with it, or choose another --work-dir.")
    return checkpoint


def note_command(folder: Path, given: str) -> None:
    """Keep what the command gave, for a resume that comes before the first checkpoint."""
    if is_main_process():
        write_file(folder / _COMMAND, given)


def recall(
    checkpoint: Path | None, options: Mapping[str, Any], folder: Path | None = None, *, ours: bool = True
) -> tuple[dict[str, Any], dict[str, Any], list[str] | None]:
    """What a run was given, from its checkpoint or else from its `folder`.

    `ours` is false for the checkpoint of a model that is not an `AerialDetector`.

    Returns its options, under these new ones; its `data`, `weights` and their kin; and its classes in order.
    """
    stored = load_checkpoint(checkpoint) if checkpoint and ours else {}
    if len(set(all_gather_object(stored.get("meta", {}).get("iter")))) > 1:
        raise UserError(f"{CHECKPOINT}: is not the same on every machine. Put the --work-dir on a disk that all share.")
    training = stored.get("training", {})
    source = checkpoint if "given" in training else folder and folder / _COMMAND
    noted = source.read_bytes() if source and source != checkpoint and source.exists() and is_main_process() else "{}"
    try:
        given = msgspec.convert(json.loads(all_gather_object(training.get("given", noted))[0]), _Given)
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{source}: is damaged ({error}). Start a new run in another --work-dir.") from error
    earlier = {key: value for key, value in given.options.items() if key not in options}
    if isinstance(hooks := earlier.get("custom_hooks"), list):  # `--backbone` adds its hook again where it is needed
        earlier["custom_hooks"] = [hook for hook in hooks if type_name(hook) != "BackboneHook"]
    if checkpoint:  # where the first weights came from no longer matters
        earlier = {
            key: without(value) if key.startswith("model.") else value
            for key, value in earlier.items()
            if key != "load_from" and not (key.startswith("model.") and set(key.split(".")) & set(LOADING_KEYS))
        }
    for key, value in earlier.items():
        if not (_describes_layers(key, value) if key.startswith("model.") else key != "model" and _inert(key, value)):
            raise UserError(
                f"{source}: its run had the option {key}={value}, which a file is not trusted to set. "
                "Give it again with --cfg-options."
            )
    paths = {
        name: path
        for name in ("data", "data_options", "weights", "transfer", "backbone")
        if (path := getattr(given, name))
    }
    return {**earlier, **options}, paths, training.get("settings", {}).get("model.classes")


def _describes_layers(key: str, value: Any) -> bool:
    """Whether an option of the model is one that a weights file could hold."""
    path = key.split(".")[1:]
    if path[0] in ("classes", "preprocessing"):  # names and numbers, which are validated and never looked up
        return True
    for name in reversed(path):
        value = {name: value}
    try:
        check_description(without(value, ("_delete_",)))
    except ValueError:
        return False
    return True


def _inert(key: str, value: Any) -> bool:
    """Whether an option is only numbers and bare words. mmengine imports and calls any `type` that it does not know."""
    if isinstance(value, Mapping):
        return all(_inert(str(name), item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return all(_inert(key, item) for item in value)
    if isinstance(value, str):
        names_code = key.endswith(("type", "constructor", "scope", "_scope_"))
        return bool(re.fullmatch(r"[\w-]*", value)) and not (names_code and value and find_spec(value))
    return True


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep a second run out of the folder, and clear away what a killed one was in the middle of writing.

    A folder that is made for this goes again if nothing is put into it.
    """
    if not is_main_process():
        yield
        return
    lock, made = FileLock(folder / _LOCK), not os.path.lexists(folder)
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
        with suppress(OSError):
            if made and set(os.listdir(folder)) <= {_LOCK}:
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()
