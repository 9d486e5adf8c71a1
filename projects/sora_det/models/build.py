"""Building a network from its architecture: the plain data that a config's `model` and a weights file both hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from sora_det.models.assigner import PairListAssigner
from sora_det.models.backbones import SORABackbone, YOLOv9Backbone
from sora_det.models.head import DFLHead
from sora_det.models.loss import TaskAlignedLoss
from sora_det.models.necks import SBFPN, YOLOv9Neck
from sora_det.models.network import Network, OneStageNetwork
from sora_det.models.pgi import PGI

PARTS: dict[str, type[nn.Module]] = {
    part.__name__: part
    for part in (SORABackbone, YOLOv9Backbone, SBFPN, YOLOv9Neck, PGI, DFLHead, PairListAssigner, TaskAlignedLoss)
}


def build_network(architecture: Mapping[str, Any], num_classes: int) -> Network:
    """A network with fresh weights. Raises TypeError or ValueError for an architecture that makes no sense."""
    return _one_stage(num_classes, **architecture)


def build_part(config: Mapping[str, Any], **defaults: Any) -> Any:
    """One module, named by `type`. A name that is not ours is looked up among MMDetection's and MMYOLO's."""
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

    def after(part: nn.Module, *also: str) -> dict[str, Any]:
        offered = {"in_channels": "out_channels", **{name: name for name in also}}
        return {name: getattr(part, source) for name, source in offered.items() if hasattr(part, source)}

    trunk = build_part(backbone)
    pyramid = build_part(neck, **after(trunk))
    head = build_part({**head_config, "num_classes": num_classes}, **after(pyramid, "strides"))
    side = side_head = None
    if auxiliary is not None:
        side = build_part(auxiliary, **after(trunk))
        side_head = DFLHead(num_classes, **after(side, "strides"))
    return OneStageNetwork(trunk, pyramid, head, assigner, criterion, side, side_head, auxiliary_weight)
