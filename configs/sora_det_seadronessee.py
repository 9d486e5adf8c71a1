"""SORA-DET on SeaDronesSee v2 with the paper's recipe: 1024 px, 70 epochs, from scratch."""

from mmengine.config import read_base

with read_base():
    from .sora_det_visdrone import *

model.update(classes=["swimmer", "boat", "jetski", "life_saving_appliances", "buoy"], size=1024)
train_cfg.update(max_epochs=70)
train_dataloader.dataset.update(data_root="data/SeaDronesSee")
val_dataloader.dataset.update(data_root="data/SeaDronesSee")
test_dataloader.dataset.update(data_root="data/SeaDronesSee")
