"""YOLOv9-TH-e on VisDrone with the paper's recipe: 1536 px, 65 epochs."""

from mmengine.config import read_base

with read_base():
    from .yolov9_th_s_visdrone import *

model.update(backbone=dict(scale="e"), neck=dict(scale="e"), auxiliary=dict(scale="e"))
# Activation checkpointing, to leave room on a 24 GiB GPU.
model.update(with_cp=True)
