"""Backbones. Each turns `(B, bands, H, W)` into C2 to C5, at strides 4 to 32, whose widths are in `out_channels`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from sora_det.models.blocks import ELAN, GCHG, HGBlock, PRepConvBlock
from sora_det.models.layers import ADown, Conv, upsample
from sora_det.models.own_parts import registered
from sora_det.models.scales import ModelScale, get_scale

CHAIN_BLOCKS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "hg": HGBlock,
    "ghost_hg": partial(HGBlock, ghost=True),
    "gchg": GCHG,
}


class Stages(nn.Module):
    """Five stages, at strides 2 to 32, each a downsampling layer and then a block."""

    def __init__(self, downs: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.downs = nn.ModuleList(downs)
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, additions: Sequence[Tensor] = ()) -> list[Tensor]:
        """Every stage's output. `additions` join the last stages, between the downsampling and the block."""
        maps = []
        for stage, (down, block) in enumerate(zip(self.downs, self.blocks, strict=True), len(additions) - 5):
            x = down(x)
            x = block(x + additions[stage] if stage >= 0 else x)
            maps.append(x)
        return maps


class Composite(nn.Module):
    """YOLOv9's CBLinear and CBFuse: turns one backbone's maps into additions for the stages of another.

    Each map is projected to one part for its own stride and one for every finer stride.
    """

    def __init__(self, in_channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        self.project = nn.ModuleList(nn.Conv2d(c, sum(widths[: i + 1]), 1) for i, c in enumerate(in_channels))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        parts = [project(maps[i]).split(self.widths[: i + 1], 1) for i, project in enumerate(self.project)]
        additions = []
        for stage in range(len(parts)):
            # Summing from coarse to fine enlarges once per level, and touches the largest map only once.
            total = parts[-1][stage]
            for finer in reversed(parts[stage:-1]):
                total = upsample(total) + finer[stage]
            additions.append(total)
        return additions


class SORABackbone(nn.Module):
    """YOLOv9-s's backbone with PRepConvBlock and ADown.

    Args:
        widths: at strides 2 to 32; multiples of 4.
        depth: Rep pairs in each block.
        in_channels: the number of bands.
    """

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 192, 256), depth: int = 3, in_channels: int = 3) -> None:
        super().__init__()
        stem, c2, *deep = widths
        self.out_channels = (c2, *deep)
        self.stages = Stages(
            [Conv(in_channels, stem, 3, 2), Conv(stem, c2, 3, 2), *map(ADown, self.out_channels, deep)],
            [nn.Identity(), ELAN(c2, c2, c2, 0), *(registered(PRepConvBlock)(c, c, depth) for c in deep)],
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.stages(images)[1:])


def yolov9_stages(scale: ModelScale, deep_block: str, in_channels: int) -> Stages:
    if deep_block != "elan" and deep_block not in CHAIN_BLOCKS:
        raise ValueError(f"deep_block is {deep_block!r}; choose elan, {', '.join(CHAIN_BLOCKS)}")
    downs: list[nn.Module] = [Conv(in_channels, scale.stem[0], 3, 2), Conv(*scale.stem, 3, 2)]
    blocks: list[nn.Module] = [nn.Identity(), ELAN(*scale.stages[0], scale.first_depth)]
    for level, (width, out, hidden) in enumerate(scale.stages[1:]):
        downs.append(scale.down(scale.stages[level][1], width))
        if level and deep_block != "elan":
            blocks.append(CHAIN_BLOCKS[deep_block](width, out, scale.chains[level - 1]))
        else:
            blocks.append(ELAN(width, out, hidden, scale.depth))
    return Stages(downs, blocks)


class YOLOv9Backbone(nn.Module):
    """The backbone of YOLOv9 and YOLOv9-TH.

    Scale e has two. It returns the second's C2 to C5 and then the first's C3 to C5, which PGI reads.

    Args:
        scale: s, m, c or e.
        deep_block: the block of C4 and C5: elan (YOLOv9), gchg (YOLOv9-TH), hg or ghost_hg.
        in_channels: the number of bands.
    """

    def __init__(self, scale: str = "s", deep_block: str = "elan", in_channels: int = 3) -> None:
        super().__init__()
        sizes = get_scale(scale)
        self.out_channels = tuple(out for _, out, _ in sizes.stages)
        self.stages = yolov9_stages(sizes, deep_block, in_channels)
        self.second = None
        if sizes.two_backbones:
            widths = [sizes.stem[0], *(width for width, _, _ in sizes.stages)]
            self.composite = Composite([sizes.stem[0], *self.out_channels], widths)
            self.second = yolov9_stages(sizes, deep_block, in_channels)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.stages(images)
        if self.second is None:
            return tuple(maps[1:])
        return (*self.second(images, self.composite(maps))[1:], *maps[2:])
