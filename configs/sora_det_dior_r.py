"""SORA-DET on DIOR-R, which is DIOR with the labels in `Annotations/Oriented Bounding Boxes`."""

from mmengine.config import read_base

with read_base():
    from ._base_.oriented import oriented_head
    from .sora_det_dior import *

model.update(bbox_head=oriented_head, nms_iou=0.5)
train_dataloader.dataset.update(options=dict(oriented=True), augmentation=dict(rotate=180))
val_dataloader.dataset.update(options=dict(oriented=True))
test_dataloader.dataset.update(options=dict(oriented=True))
