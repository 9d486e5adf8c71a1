"""Untrained YOLOv9 weights for both sides, which give as many boxes as trained ones would.

Fresh weights find nothing or everything, and either would skew NMS, merging and drawing. So their batch norms are set
on the images, and their class scores are moved until a chosen number of cells pass the threshold.
"""

from __future__ import annotations

import math
from pathlib import Path

import torch

from sora_det.geometry.resize import Shape, to_canvas
from sora_det.media.images import read_image
from sora_det.models.build import build_network
from sora_det.weights.files import save_weights
from sora_det.weights.spec import ModelSpec, Preprocessing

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


def make_weights(
    folder: Path,
    scale: str,
    frames: list[str],
    classes: tuple[str, ...],
    shape: Shape = (384, 640),
    *,
    cells: int = 60,
    faint: int | None = None,
    small_boxes: bool = True,
) -> None:
    """Write `ours.safetensors` and `theirs.pt`, calibrated on up to four `frames` at this `shape`."""
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    pictures = [read_image(path) for path in frames[:: max(len(frames) // 4, 1)][:4]]
    images = torch.from_numpy(to_canvas(pictures, shape)).permute(0, 3, 1, 2)
    parts = {"backbone": {"type": "YOLOv9Backbone", "scale": scale}, "neck": {"type": "YOLOv9Neck", "scale": scale}}
    spec = ModelSpec({**parts, "bbox_head": {"type": "DFLHead"}}, classes, Preprocessing(max(shape)))
    ours = build_network(spec.architecture, len(classes))
    calibrate(ours, ours.head.cls, images, cells, faint)
    theirs = DetectionModel(f"yolov9{scale}.yaml", nc=len(classes), verbose=False)
    theirs.names = dict(enumerate(classes))
    calibrate(theirs, theirs.model[-1].cv3, images / 255, cells, faint)
    if small_boxes:
        shrink_boxes(ours.head.box)
        shrink_boxes(theirs.model[-1].cv2)
    save_weights(folder / "ours.safetensors", spec, ours.state_dict())
    torch.save({"model": theirs, "train_args": {}}, folder / "theirs.pt")


def _logit(score: float) -> float:
    return math.log(score / (1 - score))
