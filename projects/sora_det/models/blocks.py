"""The convolutional blocks of YOLOv9, SORA-DET and YOLOv9-TH. Each keeps the spatial size."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sora_det.models.layers import Conv, Rep, Residual, dense


class PRepConvBlock(nn.Module):
    """SORA-DET's block: half of the hidden channels pass `depth` residual pairs of Rep 5x5 and Rep 7x7.

    The paper gives neither the 1x1 convolutions around them, nor the hidden width, nor the depth: those are ours.
    """

    def __init__(self, in_channels: int, out_channels: int, depth: int = 3) -> None:
        super().__init__()
        part = out_channels // 4
        self.enter = Conv(in_channels, 2 * part)
        self.units = nn.Sequential(*(Residual(Rep(part, 5, 3), Rep(part, 7, 3)) for _ in range(depth)))
        self.leave = Conv(2 * part, out_channels)
        self.skip = in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        worked, kept = self.enter(x).chunk(2, 1)
        y = self.leave(torch.cat([self.units(dense(worked)), kept], 1))
        return y + x if self.skip else y


class RepNCSP(nn.Module):
    """Two halves, of which one passes `depth` residual bottlenecks."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        half = channels // 2
        self.worked = Conv(channels, half)
        self.kept = Conv(channels, half)
        self.units = nn.Sequential(*(Residual(Rep(half, 3, 1), Conv(half, half, 3)) for _ in range(depth)))
        self.leave = Conv(2 * half, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(torch.cat([self.units(self.worked(x)), self.kept(x)], 1))


class ELAN(nn.Module):
    """YOLOv9's RepNCSPELAN4. With `depth` 0 it has no RepNCSP, and is ELAN1."""

    def __init__(self, in_channels: int, out_channels: int, hidden: int, depth: int) -> None:
        super().__init__()
        half = hidden // 2

        def branch() -> nn.Module:
            return nn.Sequential(RepNCSP(half, depth), Conv(half, half, 3)) if depth else Conv(half, half, 3)

        self.enter = Conv(in_channels, hidden)
        self.m1, self.m2 = branch(), branch()
        self.leave = Conv(hidden + 2 * half, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        both = self.enter(x)
        first = self.m1(dense(both[:, both.shape[1] // 2 :]))
        return self.leave(torch.cat([both, first, self.m2(first)], 1))


class Ghost(nn.Module):
    """Half of the output from a 3x3 convolution, and half from a cheap depthwise one of that."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.primary = Conv(in_channels, half, 3)
        self.cheap = Conv(half, half, 5, groups=half)

    def forward(self, x: Tensor) -> Tensor:
        x = self.primary(x)
        return torch.cat([x, self.cheap(x)], 1)


class HGBlock(nn.Module):
    """A chain of six layers whose outputs are all squeezed together; with `ghost`, of Ghost layers."""

    def __init__(self, in_channels: int, out_channels: int, hidden: int, ghost: bool = False) -> None:
        super().__init__()
        widths = [in_channels] + [hidden] * 5
        self.chain = nn.ModuleList(Ghost(width, hidden) if ghost else Conv(width, hidden, 3) for width in widths)
        self.squeeze = Conv(in_channels + 6 * hidden, out_channels // 2)
        self.leave = Conv(out_channels // 2, out_channels)
        self.skip = in_channels == out_channels

    def squeezed(self, x: Tensor) -> Tensor:
        maps = [x]
        for layer in self.chain:
            maps.append(layer(maps[-1]))
        return self.squeeze(torch.cat(maps, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = self.leave(self.squeezed(x))
        return y + x if self.skip else y


class GCHG(HGBlock):
    """YOLOv9-TH's block: a Ghost chain, whose shuffled result is joined to the input instead of added to it."""

    def __init__(self, in_channels: int, out_channels: int, hidden: int) -> None:
        super().__init__(in_channels, out_channels, hidden, ghost=True)
        self.leave = Conv(out_channels // 2 + in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Shuffling with the channels last keeps that memory layout.
        shuffled = self.squeezed(x).permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
        return self.leave(torch.cat([shuffled.permute(0, 3, 1, 2), x], 1))
