"""The gate: a small network that tells, from the pixels alone, where a detector's objects may be.

QueryDet (Yang et al., 2022) and ESOD (Liu et al., 2024) predict the same from their detector's own features. Our
backbone's first stage is already a seventh of the time, so the gate shares nothing, and suits any detector. It sees
about 100 px, too little to judge by the kind of scene.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sora_det.models.layers import Conv, Residual, upsample


class Gate(nn.Module):
    """From uint8 `(B, bands, H, W)` to float `(B, H / 8, W / 8)` logits. 16 divides H and W."""

    def __init__(self, bands: int = 3) -> None:
        super().__init__()
        self.stem = Conv(bands, 16, 6, 4)
        self.stem.conv.padding = (1, 1)
        self.fine = nn.Sequential(Conv(16, 32, 3, 2), Residual(Conv(32, 32, 3)))
        self.coarse = nn.Sequential(Conv(32, 48, 3, 2), Residual(Conv(48, 48, 3)), Conv(48, 32))
        self.mix = Conv(32, 32)
        self.logit = nn.Conv2d(32, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(self.stem(images.to(torch.float32).sub_(114).div_(64)))
        return self.logit(self.mix(fine + upsample(self.coarse(fine))))[:, 0]
