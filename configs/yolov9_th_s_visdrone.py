"""YOLOv9-TH-s on VisDrone with the paper's recipe: 1536 px, 65 epochs.

The paper starts from YOLOv9's weights: give them with `--transfer`.
"""

from mmengine.config import read_base

from sora_det.registry import PGI, DFLHead, YOLOv9Backbone, YOLOv9Neck

with read_base():
    from ._base_.th_recipe import *

model.update(
    backbone=dict(type=YOLOv9Backbone, scale="s", deep_block="gchg"),
    neck=dict(
        type=YOLOv9Neck, scale="s", p2=True, attention="adaptive_simam", transformers=["s5", "o2", "o3", "o4", "o5"]
    ),
    bbox_head=dict(type=DFLHead),
    auxiliary=dict(type=PGI, scale="s", deep_block="gchg"),
    auxiliary_weight=0.25,
)
