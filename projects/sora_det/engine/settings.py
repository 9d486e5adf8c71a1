"""The settings that decide a run's result, in a form that a checkpoint can hold and compare."""

from __future__ import annotations

from typing import Any

from mmengine.config import Config
from mmengine.dist import get_world_size

from sora_det.engine.config import dotted, plain

_SECTIONS = ("model", "train_dataloader", "train_cfg", "optim_wrapper", "default_hooks")


def describe_run(config: Config) -> dict[str, Any]:
    """Plain values under dotted keys, as `--cfg-options` spells them."""
    sections = {name: plain(config.get(name)) for name in _SECTIONS}
    settings = {
        key: value if isinstance(value, str | int | float | list | None) else str(value)
        for key, value in dotted(sections).items()
        if key != "default_hooks.checkpoint.given"
    }
    return {**settings, "processes": get_world_size()}
