"""YOLOv9-s on VisDrone with SORA-DET's recipe. The PGI branch runs in training only."""

from mmengine.config import read_base

from sora_det.registry import PGI, DFLHead, YOLOv9Backbone, YOLOv9Neck

with read_base():
    from ._base_.runtime import *

model.update(
    backbone=dict(type=YOLOv9Backbone, scale="s"),
    neck=dict(type=YOLOv9Neck, scale="s"),
    bbox_head=dict(type=DFLHead),
    auxiliary=dict(type=PGI, scale="s"),
    auxiliary_weight=0.25,
)
