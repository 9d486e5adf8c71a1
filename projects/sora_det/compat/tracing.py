"""PyTorch's tracing ONNX exporter, repaired and made twice as quick.

It loses the rank of what `unflatten` returns, and then fixes later shapes. It records a convolution as a dozen nodes,
which each of its passes visits. And it parses its whole result again, to look for ONNX Script functions.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

_SCRIPT_SEARCH = "torch.onnx._internal.torchscript_exporter.onnx_proto_utils._add_onnxscript_fn"
_conv_forward = nn.Conv2d._conv_forward


@contextmanager
def tracing() -> Iterator[None]:
    """For `torch.onnx.export`. It warns of every value that it fixes; a check at other sizes shows what mattered."""
    with warnings.catch_warnings(), ExitStack() as patches:
        warnings.simplefilter("ignore")
        patches.enter_context(mock.patch.object(Tensor, "unflatten", unflatten_by_reshape))
        patches.enter_context(mock.patch.object(nn.Conv2d, "_conv_forward", _conv_as_one_node))
        with suppress(ImportError, AttributeError):  # a PyTorch that has moved it is only slower
            patches.enter_context(mock.patch(_SCRIPT_SEARCH, lambda graph, _: graph))
        yield


def unflatten_by_reshape(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _conv_as_one_node(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.jit.is_tracing() or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return _conv_forward(conv, x, weight, bias)
    return _Conv.apply(conv, x, weight, *([] if bias is None else [bias]))


class _Conv(torch.autograd.Function):
    """ONNX's Conv. `forward` only gives the tracer its shape, which an empty batch shows at no cost."""

    @staticmethod
    def forward(_: Any, conv: nn.Conv2d, x: Tensor, weight: Tensor, *_bias: Tensor) -> Tensor:
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return x.new_zeros(len(x), *_conv_forward(conv, x[:0], weight, None).shape[1:])
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

    @staticmethod
    def symbolic(graph: Any, conv: nn.Conv2d, *inputs: Any) -> Any:
        shape = {"kernel_shape_i": conv.kernel_size, "strides_i": conv.stride, "dilations_i": conv.dilation}
        return graph.op("Conv", *inputs, **shape, pads_i=conv.padding * 2, group_i=conv.groups)
