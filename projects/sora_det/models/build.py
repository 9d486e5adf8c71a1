"""Building a network from its architecture: the plain data that a config's `model` and a weights file both hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from sora_det.models.backbones.gelan import SORABackbone, YOLOv9Backbone
from sora_det.models.detectors.network import Network
from sora_det.models.detectors.one_stage import OneStageNetwork
from sora_det.models.heads.dfl import DFLHead
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.task_aligned import TaskAlignedLoss
from sora_det.models.necks.pgi import PGI
from sora_det.models.necks.pyramid import SBFPN, YOLOv9Neck
from sora_det.models.recompute import recompute_blocks

PARTS: dict[str, type[nn.Module]] = {
    part.__name__: part
    for part in (SORABackbone, YOLOv9Backbone, SBFPN, YOLOv9Neck, PGI, DFLHead, PairListAssigner, TaskAlignedLoss)
}

_PROBE_SIDE = 128


def build_network(architecture: Mapping[str, Any], num_classes: int) -> Network:
    """A network with fresh weights. Raises TypeError or ValueError for an architecture that makes no sense.

    With an `rpn_head` it is an R-CNN. `with_cp` is MMDetection's name for activation checkpointing.
    """
    parts = dict(architecture)
    with_cp = parts.pop("with_cp", False)
    network = (_two_stage if "rpn_head" in parts else _one_stage)(num_classes, **parts)
    if with_cp:
        recompute_blocks(network)
    return network


def build_part(config: Mapping[str, Any], **defaults: Any) -> Any:
    """One module, named by `type`. A name that is not ours is looked up in MMDetection's and MMYOLO's registries."""
    arguments = dict(config)
    name = arguments.pop("type", None)
    if name not in PARTS:
        from sora_det.models.foreign import build_foreign

        return build_foreign(config)
    return PARTS[name](**{**defaults, **arguments})


def _one_stage(
    num_classes: int,
    backbone: Mapping[str, Any],
    neck: Mapping[str, Any],
    bbox_head: Mapping[str, Any],
    auxiliary: Mapping[str, Any] | None = None,
    auxiliary_weight: float = 0.25,
) -> OneStageNetwork:
    """Each of our parts learns its input widths from the part before it, unless its own entry gives them."""
    head_config = dict(bbox_head)
    assigner = build_part(head_config.pop("assigner", {"type": "PairListAssigner"}))
    criterion = build_part(head_config.pop("loss", {"type": "TaskAlignedLoss"}))

    trunk, pyramid = _features(backbone, neck)
    head = build_part({**head_config, "num_classes": num_classes}, **_describe_maps(trunk, pyramid))
    if not isinstance(head, DFLHead):
        raise ValueError(f"bbox_head is a {type(head).__name__}, and must be a DFLHead")
    side = side_head = None
    if auxiliary is not None:
        side = build_part(auxiliary, in_channels=_describe_maps(trunk)["in_channels"])
        side_head = DFLHead(num_classes, side.out_channels, side.strides)
    return OneStageNetwork(trunk, pyramid, head, assigner, criterion, side, side_head, auxiliary_weight)


def _two_stage(num_classes: int, backbone: Mapping[str, Any], neck: Mapping[str, Any], **heads: Any) -> Network:
    from sora_det.models.detectors.two_stage import TwoStageNetwork

    return TwoStageNetwork(num_classes, *_features(backbone, neck), **heads)


def _features(backbone: Mapping[str, Any], neck: Mapping[str, Any]) -> tuple[nn.Module, nn.Module]:
    trunk = build_part(backbone)
    if dict(neck).get("type") not in PARTS:
        return trunk, build_part(neck)
    maps = _describe_maps(trunk)
    if maps["strides"] is not None and maps["strides"][:4] != [4, 8, 16, 32]:
        raise ValueError(f"{neck['type']} needs maps at strides 4, 8, 16 and 32; the backbone's are {maps['strides']}")
    return trunk, build_part(neck, in_channels=maps["in_channels"])


def _describe_maps(*chain: Any) -> dict[str, Any]:
    """The widths and strides of what these parts make of an image. Ours state them; others have to be run."""
    if type(chain[-1]) in PARTS.values():
        return {"in_channels": chain[-1].out_channels, "strides": getattr(chain[-1], "strides", None)}
    parts, image = nn.Sequential(*chain), torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE)
    buffers = {name: value.to(image.device) for name, value in parts.named_buffers()}
    try:
        with torch.no_grad():
            maps = functional_call(parts.eval(), buffers, image)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"{type(chain[-1]).__name__} does not fit what comes before it: {error!r}") from error
    parts.train()
    if not isinstance(maps, list | tuple):
        raise ValueError(f"{type(chain[-1]).__name__} returns a {type(maps).__name__}, and must return a tuple of maps")
    return {"in_channels": [x.shape[1] for x in maps], "strides": [_PROBE_SIDE // x.shape[2] for x in maps]}
