"""Reading the tensors out of another project's weights file, without running anything in it.

Such a file is usually a pickled model. PyTorch's restricted loader reads it here, with an inert stand-in for every
class and function that the file names: nothing is imported, and the only calls are PyTorch's own that rebuild tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from sora_det.common.errors import UserError
from sora_det.weights.files import (
    NETWORK_PREFIX,
    SPEC_KEY,
    check_file,
    check_state,
    is_archive,
    is_extra,
    is_plain,
    read_safetensors,
)
from sora_det.weights.spec import ModelSpec

_WRAPPERS = ("ema", "model", "state_dict")
"""Where trainers keep the model in a checkpoint, the better one first."""


class NamedTensors(NamedTuple):
    """A model's state under its own names, and its classes if the file says."""

    state: dict[str, Tensor]
    classes: tuple[str, ...] | None


class _Inert:
    """Takes any arguments and any state, and does nothing with them."""

    state: Any = None

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def read_tensors(path: Path) -> NamedTensors:
    """From safetensors, a state dict, or a checkpoint: ours, Ultralytics', the YOLOv9 repository's or MMDetection's."""
    try:
        content, notes = _load(path)
        classes = ModelSpec.from_json(notes[SPEC_KEY], path).classes if SPEC_KEY in notes else _mmdet_classes(notes)
        if isinstance(content, Mapping):
            content = next((content[key] for key in _WRAPPERS if content.get(key) is not None), content)
        if isinstance(content, _Inert):
            classes, content = _class_names(content.state.get("names")), dict(_module_state(content, "", set()))
        state = {
            name.removeprefix("module.").removeprefix(NETWORK_PREFIX): value
            for name, value in content.items()
            if is_plain(value) and not (SPEC_KEY in notes and is_extra(name))
        }
    except UserError:
        raise
    except Exception as error:  # a damaged archive raises nearly any kind
        raise UserError(
            f"{path}: its tensors cannot be read safely ({type(error).__name__}). Download it again, or save its "
            "state_dict() as safetensors with the project that made it."
        ) from error
    if not state:
        raise UserError(f"{path}: holds no model's tensors. Give a weights file, such as yolov9s.pt.")
    check_state(path, state)
    return NamedTensors(state, classes)


def _load(path: Path) -> tuple[Any, Mapping[str, Any]]:
    """The file's content and its metadata."""
    if path.suffix.lower() == ".safetensors":
        return read_safetensors(path)
    check_file(path)
    names = get_unsafe_globals_in_checkpoint(path) if is_archive(path) else []
    with safe_globals([(_Inert, name) for name in names]):
        content = torch.load(path, map_location="cpu", weights_only=True)
    notes = content.get("meta") if isinstance(content, Mapping) else None
    return content, notes if isinstance(notes, Mapping) else {}


def _module_state(module: _Inert, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What `state_dict` would give, from the fields that `nn.Module` pickles. A module that recurs counts once."""
    seen.add(id(module))
    for name, value in {**module.state["_parameters"], **module.state["_buffers"]}.items():
        yield prefix + name, value
    for name, child in module.state["_modules"].items():
        if child is not None and id(child) not in seen:
            yield from _module_state(child, f"{prefix}{name}.", seen)


def _class_names(names: Any) -> tuple[str, ...] | None:
    names = list(names.values()) if isinstance(names, Mapping) else names
    return tuple(names) if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) else None


def _mmdet_classes(meta: Mapping[str, Any]) -> tuple[str, ...] | None:
    """MMDetection 3 keeps them in `dataset_meta`, at first in capitals, and MMDetection 2 in `meta` itself."""
    facts = meta["dataset_meta"] if isinstance(meta.get("dataset_meta"), Mapping) else meta
    return _class_names(facts.get("classes", facts.get("CLASSES")))
