"""YOLOv9-TH-m on DIOR with the paper's recipe, at 800 px."""

from mmengine.config import read_base

with read_base():
    from .yolov9_th_s_dior import *

model.update(backbone=dict(scale="m"), neck=dict(scale="m"), auxiliary=dict(scale="m"))
