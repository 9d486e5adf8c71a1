"""Faster convolutions on the CPU: weights laid out for oneDNN once, and SiLU applied inside its kernel.

These are the operators that `torch.compile` emits for a frozen model, without its minutes of compiling. Blocks whose
other operators are slow on a CPU are rewritten to the same function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.blocks import RepNCSP
from sora_det.models.layers import AConv, ADown, Conv, dense


class PackedWeight:
    """A kernel in oneDNN's layout, by the input's shape. A wrong layout is converted on every call. There are few."""

    def __init__(self, pack: Callable[[torch.Size], Tensor]) -> None:
        self._pack = pack
        self._by_shape: dict[torch.Size, Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def __getitem__(self, shape: torch.Size) -> Tensor:
        if (weight := self._by_shape.get(shape)) is None:
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed := self._pack(shape)).numpy().tobytes()
            weight = self._by_shape[shape] = self._by_layout.setdefault(layout, packed)
        return weight


class PackedConv(nn.Module):
    """Convolutions of one geometry that read the same map, as one whose output is theirs in a row.

    `activation` is oneDNN's name for what follows them, or "none".
    """

    def __init__(self, convs: Sequence[nn.Conv2d], activation: str) -> None:
        super().__init__()
        conv = convs[0]
        self.weight = nn.Parameter(torch.cat([each.weight for each in convs]), requires_grad=False)
        geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        bias = None if conv.bias is None else torch.cat([each.bias for each in convs])  # type: ignore[misc]
        self._arguments: tuple[object, ...] = (bias, *geometry, activation, [], "")
        self._convolve = torch.ops.mkldnn._convolution_pointwise.default
        self._packed = PackedWeight(partial(torch.ops.mkldnn._reorder_convolution_weight, self.weight, *geometry))

    @classmethod
    def of(cls, *layers: Conv) -> PackedConv:
        return cls([each.conv for each in layers], "swish" if layers[0].act else "none")

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self._packed[x.shape], *self._arguments)


class _Halves(nn.Module):
    """`RepNCSP` with one convolution for both halves. The worked half is written back, which spares the join."""

    def __init__(self, block: RepNCSP) -> None:
        super().__init__()
        self.enter, self.units, self.leave = PackedConv.of(block.worked, block.kept), block.units, block.leave

    def forward(self, x: Tensor) -> Tensor:
        both = self.enter(x)
        worked = both[:, : both.shape[1] // 2]
        worked.copy_(self.units(dense(worked)))
        return self.leave(both)


class _Down(nn.Module):
    """`AConv` or `ADown` with the blur as a depthwise convolution, which is four times as fast as the pooling."""

    def __init__(self, block: AConv | ADown) -> None:
        super().__init__()
        self.strided, self.pooled = block.strided, getattr(block, "pooled", None)
        channels = block.strided.conv.in_channels * (2 if self.pooled else 1)
        with torch.device("meta"):  # which draws no random numbers
            self.blur = Conv(channels, channels, 2, groups=channels, act=False)
        self.blur.conv.padding, self.blur.bn = (0, 0), nn.Identity()
        self.blur.conv.weight = nn.Parameter(block.strided.conv.weight.new_full((channels, 1, 2, 2), 0.25))
        self.blur.conv.bias = nn.Parameter(block.strided.conv.weight.new_zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if self.pooled is None:
            return self.strided(self.blur(x))
        a, b = self.blur(x).chunk(2, 1)
        return torch.cat([self.strided(dense(a)), self.pooled(F.max_pool2d(dense(b), 3, 2, 1))], 1)


_REWRITES: dict[type, Callable[[Any], nn.Module]] = {RepNCSP: _Halves, AConv: _Down, ADown: _Down}


@torch.no_grad()
def pack_convolutions(module: nn.Module) -> None:
    """Swap every fused `Conv` for a `PackedConv`, where this PyTorch and processor have the kernels."""
    for name, child in module.named_children():
        if type(child) in _REWRITES and _can_pack(next(child.children())):
            setattr(module, name, child := _REWRITES[type(child)](child))
        if _can_pack(child):
            setattr(module, name, PackedConv.of(child))  # type: ignore[arg-type]
        else:
            pack_convolutions(child)


def _can_pack(layer: nn.Module) -> bool:
    return type(layer) is Conv and isinstance(layer.bn, nn.Identity) and has_kernels(layer.conv.weight.dtype)


def has_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
