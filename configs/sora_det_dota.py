"""SORA-DET with oriented boxes on DOTA as it is shipped: training crops the whole images, and scoring tiles them."""

from mmengine.config import read_base

with read_base():
    from ._base_.oriented import oriented_head
    from .sora_det_fast import *

fit_to_data = None

model.update(
    # Those of DOTA-v1.0. The data's own replace them, so v1.5 and v2.0 need no other config.
    classes=[
        "plane",
        "baseball-diamond",
        "bridge",
        "ground-track-field",
        "small-vehicle",
        "large-vehicle",
        "ship",
        "tennis-court",
        "basketball-court",
        "storage-tank",
        "soccer-ball-field",
        "roundabout",
        "harbor",
        "swimming-pool",
        "helicopter",
    ],
    bbox_head=oriented_head,
    # Every image is seen at its own resolution, in tiles of this size: the test split does not state its GSDs.
    size=1024,
    preprocessing=dict(scale=dict(frames=False, zoom=1.0)),
    nms_iou=0.5,
    max_detections=2000,
)
train_dataloader.dataset.update(
    data_root="data/DOTA",
    # Mostly in one piece, since a quarter of a crop would cut every harbour and sports field.
    crops=dict(side=640, zoom=(0.5, 1.5), mosaic=0.25, turn=True, rotate=180, hsv=(0.015, 0.4, 0.3)),
)
val_dataloader.dataset.update(data_root="data/DOTA")
test_dataloader.dataset.update(data_root="data/DOTA")
train_cfg.update(max_epochs=36, val_interval=3)
