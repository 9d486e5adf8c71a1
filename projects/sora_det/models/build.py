"""Building a network from its architecture: the plain data that a config's `model` and a weights file both hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.func import functional_call

from sora_det.models.backbones.gelan import SORABackbone, YOLOv9Backbone
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.models.detectors.network import Network
from sora_det.models.detectors.one_stage import OneStageNetwork
from sora_det.models.heads.dfl import DFLHead
from sora_det.models.heads.oriented import OrientedDFLHead
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.oriented import OrientedAssigner, OrientedLoss
from sora_det.models.losses.task_aligned import TaskAlignedLoss
from sora_det.models.necks.pgi import PGI
from sora_det.models.necks.pyramid import SBFPN, YOLOv9Neck
from sora_det.models.own_parts import LOADING_KEYS, registered
from sora_det.models.recompute import recompute_blocks

if TYPE_CHECKING:
    from sora_det.weights.spec import Preprocessing

PARTS: dict[str, type[nn.Module]] = {
    part.__name__: part
    for part in (
        *(SORABackbone, YOLOv9Backbone, TimmBackbone),
        *(SBFPN, YOLOv9Neck, PGI, DFLHead, PairListAssigner, TaskAlignedLoss),
        *(OrientedDFLHead, OrientedAssigner, OrientedLoss),
    )
}
"""Our parts by name. `sora_det.registry` puts them into MMDetection's registry."""

_ORIENTED_PARTS = {
    "DFLHead": "OrientedDFLHead",
    "PairListAssigner": "OrientedAssigner",
    "TaskAlignedLoss": "OrientedLoss",
}
_PROBE_SIDE = 128

Build = Callable[..., Any]


def build_network(
    architecture: Mapping[str, Any],
    num_classes: int,
    preprocessing: Preprocessing | None = None,
    *,
    trusted: bool = False,
) -> Network:
    """A network with fresh weights. Raises TypeError or ValueError for an architecture that makes no sense.

    Args:
        architecture: the parts, and three settings: `network` ("one_stage" or "two_stage"), `with_cp` (activation
            checkpointing), and `bgr` (the backbone takes the bands in reverse order).
        preprocessing: gives the bands, and the mean and deviation that the network applies. By default plain RGB.
        trusted: the architecture is from the user's own config, so it may name any class, path or `init_cfg`.
    """
    parts, kind = dict(architecture), network_kind(architecture)
    _, with_cp, bgr = (parts.pop(key, False) for key in ("network", "with_cp", "bgr"))
    if kind not in _NETWORKS:
        raise ValueError(f"network is {kind!r}; choose {' or '.join(_NETWORKS)}")
    bands, mean, std = 3, None, None
    if preprocessing is not None:
        bands, mean, std = len(preprocessing.bands), preprocessing.mean, preprocessing.std
    network = _NETWORKS[kind](partial(build_part, trusted=trusted), num_classes, bands, **parts)
    network.in_channels, network.bgr = bands, bool(bgr)
    network.set_normalisation(mean, std)
    if with_cp:
        recompute_blocks(network)
    return network


def network_kind(architecture: Mapping[str, Any]) -> str:
    """The `Network.kind` that an architecture builds. Weights of format version 1 do not state it."""
    return architecture.get("network", "two_stage" if "rpn_head" in architecture else "one_stage")


def oriented_architecture(architecture: Mapping[str, Any], oriented: bool = True) -> dict[str, Any]:
    """The architecture with the oriented head, assigner and loss in place of the upright ones, or the reverse."""
    if network_kind(architecture) != "one_stage" or "bbox_head" not in architecture:
        return dict(architecture)
    names = _ORIENTED_PARTS if oriented else {new: old for old, new in _ORIENTED_PARTS.items()}

    def convert(part: Any) -> Any:
        return {**part, "type": names[part["type"]]} if part and part.get("type") in names else part

    head = convert(architecture["bbox_head"])
    return {
        **architecture,
        "bbox_head": head | {key: convert(head[key]) for key in ("assigner", "loss") if key in head},
    }


def build_part(config: Mapping[str, Any], *, trusted: bool = False, **defaults: Any) -> Any:
    """One module, named by `type`. A name that is not ours is looked up in MMDetection's and MMYOLO's registries.

    Our parts get those `defaults` that they have an argument for.
    """
    arguments = dict(config)
    name = arguments.pop("type", None)
    if name in PARTS.values():
        name = name.__name__
    if name not in PARTS:
        from sora_det.models.foreign import build_foreign

        return build_foreign(config, trusted=trusted)
    if not trusted and (key := next((key for key in LOADING_KEYS if arguments.get(key)), None)):
        raise ValueError(f"a weights file may not set {key}")
    part, init_cfg = registered(PARTS[name]), arguments.pop("init_cfg", None)
    known = signature(PARTS[name]).parameters
    module = part(**{**{key: value for key, value in defaults.items() if key in known}, **arguments})
    if init_cfg:
        module.init_cfg = init_cfg
    return module


def _one_stage(
    build: Build,
    num_classes: int,
    bands: int,
    /,
    backbone: Mapping[str, Any],
    neck: Mapping[str, Any],
    bbox_head: Mapping[str, Any],
    auxiliary: Mapping[str, Any] | None = None,
    auxiliary_weight: float = 0.25,
) -> Network:
    """Each of our parts learns its input widths from the part before it, unless its own entry gives them."""
    head_config = dict(bbox_head)
    assigner_config, loss_config = head_config.pop("assigner", None), head_config.pop("loss", None)
    trunk, pyramid = _features(build, bands, backbone, neck)
    maps = _describe_maps(bands, trunk, pyramid)
    if head_config.get("type") not in PARTS:
        head_config = {**maps, **head_config}
    head = build({**head_config, "num_classes": num_classes}, **maps)
    if not isinstance(head, DFLHead):
        raise ValueError(f"bbox_head is a {type(head).__name__}, and must be a DFLHead")
    assigner = build(assigner_config or {"type": head.default_assigner})
    criterion = build(loss_config or {"type": head.default_loss})
    oriented = head.geometry == "oriented"
    if isinstance(assigner, OrientedAssigner) != oriented or isinstance(criterion, OrientedLoss) != oriented:
        raise ValueError("an OrientedDFLHead, an OrientedAssigner and an OrientedLoss go only with each other")
    side = side_head = None
    if auxiliary is not None:
        side = build(auxiliary, in_channels=_describe_maps(bands, trunk)["in_channels"], bands=bands)
        side_head = registered(OrientedDFLHead if oriented else DFLHead)(num_classes, side.out_channels, side.strides)
    return OneStageNetwork(trunk, pyramid, head, assigner, criterion, side, side_head, auxiliary_weight)


def _two_stage(
    build: Build, num_classes: int, bands: int, /, backbone: Mapping[str, Any], neck: Mapping[str, Any], **heads: Any
) -> Network:
    from sora_det.models.detectors.two_stage import TwoStageNetwork

    return TwoStageNetwork(build, num_classes, *_features(build, bands, backbone, neck), **heads)


_NETWORKS: dict[str, Callable[..., Network]] = {"one_stage": _one_stage, "two_stage": _two_stage}


def _features(
    build: Build, bands: int, backbone: Mapping[str, Any], neck: Mapping[str, Any]
) -> tuple[nn.Module, nn.Module]:
    backbone, name = dict(backbone), str(dict(backbone).get("type"))
    if bands != 3:  # another project's backbone need not have the argument while it gets RGB
        backbone.setdefault("input_channels" if name.startswith("mmyolo.") else "in_channels", bands)
    trunk = build(backbone)
    if dict(neck).get("type") not in PARTS:
        return trunk, build(neck)
    maps = _describe_maps(bands, trunk)
    if maps["strides"] is not None and list(maps["strides"][:4]) != [4, 8, 16, 32]:
        raise ValueError(f"{neck['type']} needs maps at strides 4, 8, 16 and 32; the backbone's are {maps['strides']}")
    return trunk, build(neck, in_channels=maps["in_channels"])


def _describe_maps(bands: int, *chain: Any) -> dict[str, Any]:
    """The widths and strides of what these parts make of an image. Ours state them; others have to be run."""
    if type(chain[-1]) in PARTS.values():
        return {"in_channels": chain[-1].out_channels, "strides": getattr(chain[-1], "strides", None)}
    parts, image = nn.Sequential(*chain), torch.zeros(1, bands, _PROBE_SIDE, _PROBE_SIDE)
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
