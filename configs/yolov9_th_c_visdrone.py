"""YOLOv9-TH-c on VisDrone with the paper's recipe: 1536 px, 65 epochs."""

from mmengine.config import read_base

with read_base():
    from .yolov9_th_s_visdrone import *

model.update(backbone=dict(scale="c"), neck=dict(scale="c"), auxiliary=dict(scale="c"))
# Activation checkpointing, to leave room on a 24 GiB GPU.
model.update(with_cp=True)
