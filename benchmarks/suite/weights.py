"""Untrained YOLOv9-s weights for both sides, which give as many boxes as trained ones would.

Fresh weights find nothing or everything, and either would skew NMS, merging and drawing. So their batch norms are set
on the images, and their class scores are moved until a chosen number of cells pass the threshold.
"""

from __future__ import annotations

import math
from itertools import islice
from pathlib import Path

import msgspec
import torch

from sora_det.datasets.dataset import open_dataset
from sora_det.deploy.calibration import calibration_crops, record
from sora_det.geometry.resize import fitted_shape, to_canvas
from sora_det.media.images import read_image
from sora_det.models.build import build_network
from sora_det.models.fusion import fuse
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.quantisation import Quantisation
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale

CONF = 0.25
FAINT_CONF = 0.001


def calibrate(
    network: torch.nn.Module, branches: torch.nn.ModuleList, images: torch.Tensor, cells: int, faint: int | None
) -> None:
    """Per image, `cells` cells pass `CONF` and `faint` (cell, class) pairs `FAINT_CONF`, in the class `branches`."""
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
            # Fresh layers amplify any change, and the number of boxes would swing. Mostly linear ones do not.
            norm.weight.data.fill_(0.3)
            norm.bias.data.fill_(1.0)
    levels = []
    with torch.no_grad():
        for branch in branches:
            branch[-1].bias.zero_()
            branch[-1].weight.mul_(8)
        hooks = [branch.register_forward_hook(lambda *call: levels.append(call[2].flatten(2))) for branch in branches]
        network.train()(images)
        logits, gain = torch.cat(levels, 2), 1.0
        cut = logits.amax(1).flatten().topk(max(cells * len(images), 1)).values[-1]
        if faint:
            gain = (_logit(CONF) - _logit(FAINT_CONF)) / (cut - logits.flatten().topk(faint * len(images)).values[-1])
        for branch, hook in zip(branches, hooks, strict=True):
            branch[-1].weight.mul_(gain)
            branch[-1].bias += _logit(CONF) - gain * cut
            hook.remove()
    network.eval()


def shrink_boxes(branches: torch.nn.ModuleList) -> None:
    """Fresh box branches span 15 cells. Make that about three."""
    for branch in branches:
        branch[-1].bias.data = -0.5 * torch.arange(16.0).repeat(4)


def ours(data: Path, size: int, *, cells: int, faint: int, small_boxes: bool) -> None:
    """An input: `ours.safetensors`, calibrated on this data at this size."""
    classes, images, side = _sample(data, size)
    parts = {"backbone": {"type": "YOLOv9Backbone", "scale": "s"}, "neck": {"type": "YOLOv9Neck", "scale": "s"}}
    # Images that are seen at their own size stand for chips, so a larger one is searched at full resolution.
    preprocessing = Preprocessing(size, scale=Scale(frames=side != size, zoom=size / side))
    spec = ModelSpec({**parts, "bbox_head": {"type": "DFLHead"}}, classes, preprocessing)
    network = build_network(spec.architecture, len(classes))
    calibrate(network, network.head.cls, images, cells, faint)
    if small_boxes:
        shrink_boxes(network.head.box)
    save_weights(Path("ours.safetensors"), spec, network.state_dict())


def calibrated(weights: Path, data: Path) -> None:
    """An input: `ours.safetensors`, with INT8 on by default. Untrained weights have no AP to validate it by."""
    plain = load_weights(weights)
    crops = islice(calibration_crops(open_dataset(data).split("val"), plain.spec.preprocessing), 4)
    spec = msgspec.structs.replace(plain.spec, int8=Quantisation(enabled=True))
    save_weights(Path("ours.safetensors"), spec, {**plain.state, **record(fuse(plain.build()), crops).tensors()})


def theirs(data: Path, size: int, *, cells: int, faint: int, small_boxes: bool) -> None:
    """An input: `theirs.pt`, likewise."""
    from ultralytics.nn.tasks import DetectionModel

    classes, images, _ = _sample(data, size)
    network = DetectionModel("yolov9s.yaml", nc=len(classes), verbose=False)
    network.names = dict(enumerate(classes))
    calibrate(network, network.model[-1].cv3, images / 255, cells, faint)
    if small_boxes:
        shrink_boxes(network.model[-1].cv2)
    torch.save({"model": network, "train_args": {}}, "theirs.pt")


def _sample(data: Path, size: int) -> tuple[tuple[str, ...], torch.Tensor, int]:
    """The classes, two images as a batch, and their long side before resizing. Seeds the weights to come."""
    torch.manual_seed(0)
    split = open_dataset(data).split("val")
    pictures = [read_image(path) for path in split.paths[:2]]
    images = torch.from_numpy(to_canvas(pictures, fitted_shape(pictures[0].shape[:2], size))).permute(0, 3, 1, 2)
    return split.classes, images, max(pictures[0].shape[:2])


def _logit(score: float) -> float:
    return math.log(score / (1 - score))
