"""YOLOv8-x on VisDrone with SORA-DET's recipe: MMYOLO's backbone and neck under our form of its head."""

from mmengine.config import read_base

from sora_det.registry import DFLHead

with read_base():
    from .._base_.runtime import *

model.update(
    backbone=dict(type="mmyolo.YOLOv8CSPDarknet", last_stage_out_channels=512, deepen_factor=1.0, widen_factor=1.25),
    neck=dict(
        type="mmyolo.YOLOv8PAFPN",
        in_channels=[256, 512, 512],
        out_channels=[256, 512, 512],
        num_csp_blocks=3,
        deepen_factor=1.0,
        widen_factor=1.25,
    ),
    bbox_head=dict(type=DFLHead),
)
