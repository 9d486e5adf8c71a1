"""YOLOv5-x on VisDrone with SORA-DET's recipe: MMYOLO's backbone and neck under the anchor-free head."""

from mmengine.config import read_base

from sora_det.registry import DFLHead

with read_base():
    from .._base_.runtime import *

model.update(
    backbone=dict(type="mmyolo.YOLOv5CSPDarknet", deepen_factor=1.33, widen_factor=1.25),
    neck=dict(
        type="mmyolo.YOLOv5PAFPN",
        in_channels=[256, 512, 1024],
        out_channels=[256, 512, 1024],
        num_csp_blocks=3,
        deepen_factor=1.33,
        widen_factor=1.25,
    ),
    bbox_head=dict(type=DFLHead),
)
