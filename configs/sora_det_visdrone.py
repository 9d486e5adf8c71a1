"""SORA-DET on VisDrone with the paper's recipe: 640 px, 150 epochs, from scratch."""

from mmengine.config import read_base

from sora_det.registry import SBFPN, DFLHead, PairListAssigner, SORABackbone, TaskAlignedLoss

with read_base():
    from ._base_.runtime import *

model.update(
    backbone=dict(type=SORABackbone, widths=(32, 64, 128, 192, 256), depth=3),
    neck=dict(type=SBFPN, widths=(96, 128, 192, 256), depth=3),
    bbox_head=dict(
        type=DFLHead,
        assigner=dict(type=PairListAssigner, topk=10, alpha=0.5, beta=6.0),
        loss=dict(type=TaskAlignedLoss, box_gain=7.5, class_gain=0.5, dfl_gain=1.5),
    ),
)
