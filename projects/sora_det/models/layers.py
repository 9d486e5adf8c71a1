"""Convolutions, downsampling and pooling that all our networks share (Wang, Yeh and Liao, "YOLOv9", 2024)."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.convolution import convolve


def silu(x: Tensor) -> Tensor:
    """SiLU of a map that nothing else reads."""
    if not x.requires_grad:
        return F.silu(x, inplace=True)
    y = F.silu(x)
    if y.is_cpu:  # the gradient often arrives as a slice of a concatenation's
        y.register_hook(dense)
    return y


def dense(x: Tensor) -> Tensor:
    """A slice of channels as a map of its own, on a CPU, whose kernels are not vectorised over narrow slices."""
    return x.contiguous(memory_format=torch.channels_last) if x.is_cpu else x


class Conv(nn.Module):
    """Convolution, batch norm, SiLU. Keeps the spatial size, divided by the stride."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, groups: int = 1, act: bool = True
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(convolve(self.conv, x) if self.training else self.conv(x))
        return silu(x) if self.act else x


class Rep(nn.Module):
    """SiLU of the sum of two normalised convolutions, which `fuse` merges into the larger one.

    Kernels 3 and 1 make YOLOv9's RepConv; 5 or 7, and 3, make SORA-DET's Rep.
    """

    def __init__(self, channels: int, big: int, small: int) -> None:
        super().__init__()
        self.big = Conv(channels, channels, big, act=False)
        self.small = Conv(channels, channels, small, act=False)

    def forward(self, x: Tensor) -> Tensor:
        return silu(self.big(x) + self.small(x))


class Residual(nn.Sequential):
    """x plus what the layers make of x."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class AConv(nn.Module):
    """Halves the size: a 2x2 blur, then a strided convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.strided = Conv(in_channels, out_channels, 3, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.strided(F.avg_pool2d(x, 2, 1))


class ADown(nn.Module):
    """Halves the size: after a 2x2 blur, half the channels take a strided convolution and half a max pool."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.strided = Conv(in_channels // 2, out_channels // 2, 3, 2)
        self.pooled = Conv(in_channels // 2, out_channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        a, b = F.avg_pool2d(x, 2, 1).chunk(2, 1)
        return torch.cat([self.strided(dense(a)), self.pooled(F.max_pool2d(dense(b), 3, 2, 1))], 1)


class SPPELAN(nn.Module):
    """Context at four scales, from three max pools in a row."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.enter = Conv(in_channels, out_channels // 2)
        self.leave = Conv(4 * (out_channels // 2), out_channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.enter(x)]
        for _ in range(3):
            maps.append(F.max_pool2d(maps[-1], 5, 1, 2))
        return self.leave(torch.cat(maps, 1))


def upsample(x: Tensor, factor: int = 2) -> Tensor:
    """Nearest-neighbour enlargement."""
    if factor == 1:
        return x
    # Copying values needs no precision, yet CUDA's autocast would widen it to float32.
    with torch.autocast(x.device.type, enabled=False) if x.is_cuda else nullcontext():
        return F.interpolate(x, scale_factor=factor)
