"""YOLOv9-c on VisDrone with SORA-DET's recipe. The PGI branch runs in training only."""

from mmengine.config import read_base

with read_base():
    from .yolov9_s_visdrone import *

model.update(backbone=dict(scale="c"), neck=dict(scale="c"), auxiliary=dict(scale="c"))
