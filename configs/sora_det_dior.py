"""SORA-DET on DIOR at its own 800 px. The paper does not use DIOR; the recipe is that for VisDrone."""

from mmengine.config import read_base

with read_base():
    from ._base_.dior import dior_classes, dior_data
    from .sora_det_visdrone import *

model.update(classes=dior_classes, size=800)
train_dataloader.dataset.update(dior_data)
val_dataloader.dataset.update(dior_data)
test_dataloader.dataset.update(data_root="data/DIOR", split="test")
