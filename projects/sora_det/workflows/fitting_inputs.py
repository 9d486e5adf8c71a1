"""The options that follow from what a network reads: the data's bands and values, and a pretrained backbone."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Split
from sora_det.engine.settings import plain
from sora_det.media.bands import choose_bands
from sora_det.media.pixels import common_range, describe
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.weights.backbones import find_backbone, load_backbone
from sora_det.weights.bands import per_band
from sora_det.weights.spec import MAX_INPUT_BANDS, RGB, ModelSpec

_INPUT = "model.preprocessing"
_SAMPLED_FILES = 32
_FULL_RATE_KERNEL = 0.2
"""The deviation of a pretrained kernel at which the recipe's rate is gentle enough for it."""
_TRANSFORMER_RATE = 1e-4

logger = logging.getLogger("sora_det")


def input_options(cfg: Config, split: Split, asked: Sequence[str] | None, start: ModelSpec | None) -> dict[str, Any]:
    """Only those that differ from 8-bit RGB."""
    own = cfg.model.get("preprocessing") or {}
    bands = _choose_bands(split, asked or own.get("bands"))
    chosen: dict[str, Any] = {}
    if bands != RGB:
        logger.info("The network reads the bands %s; --bands chooses others.", ", ".join(bands))
        chosen[f"{_INPUT}.bands"] = bands
    if not own.get("value_range") and (span := common_range(split.paths, bands)):
        logger.info("Values from %.4g to %.4g are shown as black to white, here and in prediction.", *span)
        chosen[f"{_INPUT}.value_range"] = tuple(map(float, span))
    if start and (theirs := start.preprocessing).mean and theirs.std and theirs.bands != bands:
        chosen |= _normalisation(theirs.mean, theirs.std, theirs.bands, bands)
    return chosen


def backbone_options(cfg: Config, chosen: Mapping[str, Any], source: str, device: torch.device) -> dict[str, Any]:
    """Put a pretrained backbone under the config's neck, with its own normalisation and learning rate."""
    found = find_backbone(source)
    arguments: dict[str, Any] = {
        "name": found.name,
        "deepest": chosen.get("model.backbone.deepest", 16 if device.type == "cpu" else 32),
        "window": chosen.get("model.backbone.window", min(chosen.get("train_dataloader.dataset.crops.side", 224), 512)),
    }
    try:
        backbone = TimmBackbone(**arguments)
    except (ValueError, RuntimeError, TypeError, AssertionError) as error:
        raise UserError(f"--backbone {source}: cannot serve as a backbone ({error}). Choose another.") from error
    load_backbone(backbone, found, RGB)
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.pretrained.modules()):
        # Before a batch norm only a kernel's direction counts, so the same step turns a small kernel further.
        deviation = np.median([each.std().item() for each in backbone.pretrained.parameters() if each.ndim == 4])
        factor = float(np.clip(round(deviation / _FULL_RATE_KERNEL, 2), 0.1, 1))
    else:
        factor = min(1, _TRANSFORMER_RATE / cfg.optim_wrapper.optimizer.lr)
    logger.info("The backbone is %s to stride %d, at %g times the rate.", found.name, arguments["deepest"], factor)
    paramwise = plain(cfg.optim_wrapper.get("paramwise_cfg") or {})
    paramwise["custom_keys"] = {"backbone.pretrained": {"lr_mult": factor}, **paramwise.get("custom_keys", {})}
    return {
        "model.backbone": {"_delete_": True, "type": "TimmBackbone", **arguments},
        **_normalisation(found.mean, found.std, RGB, chosen.get(f"{_INPUT}.bands", RGB)),
        "optim_wrapper.paramwise_cfg": paramwise,
        "custom_hooks": [*plain(cfg.get("custom_hooks") or []), {"type": "BackboneHook", "source": str(found.path)}],
    }


def _normalisation(
    mean: Sequence[float], std: Sequence[float], old: Sequence[str], new: Sequence[str]
) -> dict[str, Any]:
    return {f"{_INPUT}.mean": per_band(mean, old, new), f"{_INPUT}.std": per_band(std, old, new)}


def _choose_bands(split: Split, asked: Sequence[str] | None) -> tuple[str, ...]:
    """By default those that a sample of the files all have. A single band is read as RGB, which serves photos too."""
    paths = list(dict.fromkeys(split.paths))
    if asked:
        has = describe(paths[0]).bands
        bands = tuple(has[place] for place in choose_bands(paths[0], has, asked))
        bands = bands if len(set(bands)) == len(asked) else tuple(asked)  # grey as colour, or colour as grey
    else:
        names = [describe(path).bands for path in paths[:: -(-len(paths) // _SAMPLED_FILES)]]
        bands = tuple(band for band in names[0] if all(band in each for each in names))
        colours = RGB if len(bands) < 2 or set(RGB) <= set(bands) else ()
        bands = (*colours, *(band for band in bands if band not in colours and len(bands) > 1))
    if len(bands) > MAX_INPUT_BANDS or len(set(bands)) < len(bands):
        raise UserError(
            f"{paths[0]}: {len(bands)} bands would be read, and a network takes up to {MAX_INPUT_BANDS} different "
            "ones. Choose them with --bands."
        )
    return bands
