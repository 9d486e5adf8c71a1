"""YOLOv9-TH, Table 7, row 4: + the stride-4 head and transformers."""

from mmengine.config import read_base

with read_base():
    from .._base_.th_ablation import *

model.neck.update(p2=True, transformers=["s5", "o2", "o3", "o4", "o5"])
