"""SORA-DET, Table 4, row 3: + the stride-4 head, on PANet."""

from mmengine.config import read_base

with read_base():
    from ..sora_det_visdrone import *

model.neck.update(skips=False, shallow=False)
