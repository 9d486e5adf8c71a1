"""SORA-DET, Table 4, row 5: SB-FPN, which is SORA-DET itself."""

from mmengine.config import read_base

with read_base():
    from ..sora_det_visdrone import *
