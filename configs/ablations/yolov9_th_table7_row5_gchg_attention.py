"""YOLOv9-TH, Table 7, row 5: + GCHG and Adaptive-SimAM."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *

model.update(backbone=dict(deep_block="gchg"), auxiliary=dict(deep_block="gchg"))
model.neck.update(attention="adaptive_simam")
