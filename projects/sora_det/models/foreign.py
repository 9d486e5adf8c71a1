"""Parts that come from MMDetection, MMYOLO or a user's own module. Only these pay for importing mmdet.

Their description may come from a stranger's weights file. mmengine imports and calls any dotted name, mmcv
evaluates the name of an NMS, and some registered classes load configs or checkpoints. So a description is checked
whole before anything sees it: every name must be that of a registered layer, and all other text a bare word.
The user's own config is a program anyway, and is not checked.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from mmcv.cnn import ConvModule
from mmengine import ConfigDict, DefaultScope
from torch import nn

from sora_det.compat.repairs import restore_find_loader
from sora_det.models.layers import Conv
from sora_det.models.meta_device import on_default_device, only_parameters_on_meta
from sora_det.models.own_parts import LOADING_KEYS, VARIABLE, import_own_parts

_UPSTREAM = ("mmcv.", "mmdet.", "mmengine.", "mmyolo.")
# The modules of the pinned releases whose classes read no file and evaluate nothing, given none of LOADING_KEYS.
_LAYERS = (
    "mmcv.cnn.bricks.",
    "mmcv.ops.",
    *(f"mmdet.models.{name}." for name in ("backbones", "necks", "layers", "losses", "roi_heads")),
    "mmdet.models.dense_heads.rpn_head",
    *(f"mmdet.models.task_modules.{name}." for name in ("assigners", "coders", "prior_generators", "samplers")),
    *(f"mmyolo.models.{name}." for name in ("backbones", "necks", "layers", "plugins")),
)
# Under these keys, `type` goes to eval or getattr instead of a registry.
_OPERATORS = {"nms": "nms", "roi_layer": "RoIAlign"}
_WORD = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
_MAX_DEPTH = 16


def build_foreign(config: Mapping[str, Any], *, trusted: bool = False) -> nn.Module:
    """The module that `type` names, with or without "mmdet." or "mmyolo." before it. Raises ValueError if unsafe."""
    if not trusted:
        check_description(config)
    arguments = ConfigDict(config)
    name = arguments.pop("type", None)
    if trusted and isinstance(name, type):
        scope, part = "mmyolo" if name.__module__.startswith("mmyolo.") else "mmdet", name
    else:
        scope, part = _look_up(name, trusted)[0]
    if not issubclass(part, nn.Module):
        raise ValueError(f"{part.__name__} is not a network part")
    try:
        with DefaultScope.overwrite_default_scope(scope), only_parameters_on_meta():
            module = part(**arguments)
    except (AssertionError, AttributeError, NotImplementedError) as error:  # how upstream rejects its arguments
        raise ValueError(f"{part.__name__} rejects its arguments: {error!r}") from error
    _use_our_convolutions(module)
    return on_default_device(module)


def check_description(value: Any, path: tuple[str, ...] = ()) -> None:
    """Raise ValueError unless `value` holds only numbers, bare words and the names of registered layers."""
    where = ".".join(path)
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"{where} is nested too deeply")
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key == "type" and path and path[-1] in _OPERATORS:
                if item != _OPERATORS[path[-1]]:
                    raise ValueError(f"{where}.type is {item!r}; only {_OPERATORS[path[-1]]!r} is supported")
            elif key == "type":
                _look_up(item)
            elif key in LOADING_KEYS:
                if item is not None:
                    raise ValueError(f"a weights file may not set {key}")
            else:
                check_description(key, path)
                check_description(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            check_description(item, (*path, str(index)))
    elif isinstance(value, str):
        # A list of pairs can stand in for a dict, so the keys that matter may not appear as values either.
        if not _WORD.fullmatch(value) or value in ("type", *LOADING_KEYS):
            raise ValueError(f"{value!r} is not allowed in an architecture, whose text must be bare words")
    elif not isinstance(value, int | float | None):
        raise ValueError(f"{where} is a {type(value).__name__}, and an architecture is plain data")


def _look_up(name: Any, trusted: bool = False) -> list[tuple[str, type]]:
    """Every class that a registry might give for `name`, with its scope; MMYOLO's only if asked for or needed."""
    restore_find_loader()
    import_own_parts()
    prefix, _, bare = str(name).rpartition(".")
    for scope in ("mmdet", "mmyolo"):
        if prefix not in ("", scope):
            continue
        registries = import_module(f"{scope}.registry")
        found = []
        for registry in (registries.MODELS, registries.MODELS.parent, registries.TASK_UTILS):
            registry.import_from_location()
            found += [(scope, registry.module_dict[bare])] if bare in registry.module_dict else []
        modules = [part.__module__ for _, part in found]
        if not trusted and any(each.startswith(_UPSTREAM) and not each.startswith(_LAYERS) for each in modules):
            raise ValueError(f"{name} is not a backbone, neck, layer or R-CNN part, so an architecture may not name it")
        if found and isinstance(name, str):
            return found
    if trusted and prefix and (part := import_module("mmdet.registry").MODELS.get(name)):  # as mmpretrain.ConvNeXt
        return [("mmdet", part)]
    raise ValueError(f"no part is registered as {name!r}; if it is your own, set {VARIABLE} to its Python file")


def _use_our_convolutions(module: nn.Module) -> None:
    """Swap each ConvModule that equals our `Conv` for one, which has the same weights' names and faster kernels."""
    for name, child in module.named_children():
        if type(child) is not ConvModule:
            _use_our_convolutions(child)
            continue
        theirs: list[Any] = list(child.children())
        if child.order == ("conv", "norm", "act") and [*map(type, theirs)] == [nn.Conv2d, nn.BatchNorm2d, nn.SiLU]:
            conv, norm, _ = theirs
            ours = Conv(conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0], conv.groups)
            same = (conv.extra_repr(), norm.extra_repr()) == (ours.conv.extra_repr(), ours.bn.extra_repr())
            if same and all(parameter.requires_grad for parameter in child.parameters()):
                setattr(module, name, ours.train(child.training))
