"""YOLOv9-TH's recipe: 1536 px, batch 2, 65 epochs of Adam on a cosine, with MixUp and a wide random zoom."""

from mmengine.config import read_base
from torch.optim import Adam

with read_base():
    from .runtime import *

model.update(size=1536)
train_dataloader.update(batch_size=2, dataset=dict(augmentation=dict(close_mosaic=15, mixup=0.15, scale=(0.1, 1.9))))
train_cfg.update(max_epochs=65)
optim_wrapper.optimizer = dict(type=Adam, lr=3e-4, betas=(0.937, 0.999), weight_decay=5e-4)
default_hooks.param_scheduler.update(shape="cosine", final=0.12, warmup_epochs=2, warmup_bias_lr=0.0)
