"""The settings that decide a run's result, in a form that a checkpoint can hold and compare."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config
from mmengine.dist import get_world_size

from sora_det.engine.config import plain

_SECTIONS = ("model", "train_dataloader", "train_cfg", "optim_wrapper", "default_hooks")


def describe_run(config: Config) -> dict[str, Any]:
    """Plain values under dotted keys, as `--cfg-options` spells them."""
    sections = {name: plain(config.get(name)) for name in _SECTIONS}
    settings = {key: value for key, value in _flatten(sections, "") if key != "default_hooks.checkpoint.given"}
    return {**settings, "processes": get_world_size()}


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    else:
        yield key, value if isinstance(value, str | int | float | list | None) else str(value)
