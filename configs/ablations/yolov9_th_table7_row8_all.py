"""YOLOv9-TH, Table 7, row 8: all three, which is YOLOv9-TH-m."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *

model.update(backbone=dict(deep_block="gchg"), auxiliary=dict(deep_block="gchg"))
model.neck.update(attention="adaptive_simam")
model.neck.update(p2=True, transformers=["s5", "o2", "o3", "o4", "o5"])
