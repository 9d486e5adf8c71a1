"""Faster convolutions on the CPU: weights laid out for oneDNN once, and SiLU applied inside its kernel.

These are the operators that `torch.compile` emits for a frozen model, without its minutes of compiling.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sora_det.models.layers import Conv


class PackedConv(nn.Module):
    """A fused `Conv`."""

    def __init__(self, layer: Conv) -> None:
        super().__init__()
        conv = layer.conv
        self.weight, self.bias = conv.weight, conv.bias
        self._geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self._activation = "swish" if layer.act else "none"
        self._by_shape: dict[torch.Size, Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        if (weight := self._by_shape.get(x.shape)) is None:
            weight = self._by_shape[x.shape] = self._pack(x.shape)
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, weight, self.bias, *self._geometry, self._activation, [], ""
        )

    def _pack(self, shape: torch.Size) -> Tensor:
        """The layout depends on the input's shape, and a wrong one is converted on every call. There are few."""
        packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self._geometry, shape)
        return self._by_layout.setdefault(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes(), packed)


def pack_convolutions(module: nn.Module) -> None:
    """Swap every fused `Conv` for a `PackedConv`, where this PyTorch and processor have the kernels."""
    for name, child in module.named_children():
        if type(child) is Conv and isinstance(child.bn, nn.Identity) and _has_kernels(child.conv.weight.dtype):
            setattr(module, name, PackedConv(child))
        else:
            pack_convolutions(child)


def _has_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
