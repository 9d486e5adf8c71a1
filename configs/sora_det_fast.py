"""Our recipe, for any data: the most accuracy for the time. docs/recipe.md says why each part is there."""

from mmengine.config import read_base

from sora_det.registry import Muon

with read_base():
    from .sora_det_visdrone import *

# `sora-det train` chooses the size, widens the crops and sets the batch, unless options give them. It trains the
# network of `--weights`, or without them on a CPU the narrow one. With `fit_to_data = None` this file alone decides.
fit_to_data = dict(
    object_pixels=(10, 24),
    map_crops=dict(turn=True, zoom=(0.8, 1.25), hsv=(0.015, 0.4, 0.3)),
    # A point is placed by eye, a few pixels off at random: its box would mostly teach that noise.
    point_head=dict(assigner=dict(topk=7, beta=2.0), loss=dict(box_gain=2.0, class_gain=2.0, dfl_gain=0.5)),
    full_rate_objects=100_000,
    # With few labels of classes that the weights know, samples look as in prediction, and little is allowed to move.
    few_labels=dict(
        objects=5000,
        rate=0.0002,
        crops=dict(side=320, mosaic=0, zoom=(0.85, 1.2), hsv=(0.01, 0.2, 0.2), rarity=0, on_objects=0.6),
    ),
    cpu_network=dict(
        backbone=dict(widths=(32, 64, 64, 128, 128), depth=1),
        neck=dict(widths=(64, 64, 128, 128), depth=1),
        bbox_head=dict(box_width=32),
    ),
)

model.update(size=992, bbox_head=dict(box_prior=0.5))
train_dataloader.update(
    batch_size=8,
    dataset=dict(augmentation=None, crops=dict(side=224, zoom=(0.6, 1.6), on_objects=0.8, rarity=0.5)),
)
train_cfg.update(max_epochs=None, default_minutes=30)
auto_scale_lr = dict(enable=False, base_batch_size=8)
optim_wrapper.update(images_per_step=1)
optim_wrapper.optimizer = dict(type=Muon, lr=0.004, weight_decay=0.05, inner_decay=0.1)
default_hooks.update(
    param_scheduler=dict(warmup_iterations=30, warmup_bias_lr=0, smooth=True, scale_decay=False),
    ema=dict(decay=0.997, power=0.75, norm_momentum=0.3),
)
