"""SORA-DET, Table 4, row 4: Bi-FPN in place of PANet."""

from mmengine.config import read_base

with read_base():
    from ..sora_det_visdrone import *

model.neck.update(shallow=False)
