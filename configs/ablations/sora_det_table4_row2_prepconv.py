"""SORA-DET, Table 4, row 2: + PRepConvBlock."""

from mmengine.config import read_base

with read_base():
    from ..sora_det_visdrone import *

model.neck.update(p2=False, skips=False, shallow=False)
