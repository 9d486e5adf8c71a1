"""What YOLOv9-TH's ablations start from: plain YOLOv9-m, with YOLOv9-TH's recipe."""

from mmengine.config import read_base

from sora_det.registry import PGI, DFLHead, YOLOv9Backbone, YOLOv9Neck

with read_base():
    from .th_recipe import *

model.update(
    backbone=dict(type=YOLOv9Backbone, scale="m"),
    neck=dict(type=YOLOv9Neck, scale="m"),
    bbox_head=dict(type=DFLHead),
    auxiliary=dict(type=PGI, scale="m"),
    auxiliary_weight=0.25,
)
