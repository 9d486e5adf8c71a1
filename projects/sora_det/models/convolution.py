"""Convolutions for training in float32 on a CPU, where they are four fifths of the time.

oneDNN's forward kernels run near the processor's peak, so only fewer products can beat them, and its kernel for the
weights' gradient runs at half of that or less. Each layer takes the way that is fastest for its shape. The choice
never depends on a timing, so runs repeat exactly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from sora_det.models import winograd

# The channels from which Winograd's method repays its transforms, by kernel size, as measured with AVX2. Wider
# vectors speed up the products, but not the transforms.
_WINOGRAD_CHANNELS = {3: 24, 5: 16, 7: 16}
_VECTOR_WIDTH = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability())
# With fewer cells in a batch, most of the work is on the weights; with shorter sides, on padding.
_MIN_CELLS, _MIN_SIDE = 384, 7
# oneDNN's gradient of a strided kernel slows down severalfold once an image's map outgrows the cache.
_STRIDED_FLOATS = 150_000


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    """`conv(x)`, with the same result and gradients to rounding."""
    if not (_is_float32_training(x) and _is_plain(conv)):
        return conv(x)
    assert isinstance(conv, nn.Conv2d) and _VECTOR_WIDTH
    (batch, _, height, width), size = x.shape, conv.kernel_size[0]
    if batch * height * width < _MIN_CELLS or min(height, width) < _MIN_SIDE:
        return conv(x)
    if size == 1:
        return F.linear(_cells(x), conv.weight.flatten(1)).permute(0, 3, 1, 2) if conv.stride == (1, 1) else conv(x)
    channels = 2 / (1 / conv.in_channels + 1 / conv.out_channels)
    if conv.stride == (1, 1) and channels >= _WINOGRAD_CHANNELS[size] * _VECTOR_WIDTH:
        return _Winograd.apply(_cells(x), conv.weight).permute(0, 3, 1, 2)
    if conv.stride != (1, 1) and conv.in_channels >= 16 and conv.in_channels * height * width >= _STRIDED_FLOATS:
        return _Direct.apply(x, conv.weight, conv.stride)
    return conv(x)


def _is_float32_training(x: Tensor) -> bool:
    """On an x86 processor, and not while a tracer or compiler records the network."""
    return (
        _VECTOR_WIDTH is not None
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and torch.is_grad_enabled()
        and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing() or torch.compiler.is_compiling())
    )


def _is_plain(conv: nn.Module) -> bool:
    """As `Conv` makes it, without groups, and with no hook that waits for its call."""
    return (
        type(conv) is nn.Conv2d
        and (conv.groups, conv.dilation, conv.bias, conv.padding_mode) == (1, (1, 1), None, "zeros")
        and conv.kernel_size in ((1, 1), (3, 3), (5, 5), (7, 7))
        and conv.padding == (conv.kernel_size[0] // 2,) * 2
        and not (conv._forward_hooks or conv._forward_pre_hooks or conv._backward_hooks)
    )


def _cells(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


class _Winograd(torch.autograd.Function):
    """On `(B, H, W, C)` maps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return winograd.convolve(x, kernel)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, kernel = ctx.saved_tensors
        return winograd.gradients(x, kernel, dy.contiguous())


class _Direct(torch.autograd.Function):
    """oneDNN's convolution, but with the weights' gradient as a matrix product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, stride: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.geometry = stride, (kernel.shape[-1] // 2,) * 2
        return F.conv2d(x, kernel, None, *ctx.geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, kernel = ctx.saved_tensors
        of_x, of_kernel, _ = ctx.needs_input_grad
        dx = (
            torch.ops.aten.convolution_backward(
                dy, x, kernel, None, *ctx.geometry, (1, 1), False, (0, 0), 1, (True, False, False)
            )[0]
            if of_x
            else None
        )
        return (
            dx,
            _kernel_gradient(_cells(x), _cells(dy), kernel.shape[-1], ctx.geometry[0]) if of_kernel else None,
            None,
        )


def _kernel_gradient(x: Tensor, dy: Tensor, size: int, stride: tuple[int, int]) -> Tensor:
    """The sum over the output's cells of `dy` times the patch of `x` that the cell read, a band of rows at a time."""
    total = x.new_zeros(dy.shape[-1], size * size * x.shape[-1])
    rows = max(winograd.CACHED_FLOATS * torch.get_num_threads() // (dy.shape[2] * total.shape[1]), 1)
    images = max(rows // dy.shape[1], 1)
    for group, gradients in zip(x.split(images), dy.split(images), strict=True):
        padded = F.pad(group, (0, 0, *[size // 2] * 4))
        patches = padded.unfold(1, size, stride[0]).unfold(2, size, stride[1]).permute(0, 1, 2, 4, 5, 3)
        for band, gradient in zip(patches.split(rows, 1), gradients.split(rows, 1), strict=True):
            total.addmm_(gradient.flatten(0, 2).T, band.reshape(-1, total.shape[1]))
    return total.view(-1, size, size, x.shape[-1]).permute(0, 3, 1, 2)
