"""YOLOv9-TH, Table 5, row 4: GCHG blocks in the backbone."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *

model.update(backbone=dict(deep_block="gchg"), auxiliary=dict(deep_block="gchg"))
