"""PyTorch's tracing ONNX exporter loses the rank of what `unflatten` returns, and then fixes later shapes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

from torch import Tensor


def unflatten_by_reshape(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= x.dim()
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


@contextmanager
def tracing() -> Iterator[None]:
    """For `torch.onnx.export`. It warns of every value that it fixes; a check at other sizes shows what mattered."""
    with warnings.catch_warnings(), mock.patch.object(Tensor, "unflatten", unflatten_by_reshape):
        warnings.simplefilter("ignore")
        yield
