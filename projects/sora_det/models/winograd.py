"""Winograd's minimal filtering (Lavin and Gray, 2016) for a convolution of stride 1 and for both of its gradients.

A map is cut into tiles of 4 x 4 outputs, each of which reads n x n inputs, n = k + 3. Transformed, a tile takes
n * n products for each pair of channels in place of 16 * k * k. oneDNN has no such kernel for x86 processors.

A map's transform is a weighted sum of cells along each axis in turn. `embedding_bag` is PyTorch's fastest kernel for
that, and cuts, pads and reorders in the same pass. Maps are float32 `(B, H, W, C)`, and kernels `(O, C, k, k)`.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

TILE = 4
"""Larger tiles are barely faster, and each step triples the rounding error: 1e-6 of the result at k = 3, 3e-5 at 7."""

CACHED_FLOATS = 1 << 20
"""Images are taken in groups whose transform has about so many values for each thread, to stay in the cache."""


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """The convolution that keeps the size, by padding with zeros."""
    k = kernel.shape[-1]
    weights = _transform_kernel(_matrices(k).kernel, kernel.permute(2, 3, 1, 0)).flatten(0, 1)
    parts = []
    for images in x.split(_group_size(x, kernel)):
        tiling = _tiling(*images.shape[:3], k)
        parts.append(tiling.outputs(torch.bmm(tiling.inputs(images), weights)))
    return _joined(parts)


def gradients(x: Tensor, kernel: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `kernel`, given that of the output.

    The first is the convolution of `dy` with the flipped kernel, and the second the derivative of its inner product
    with `x`. So both read the same transform of `dy`, and nothing of the forward pass is kept.
    """
    k, size = kernel.shape[-1], _group_size(x, kernel)
    flipped = _matrices(k).kernel.flip(1)
    weights = _transform_kernel(flipped, kernel.permute(2, 3, 0, 1))
    sums, parts = torch.empty_like(weights), list[Tensor]()
    for images, gradient in zip(x.split(size), dy.split(size), strict=True):
        tiling = _tiling(*images.shape[:3], k)
        tiles = tiling.inputs(gradient)
        sums.flatten(0, 1).baddbmm_(tiles.mT, tiling.outputs_transposed(images), beta=1 if parts else 0)
        parts.append(tiling.outputs(torch.bmm(tiles, weights.flatten(0, 1))))
    return _joined(parts), _transform_kernel(flipped.T, sums).permute(2, 3, 0, 1)


def _group_size(x: Tensor, kernel: Tensor) -> int:
    """How many images are transformed together."""
    channels, tiles = max(kernel.shape[:2]), -(-x.shape[1] // TILE) * -(-x.shape[2] // TILE)
    # With fewer tiles than channels, the products would mostly be reading the weights.
    most = max(CACHED_FLOATS * torch.get_num_threads() // ((TILE + kernel.shape[-1] - 1) ** 2 * channels), channels)
    groups = -(-len(x) * tiles // most)
    return -(-len(x) // groups)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Matrices(NamedTuple):
    """The paper's A `(n, 4)`, G `(n, k)` and transposed B `(n, n)`."""

    outputs: np.ndarray
    kernel: Tensor
    inputs: np.ndarray


@cache
def _matrices(k: int) -> _Matrices:
    """Polynomials are evaluated at n evenly spaced directions, which rounds better than the usual small fractions."""
    n = TILE + k - 1
    angles = np.pi * np.arange(n)[:, None] / n

    def powers(count: int) -> np.ndarray:
        return np.sin(angles) ** np.arange(count) * np.cos(angles) ** np.arange(count)[::-1]

    return _Matrices(powers(TILE), torch.from_numpy(powers(k)).float(), np.linalg.inv(powers(n)).T)


def _transform_kernel(matrix: Tensor, kernel: Tensor) -> Tensor:
    """Multiply both of the first two axes of `(a, a, rows, columns)` by a `(b, a)` matrix."""
    b, a = matrix.shape
    half = (matrix @ kernel.reshape(a, -1)).view(b, a, -1)
    return torch.bmm(matrix.expand(b, b, a), half).view(b, b, *kernel.shape[2:])


class _Sums:
    """A sparse matrix that multiplies a tensor, seen as `columns` rows. The arrays broadcast to one for each entry."""

    def __init__(self, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        rows, columns, values = (each.ravel() for each in np.broadcast_arrays(rows, columns, values))
        order = np.argsort(rows, kind="stable")
        self._columns = shape[1]
        self._indices = torch.from_numpy(columns[order].astype(np.int32))
        self._offsets = torch.from_numpy(np.searchsorted(rows[order], np.arange(shape[0] + 1)).astype(np.int32))
        self._values = torch.from_numpy(values[order].astype(np.float32))

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.detach().view(self._columns, -1)  # else the kernel also prepares for a backward pass
        return F.embedding_bag(
            self._indices, rows, self._offsets, mode="sum", per_sample_weights=self._values, include_last_offset=True
        )


class _Tiling:
    """The transforms between maps of one shape and their T tiles, `(n * n, T, C)`."""

    def __init__(self, batch: int, height: int, width: int, k: int) -> None:
        n, matrices = TILE + k - 1, _matrices(k)
        self._shape, self._points = (batch, height, width), n * n

        def passes(matrix: np.ndarray, margin: int) -> list[tuple[tuple[int, int], np.ndarray, np.ndarray, np.ndarray]]:
            """`(B, H, W)` to `(n, B, H, columns of tiles)`, and then `(n * B, H)` to `(n, n * B, rows of tiles)`."""
            entries = []
            for lines, length in ((batch * height, width), (n * batch, height)):
                tiles, line = -(-length // TILE), np.arange(lines)[:, None]
                cells = np.arange(tiles)[:, None] * TILE + np.arange(matrix.shape[1]) - margin
                point, tile, tap = np.nonzero((abs(matrix[:, None]) > 1e-9) & (cells >= 0) & (cells < length))
                rows, columns = (point * lines + line) * tiles + tile, line * length + cells[tile, tap]
                entries.append(((n * lines * tiles, lines * length), rows, columns, matrix[point, tap]))
            return entries

        outputs = passes(matrices.outputs, 0)
        self._inputs = [_Sums(*each) for each in passes(matrices.inputs, k // 2)]
        self._transposed = [_Sums(*each) for each in outputs]
        self._outputs = [_Sums(shape[::-1], columns, rows, values) for shape, rows, columns, values in outputs]

    def inputs(self, x: Tensor) -> Tensor:
        across, down = self._inputs
        return down(across(x)).view(self._points, -1, x.shape[-1])

    def outputs(self, tiles: Tensor) -> Tensor:
        across, down = self._outputs
        return across(down(tiles)).view(*self._shape, -1)

    def outputs_transposed(self, x: Tensor) -> Tensor:
        across, down = self._transposed
        return down(across(x)).view(self._points, -1, x.shape[-1])


_tiling = lru_cache(maxsize=64)(_Tiling)
