"""A config as plain data, which weights and checkpoints can store and compare."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmdet import registry
from mmengine.config import Config
from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.dist import get_world_size

RESOLVED = ".resolved"
"""Marks the copy of a config in a work folder, where the plain name would replace the original."""
_SECTIONS = ("model", "train_dataloader", "train_cfg", "optim_wrapper", "default_hooks")


def describe_run(config: Config) -> dict[str, Any]:
    """Plain values under dotted keys, as `--cfg-options` spells them."""
    sections = {name: plain(config.get(name)) for name in _SECTIONS}
    settings = {
        key: value if isinstance(value, str | int | float | list | None) else str(value)
        for key, value in dotted(sections).items()
        if key not in ("default_hooks.checkpoint.given", "default_hooks.checkpoint.strict")
    }
    return {**settings, "processes": get_world_size()}


def config_name(config: Config) -> str:
    return Path(config.filename or "run").stem.removesuffix(RESOLVED)


def plain(value: Any) -> Any:
    """Part of a config as JSON data, with classes replaced by their names."""
    if isinstance(value, LazyObject | LazyAttr):
        value = value.build()
    if isinstance(value, Mapping):
        data = {key: plain(item) for key, item in value.items()}
        if isinstance(data.get("type"), str) and data["type"].count(".") > 1:  # a class, as a dumped config spells it
            data["type"] = data["type"].rpartition(".")[2]
        return data
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return _registered_name(value) if callable(value) else value


def _registered_name(part: Any) -> str:
    """A class that replaces one of ours goes by that one's name."""
    registries = (registry.MODELS, registry.DATASETS, registry.HOOKS, registry.LOOPS, registry.METRICS)
    if any(each.module_dict.get(part.__name__) is part for each in registries):
        return part.__name__
    return next((name for each in registries for name, x in each.module_dict.items() if x is part), part.__name__)


def type_name(entry: Any) -> str | None:
    """The name of the class that a config's entry asks for, without its scope or module."""
    kind = plain(entry.get("type")) if isinstance(entry, Mapping) else None
    return kind.rpartition(".")[2] if isinstance(kind, str) else None


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under flat keys, as `--cfg-options` spells them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
