"""SORA-DET, Table 4, row 1: YOLOv9-s, without PGI."""

from mmengine.config import read_base

with read_base():
    from ..yolov9_s_visdrone import *

model.update(auxiliary=None)
