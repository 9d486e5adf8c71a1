"""YOLOv9-TH, Table 6, row 3: + Adaptive-SimAM."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *

model.neck.update(attention="adaptive_simam")
