"""Building the optimiser and its wrapper, with as few parameter groups as the settings allow."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import Tensor, nn

from sora_det.common.errors import UserError
from sora_det.engine.optim.muon import INNER, Muon, inner_kernels
from sora_det.engine.parallel import unwrap
from sora_det.engine.settings import type_name

_ROLES = ("weights", "norms", "biases", INNER)
_DECAY_KEYS = {"norms": {"norm_decay_mult", "flat_decay_mult"}, "biases": {"bias_decay_mult", "flat_decay_mult"}}
_PARAMWISE_KEYS = (
    *("custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult", "flat_decay_mult"),
    *("dcn_offset_lr_mult", "bypass_duplicate"),
)

logger = logging.getLogger("sora_det")


class GroupingConstructor:
    """Builds the wrapper around three groups: weights, which decay; norm weights; and biases. `Muon` gets a fourth.

    `paramwise_cfg` is mmengine's, and splits these groups further. mmengine's own constructor makes a group per
    tensor, which defeats the fused optimisers. Its `OptimWrapper` and `AmpOptimWrapper` become a
    `SummingOptimWrapper` that steps as they would.
    """

    def __init__(self, optim_wrapper_cfg: Mapping[str, Any], paramwise_cfg: Mapping[str, Any] | None = None) -> None:
        self.config, self.paramwise = dict(optim_wrapper_cfg), dict(paramwise_cfg or {})
        if unknown := set(self.paramwise) - set(_PARAMWISE_KEYS):
            raise UserError(f"paramwise_cfg has no {unknown.pop()}. Choose from: {', '.join(_PARAMWISE_KEYS)}.")

    def __call__(self, model: nn.Module) -> OptimWrapper:
        config, model, kind = dict(self.config), unwrap(model), type_name(self.config) or "OptimWrapper"
        stock = kind in ("OptimWrapper", "AmpOptimWrapper")
        # Written in place of our wrapper, and not merged into it, it keeps none of the recipe's settings.
        alone = stock and "images_per_step" not in config
        if alone:
            config = {"accumulative_counts": 1, "max_norm": None, **config}
        if stock:
            precision = "float32" if kind == "OptimWrapper" else _half(next(model.parameters()).device)
            precision = str(config.pop("dtype", None) or config.get("precision") or precision).removeprefix("torch.")
            config |= {"type": "SummingOptimWrapper", "precision": precision}
        if "clip_grad" in config:
            config["max_norm"] = None
        try:
            optimizer = _build_optimizer(self._groups(model, decay_all=alone), **config["optimizer"])
            return OPTIM_WRAPPERS.build({**config, "optimizer": optimizer})
        except (TypeError, ValueError) as error:
            raise UserError(f"optim_wrapper cannot be built ({error}). Correct the config or its options.") from error

    def _groups(self, model: nn.Module, *, decay_all: bool) -> list[dict[str, Any]]:
        """Those at the optimiser's own rate come first, since the log shows the first one's."""
        optimizer = _optimizer_class(self.config["optimizer"]["type"])
        inner = inner_kernels(model) if issubclass(optimizer, Muon) else set()
        multipliers = _multipliers(model, self.paramwise) if self.paramwise else {}
        groups = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                role = "weights" if parameter.ndim > 1 else "biases" if name.endswith("bias") else "norms"
                lr, decay = multipliers.get(parameter, (1, 1))
                if role in _DECAY_KEYS and not (decay_all or self._decays(role, decay)):
                    decay = 0
                groups[lr != 1, _ROLES.index(INNER if parameter in inner else role), lr, decay].append(parameter)
        return [
            {"params": groups[key], "role": _ROLES[key[1]], "lr_mult": key[2], "decay_mult": key[3]}
            for key in sorted(groups)
        ]

    def _decays(self, role: str, multiplier: float) -> bool:
        """Whether `paramwise_cfg` asks for the decay of norms or biases, which the recipe leaves out."""
        return any(self.paramwise.get(key) == multiplier for key in _DECAY_KEYS[role])


def _multipliers(model: nn.Module, paramwise: Mapping[str, Any]) -> dict[Tensor, tuple[float, float]]:
    """Each parameter's factors for the rate and the decay, by mmengine's rules, with the head named as in a config."""
    parts = getattr(model, "network", model).named_children()
    named = nn.ModuleDict({"bbox_head" if name == "head" else name: part for name, part in parts})
    names = [name for name, _ in named.named_parameters("network")]
    for key in paramwise.get("custom_keys", ()):
        if not any(key in name for name in names):
            logger.warning("paramwise_cfg: no parameter has %r in its name. The parts are %s.", key, ", ".join(named))
    groups: list[dict[str, Any]] = []
    units = {"optimizer": {"lr": 1.0, "weight_decay": 1.0}}
    DefaultOptimWrapperConstructor(units, dict(paramwise)).add_params(groups, named, "network")
    return {group["params"][0]: (group.get("lr", 1), group.get("weight_decay", 1)) for group in groups}


def _optimizer_class(kind: Any) -> Any:
    found = OPTIMIZERS.get(kind) if isinstance(kind, str) else kind
    if found is None:
        raise ValueError(f"there is no optimiser {kind!r}")
    return found


def _build_optimizer(groups: list[dict[str, Any]], type: Any, **arguments: Any) -> torch.optim.Optimizer:
    kind = _optimizer_class(type)
    if "fused" in signature(kind).parameters:
        arguments.setdefault("fused", True)
    optimizer = kind(groups, **arguments)
    for group in optimizer.param_groups:
        group["lr"] *= group["lr_mult"]
        if "weight_decay" in group:
            group["weight_decay"] *= group["decay_mult"]
    return optimizer


def _half(device: torch.device) -> str:
    """What PyTorch's autocast takes by default."""
    return "float16" if device.type == "cuda" else "bfloat16"
