"""`geometry.resize.resize` and the padding as tensor operations of fixed shape, which a CUDA graph can hold."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.geometry.resize import PAD_VALUE, Shape, area_taps, padded_shape


class DeviceResize(nn.Module):
    """uint8 `(B, H, W, bands)` images of shape `source` to a network's input. Values are within 1 of OpenCV's."""

    def __init__(self, source: Shape, target: Shape) -> None:
        super().__init__()
        taps = _area_taps if max(target) < max(source) else _linear_taps
        self.axes = nn.ModuleList(
            _Blend(axis, *taps(before, after))
            for axis, before, after in zip((1, 2), source, target, strict=True)
            if before != after
        )
        height, width = padded_shape(target)
        self.padding = (0, 0, 0, width - target[1], 0, height - target[0])

    def forward(self, images: Tensor) -> Tensor:
        for blend in self.axes:
            images = blend(images)
        if self.axes:
            images = images.round().to(torch.uint8)
        return F.pad(images, self.padding, value=PAD_VALUE).permute(0, 3, 1, 2)


class _Blend(nn.Module):
    """Each output row or column as a weighted sum of a few inputs. `sources` and `shares` are `(taps, outputs)`."""

    sources: Tensor
    shares: Tensor

    def __init__(self, axis: int, sources: np.ndarray, shares: np.ndarray) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("sources", torch.from_numpy(sources))
        self.register_buffer("shares", torch.from_numpy(shares).float().reshape(*shares.shape, *[1] * (3 - axis)))

    def forward(self, images: Tensor) -> Tensor:
        total = images.index_select(self.axis, self.sources[0]) * self.shares[0]
        for sources, shares in zip(self.sources[1:], self.shares[1:], strict=True):
            total.addcmul_(images.index_select(self.axis, sources), shares)
        return total


def _area_taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    sources, weights = area_taps(before, after)
    return sources, weights / weights.sum(0)


def _linear_taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    centres = ((np.arange(after) + 0.5) * before / after - 0.5).clip(0, before - 1)
    sources = centres.astype(np.int64) + np.arange(2)[:, None]
    return sources.clip(max=before - 1), 1 - np.abs(sources - centres)
