"""A narrow SORA-DET and a way to train it in seconds."""

import torch

from sora_det.models.build import build_network

WIDTHS = {"backbone": [8, 16, 16, 32, 32], "neck": [16, 16, 32, 32]}
ARCHITECTURE = {
    "backbone": {"type": "SORABackbone", "widths": WIDTHS["backbone"], "depth": 1},
    "neck": {"type": "SBFPN", "widths": WIDTHS["neck"], "depth": 1},
    "bbox_head": {"type": "DFLHead"},
}
NARROW = {
    **{f"model.{part}.widths": widths for part, widths in WIDTHS.items()},
    **{f"model.{part}.depth": 1 for part in WIDTHS},
    "model.size": 64,
    "train_dataloader.batch_size": 2,
    "optim_wrapper.images_per_step": 6,
}


def as_arguments(options):
    return ["--cfg-options", *(f"{key}={value}".replace(" ", "") for key, value in options.items())]


def narrow_network(classes=3, seed=0):
    """With batch-norm statistics and gains that are far from trivial."""
    torch.manual_seed(seed)
    return disturb(build_network(ARCHITECTURE, classes))


def disturb(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.3, 2)
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.3)
    return model
