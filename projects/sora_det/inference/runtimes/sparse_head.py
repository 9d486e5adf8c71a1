"""Running the head's box branch only where the class branch finds something.

Few cells hold an object, so this saves nearly all of the branch: a seventh of SORA-DET's time in PyTorch on a
CPU. In OpenVINO the same saves only 6%, so exports run the branch whole.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.geometry.detections import Detections
from sora_det.inference.runtimes.candidates import select_candidates
from sora_det.models.detectors.network import Network
from sora_det.models.detectors.one_stage import OneStageNetwork
from sora_det.models.heads.dfl import DFLHead
from sora_det.models.heads.oriented import OrientedDFLHead

# Cells are multiplied this many at a time: two kernels then serve every image, and their input stays in the cache.
_CHUNK, _SMALL_CHUNK = 256, 32
# The class branch's cells are widened to float32 this many at a time, for the cache's sake too.
_WIDENED = 2048
_AROUND = np.array([(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)]).T


class SparseHeadNetwork:
    """Gives the candidates of a fused network on the CPU. The head's last layers run in float32."""

    def __init__(self, network: Network) -> None:
        assert isinstance(network, OneStageNetwork)
        head = network.head
        self._network = network
        self._box = [_BoxBranch(*level) for level in zip(head.box, head.strides, strict=True)]
        self._last = [_as_matrix(branch[2], torch.float32) for branch in head.cls]  # type: ignore[index]

    @staticmethod
    def fits(network: Network) -> bool:
        """A subclass may compute anything, so only the very classes do."""
        return type(network) is OneStageNetwork and type(network.head) in (DFLHead, OrientedDFLHead)

    def candidates(
        self, images: Tensor, min_score: float, limit: int | None, classes: tuple[str, ...]
    ) -> list[Detections]:
        """Each image's best `limit` candidates, less those that are clearly below `min_score`."""
        network = self._network
        maps = network.neck(network.backbone(network.normalise(images)))
        levels = [
            F.linear(cells.float(), *last)
            for x, branch, last in zip(maps, network.head.cls, self._last, strict=True)
            for cells in _cells(branch[1](branch[0](x))).split(_WIDENED, 1)  # type: ignore[index]
        ]
        return [
            select_candidates(logits, partial(self._boxes_at, [x[image] for x in maps]), min_score, limit, classes)
            for image, logits in enumerate(torch.cat(levels, 1).numpy())
        ]

    def _boxes_at(self, maps: list[Tensor], anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *(x.shape[1] * x.shape[2] for x in maps)])
        by_level = np.split(anchors, np.searchsorted(anchors, starts[1:-1]))
        levels = [
            box(x, cells - start) for box, x, cells, start in zip(self._box, maps, by_level, starts, strict=False)
        ]
        box_logits, centres = (torch.cat(column).numpy() for column in zip(*levels, strict=True))
        return box_logits, centres


class _BoxBranch:
    def __init__(self, branch: nn.Module, stride: int) -> None:
        first, second, last = (layer for layer in branch.modules() if isinstance(layer, nn.Conv2d))
        self._first, self._second, self._last = _as_matrix(first), _as_matrix(second), _as_matrix(last, torch.float32)
        self._stride = stride

    def __call__(self, level: Tensor, cells: np.ndarray) -> tuple[Tensor, Tensor]:
        """float32 box logits and anchors at these cells, numbered row by row, of a `(C, H, W)` map."""
        if not len(cells):
            return torch.zeros(0, len(self._last[1])), torch.zeros(0, 3)
        height, width = level.shape[1:]
        around, outside = _neighbours(cells, height, width)
        needed, places = np.unique(around, return_inverse=True)
        hidden = _convolve(_cells(level), *_neighbours(needed, height, width), *self._first)
        hidden = _convolve(hidden, places.reshape(around.shape), outside, *self._second)
        anchors = np.stack([cells % width + 0.5, cells // width + 0.5, np.ones(len(cells))], 1) * self._stride
        return F.linear(hidden.float(), *self._last), torch.from_numpy(anchors.astype(np.float32))


def _cells(maps: Tensor) -> Tensor:
    """`(..., C, H, W)` as `(..., H * W, C)`."""
    return maps.movedim(-3, -1).flatten(-3, -2)


def _as_matrix(conv: nn.Conv2d, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    assert conv.bias is not None
    return conv.weight.permute(0, 2, 3, 1).flatten(1).to(dtype), conv.bias.to(dtype)


def _neighbours(cells: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """`(N, 9)` each: the 3x3 cells around each cell, and which of them are padding. Those name the cell itself."""
    rows, columns = cells[:, None] // width + _AROUND[0], cells[:, None] % width + _AROUND[1]
    outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
    return np.where(outside, cells[:, None], rows * width + columns), outside


def _convolve(features: Tensor, around: np.ndarray, outside: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
    """A 3x3 convolution and SiLU at N cells, from the `(N, 9)` rows of `features` around them."""
    chunk = _CHUNK if len(around) > 3 * _SMALL_CHUNK else _SMALL_CHUNK
    outputs = []
    for cells in np.arange(len(around) + -len(around) % chunk).reshape(-1, chunk) % len(around):
        patches = features.index_select(0, torch.from_numpy(around[cells].ravel()))
        if len(padding := np.flatnonzero(outside[cells])):
            patches.index_fill_(0, torch.from_numpy(padding), 0)
        outputs.append(F.linear(patches.view(chunk, -1), weight, bias))
    return F.silu(torch.cat(outputs)[: len(around)], inplace=True)
