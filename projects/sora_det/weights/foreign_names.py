"""Other projects' names for the weights of our networks."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from sora_det.models.heads.dfl import BINS

_NUMBERED = re.compile(r"(?:model\.)*(\d{1,3})\.(.+)")
_BOX_GROUPS = 4
_MAX_BOX_WIDTH = 1024


def _stages(owner: str) -> list[str]:
    later = (f"{owner}.{kind}.{stage}" for stage in range(1, 5) for kind in ("downs", "blocks"))
    return [f"{owner}.downs.0", *later]


def _composite(owner: str, count: int) -> list[str]:
    return [f"{owner}.composite.project.{index}" for index in range(count)]


def _nodes(owner: str, count: int) -> list[str]:
    order = ("s5.sppelan", "m4.elan", "m3.elan", "d4", "o4.elan", "d5", "o5.elan")
    return [f"{owner}.nodes.{node}" for node in order[:count]]


_ONE = _stages("backbone.stages")
_TWO = [*_ONE, *_composite("backbone", 5), *_stages("backbone.second")]
_NECK, _SIDE_NECK = _nodes("neck", 7), _nodes("auxiliary.neck", 3)
# Ultralytics and the YOLOv9 repository number their layers. Those with weights come in these orders, and their count
# tells the orders apart: s, m and c without PGI; s with it; m and c with it; e without; e with.
_ORDERS = {
    len(order) + 1: [*order, "head"]
    for order in (
        _ONE + _NECK,
        _ONE + _NECK + _SIDE_NECK,
        _ONE + _NECK + _composite("auxiliary", 3) + _stages("auxiliary.stages"),
        _TWO + _NECK,
        _TWO + _SIDE_NECK + _NECK,
    )
}

# Replacements at the start of a name within a layer, applied in turn.
_BLOCK = (
    ("cv1", "enter"),
    ("cv2", "m1"),
    ("cv3", "m2"),
    ("cv[45]", "leave"),
    (r"(m.\.0)\.cv1", r"\1.worked"),
    (r"(m.\.0)\.cv2", r"\1.kept"),
    (r"(m.\.0)\.cv3", r"\1.leave"),
    (r"(m.\.0)\.m\.(\d+)\.cv1\.conv1", r"\1.units.\2.0.big"),
    (r"(m.\.0)\.m\.(\d+)\.cv1\.conv2", r"\1.units.\2.0.small"),
    (r"(m.\.0)\.m\.(\d+)\.cv2", r"\1.units.\2.1"),
)
_DOWN = (("cv1", "strided"), ("cv2", "pooled"))
_HEAD = {"cv2": "head.box", "cv3": "head.cls"}
_TWO_HEADS = {"cv2": "auxiliary_head.box", "cv3": "auxiliary_head.cls", "cv4": "head.box", "cv5": "head.cls"}


def to_our_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames YOLOv9's and torchvision's ResNet's tensors. Ours, MMDetection's and MMYOLO's need no change."""
    if "conv1.weight" in state and "layer1.0.conv1.weight" in state:
        return {f"backbone.{name}": value for name, value in state.items()}
    layers: dict[int, dict[str, Tensor]] = {}
    for name, value in state.items():
        if match := _NUMBERED.fullmatch(name):
            layers.setdefault(int(match[1]), {})[match[2]] = value
    if len(layers) not in _ORDERS:
        return dict(state)
    renamed: dict[str, Tensor] = {}
    for node, number in zip(_ORDERS[len(layers)], sorted(layers), strict=True):
        if node == "head":
            renamed |= _head(layers[number])
        else:
            renamed |= {f"{node}.{_within(node, name)}": value for name, value in layers[number].items()}
    return renamed


def _within(node: str, name: str) -> str:
    if ".project." in node:
        return name.removeprefix("conv.")
    for theirs, ours in _DOWN if re.search(r"\.d(owns\.)?\d$", node) else _BLOCK:
        name = re.sub(f"^{theirs}", ours, name)
    return name


def _head(layer: Mapping[str, Tensor]) -> dict[str, Tensor]:
    branches = _TWO_HEADS if any(name.startswith("cv5.") for name in layer) else _HEAD
    renamed = {}
    for name, value in layer.items():
        branch, _, rest = name.partition(".")
        if branch in branches:
            renamed[f"{branches[branch]}.{rest}"] = value
    # The YOLOv9 repository splits the box branch's last two convolutions into groups: a block-diagonal dense kernel.
    for name in [name for name in renamed if re.fullmatch(r".*box\.\d\.1\.conv\.weight", name)]:
        kernel, last = renamed[name], name.replace(".1.conv.weight", ".2.weight")
        if kernel.shape[2:] == (3, 3) and len(kernel) == _BOX_GROUPS * kernel.shape[1] <= _MAX_BOX_WIDTH:
            renamed[name] = _dense(kernel)
            if last in renamed and renamed[last].shape == (4 * BINS, kernel.shape[1], 1, 1):
                renamed[last] = _dense(renamed[last])
    return renamed


def _dense(kernel: Tensor) -> Tensor:
    blocks = (block.flatten(1) for block in kernel.chunk(_BOX_GROUPS))
    return torch.block_diag(*blocks).unflatten(1, (-1, *kernel.shape[2:]))
