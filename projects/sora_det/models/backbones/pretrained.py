"""Any of timm's networks as a backbone. Building one reads no file and downloads nothing."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.blocks import PRepConvBlock
from sora_det.models.layers import ADown, Conv, upsample
from sora_det.models.meta_device import on_default_device, only_parameters_on_meta
from sora_det.models.own_parts import registered

STRIDES = (4, 8, 16, 32)

_OWN_WIDTHS = {4: 64, 8: 96, 16: 128, 32: 128}
_ARCHITECTURE = re.compile(r"\w+", re.ASCII)


class TimmBackbone(nn.Module):
    """C2 to C5 from a timm network, with light stages of our own for the strides that it lacks.

    A ViT has stride 16 only: its finer maps are a small convolutional stem plus its enlarged tokens. A network made
    for one input size sees the image in windows of that size, so that its cost grows with the area and no faster,
    and it meets in prediction what it met in training.

    Args:
        name: the architecture, such as "resnet18" or "vit_small_patch14_dinov2".
        deepest: the last stride to take from it, 16 or 32. Most of a network's parameters lie past 16, and do
            little for small objects.
        window: the side of those windows, a multiple of 32.
    """

    pretrained: Any

    def __init__(self, name: str, deepest: int = 32, window: int = 224, in_channels: int = 3) -> None:
        super().__init__()
        if deepest not in STRIDES[2:] or window % 32 or not 32 <= window <= 2048:
            raise ValueError("deepest must be 16 or 32, and window a multiple of 32 up to 2048")
        self.name = name
        with only_parameters_on_meta():
            self._arguments, self._taken = _plan(name, deepest, window)
            self.pretrained = self.create(in_channels)
        on_default_device(self.pretrained)
        self.window = window if "img_size" in self._arguments else None
        self._channels_last = str(getattr(self.pretrained, "output_fmt", "")).endswith("NHWC")
        widths = dict(zip(self._taken, self.pretrained.feature_info.channels(), strict=True))
        finest, before = self._taken[0], in_channels
        self.stages, self.lateral = nn.ModuleDict(), nn.ModuleDict()
        for stride in STRIDES:
            if stride not in self._taken:
                widths[stride] = width = _OWN_WIDTHS[stride]
                stem = [Conv(before, 32, 3, 2), Conv(32, width, 3, 2)] if stride == 4 else [ADown(before, width)]
                self.stages[str(stride)] = nn.Sequential(*stem, registered(PRepConvBlock)(width, width, 1))
                if stride < finest:
                    self.lateral[str(stride)] = Conv(widths[finest], width)
            before = widths[stride]
        self.out_channels = tuple(widths[stride] for stride in STRIDES)

    def create(self, in_channels: int, **arguments: Any) -> Any:
        """A new copy of timm's part. The arguments are `timm.create_model`'s."""
        import timm

        return timm.create_model(self.name, in_chans=in_channels, **self._arguments, **arguments)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = dict(zip(self._taken, self._in_windows(images) if self.window else self._run(images), strict=True))
        finest, x = self._taken[0], images
        for stride in STRIDES:
            if stride not in self._taken:
                maps[stride] = self.stages[str(stride)](x)
                if stride < finest:
                    maps[stride] = maps[stride] + upsample(self.lateral[str(stride)](maps[finest]), finest // stride)
            x = maps[stride]
        return tuple(maps[stride] for stride in STRIDES)

    def _run(self, images: Tensor) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self._channels_last else x for x in self.pretrained(images)]

    def _in_windows(self, images: Tensor) -> list[Tensor]:
        assert self.window is not None
        (_, bands, height, width), side = images.shape, self.window
        rows, columns = (height + side - 1) // side, (width + side - 1) // side
        padded = F.pad(images, (0, columns * side - width, 0, rows * side - height))
        windows = padded.reshape(-1, bands, rows, side, columns, side).permute(0, 2, 4, 1, 3, 5)
        maps = []
        for stride, x in zip(self._taken, self._run(windows.reshape(-1, bands, side, side)), strict=True):
            channels, cells = x.shape[1], side // stride
            x = x.reshape(-1, rows, columns, channels, cells, cells).permute(0, 1, 4, 2, 5, 3)
            x = x.reshape(-1, rows * cells, columns * cells, channels)[:, : height // stride, : width // stride]
            maps.append(x.contiguous().permute(0, 3, 1, 2))
        return maps


def _plan(name: str, deepest: int, window: int) -> tuple[dict[str, Any], list[int]]:
    """timm's arguments for the last map at each of our strides, and those strides."""
    import timm

    # The name may come from a stranger's weights file, and timm would fetch one such as "hf-hub:…".
    if not (isinstance(name, str) and _ARCHITECTURE.fullmatch(name) and timm.is_model(name)):
        raise ValueError(f"{name!r} is not an architecture of timm {timm.__version__}")
    arguments: dict[str, Any] = {"features_only": True}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = window
    if "patch14" in name:  # timm resamples the pretrained patches
        arguments["patch_size"] = 16
    with torch.random.fork_rng(devices=[]), torch.device("meta"), only_parameters_on_meta():
        maps: Any = timm.create_model(name, **arguments).feature_info
    places = dict(zip(maps.reduction(), maps.out_indices, strict=True))
    strides = [stride for stride in STRIDES if stride in places and stride <= max(deepest, min(places))]
    if not strides:
        raise ValueError(f"{name} has maps at strides {sorted(places)}, and none at 4, 8, 16 or 32")
    return {**arguments, "out_indices": tuple(places[stride] for stride in strides)}, strides
