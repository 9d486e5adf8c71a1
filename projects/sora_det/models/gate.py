"""The gate: a small network that tells, from the pixels alone, where a detector's objects may be.

QueryDet (Yang et al., 2022) and ESOD (Liu et al., 2024) predict the same from their detector's own features. Our
backbone's first stage is already a seventh of the time, so the gate shares nothing, and suits any detector. It sees
about 100 px.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.layers import Conv, Residual, upsample

_EDGES = 24
_NOISE = 0.03  # keeps flat ground from being amplified without end


class Gate(nn.Module):
    """From uint8 `(B, bands, H, W)` to float `(B, H / 8, W / 8)` logits. 16 divides H and W.

    Its first filters answer only to contrast, and each answer is divided by what is usual on the ground nearby. So
    the ground's colour, the light and an even texture such as ripples matter little, also where they are new to it.
    """

    def __init__(self, bands: int = 3) -> None:
        super().__init__()
        self.edges = nn.Parameter(torch.empty(_EDGES, bands, 8, 8))
        if not self.edges.is_meta:  # where drawing normal numbers would import PyTorch's compiler, for a second
            nn.init.normal_(self.edges, std=1 / 16)
        self.offset = nn.Parameter(torch.zeros(_EDGES, 1, 1))
        self.fine = nn.Sequential(Conv(_EDGES, 32, 3, 2), Residual(Conv(32, 32, 3)))
        self.down, self.texture = Conv(32, 48, 3, 2), Conv(_EDGES, 48)
        self.coarse = nn.Sequential(Residual(Conv(48, 48, 3)), Conv(48, 32))
        self.mix = Conv(32, 32)
        self.logit = nn.Conv2d(32, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        filters = (self.edges - self.edges.mean((2, 3), keepdim=True)) / 64
        x = F.conv2d(F.pad(images, (2, 2, 2, 2), "replicate").float(), filters, stride=4)
        # A geometric mean over 48 px, which one object or edge hardly moves.
        texture = (F.avg_pool2d(x.detach().abs(), 4) + _NOISE).log()
        texture = F.avg_pool2d(texture, 3, 1, 1, count_include_pad=False)
        fine = self.fine(torch.addcmul(self.offset, x, upsample((-texture).exp(), 4)).relu_())
        coarse = self.coarse(self.down(fine) + self.texture(texture))
        return self.logit(self.mix(fine + upsample(coarse)))[:, 0]
