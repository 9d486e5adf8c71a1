"""YOLOv9-TH-s on DIOR with the paper's recipe, at 800 px."""

from mmengine.config import read_base

with read_base():
    from ._base_.dior import dior_classes, dior_data
    from .yolov9_th_s_visdrone import *

model.update(classes=dior_classes, size=800)
train_dataloader.dataset.update(dior_data)
val_dataloader.dataset.update(dior_data)
test_dataloader.dataset.update(data_root="data/DIOR", split="test")
