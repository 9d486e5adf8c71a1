"""The gate: a small network that tells, from the pixels alone, where a detector's objects may be.

QueryDet (Yang et al., 2022) and ESOD (Liu et al., 2024) predict the same from their detector's own features. Our
backbone's first stage is already a seventh of the time, so the gate shares nothing, and suits any detector. It sees
about 100 px, too little to judge by the kind of scene.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.layers import Conv, Residual, upsample

_NOISE = 0.05  # keeps flat ground from being amplified without end


class Gate(nn.Module):
    """From uint8 `(B, bands, H, W)` to float `(B, H / 8, W / 8)` logits. 16 divides H and W."""

    def __init__(self, bands: int = 3) -> None:
        super().__init__()
        self.stem = nn.Conv2d(bands, 24, 6, 4, 1, bias=False)
        self.fine = nn.Sequential(Conv(24, 32, 3, 2), Residual(Conv(32, 32, 3)))
        self.down = Conv(32, 48, 3, 2)
        self.ground = Conv(48, 48)
        self.coarse = nn.Sequential(Residual(Conv(48, 48, 3)), Conv(48, 32))
        self.mix = Conv(32, 32)
        self.logit = nn.Conv2d(32, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images.to(torch.float32).sub_(114).div_(64))
        mean = _local_mean(x)
        x = x - upsample(mean, 4)
        spread = (_local_mean(x * x) + _NOISE**2).sqrt()
        fine = self.fine(x * upsample(1 / spread, 4))
        coarse = self.coarse(self.down(fine) + self.ground(torch.cat([mean, spread.log()], 1)))
        return self.logit(self.mix(fine + upsample(coarse)))[:, 0]


def _local_mean(x: Tensor) -> Tensor:
    """Over 48 px, at a quarter of the resolution. It is a constant to training, which is then much faster."""
    return F.avg_pool2d(F.avg_pool2d(x.detach(), 4), 3, 1, 1, count_include_pad=False)
