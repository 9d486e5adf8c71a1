"""YOLOv9-TH, Table 6, row 1: YOLOv9-m."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *
