"""A batch's ground truth, laid out for one head.

Which anchors lie in a box follows from geometry alone: on each level they are a rectangle of cells. The host
works those rectangles out, so it knows every size in advance and the device never has to report one back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sora_det.geometry.decoding import encode_rows

MAX_PAIRS = 1 << 20
"""How many (box, anchor) pairs the assigner holds at once. This bounds its memory."""


class GroundTruth(NamedTuple):
    """One image's float32 `(N, 4)` boxes, int64 `(N,)` labels and `(M, 4)` ignored regions, xyxy in input pixels.

    For an oriented head the boxes are `(N, 5)`: centre, width, height and angle.
    `known` is bool `(C,)`, the classes that it was labelled for; None for all. A batch has it throughout or not at all.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    known: np.ndarray | None = None


class Chunk(NamedTuple):
    """The boxes `start:stop`, and room for their pairs."""

    start: int
    stop: int
    pairs: int


class Targets(NamedTuple):
    """The N boxes of B images, for a head with L levels and A anchors. Padding boxes have no cells.

    Attributes:
        boxes: float32 `(N, 4)`, or `(N, 5)` if they are oriented.
        labels: int64 `(N,)`.
        cells: int64 `(N, L, 4)`. Each box's candidates on each level: the index of the first among the batch's
            B * A anchors, the level's row length, the rectangle's row length, and the number of cells.
        background: bool `(B * A,)`, False inside ignored regions.
        known: bool `(B, C)`, False for a class that an image was not labelled for; `(B, 1)` if there is none.
        chunks: groups of boxes to assign one after another; usually one.
    """

    boxes: Tensor
    labels: Tensor
    cells: Tensor
    background: Tensor
    known: Tensor
    chunks: tuple[Chunk, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.boxes, self.labels, self.cells, self.background, self.known

    def to(self, device: torch.device) -> Targets:
        boxes, labels, cells, background, known = (tensor.to(device, non_blocking=True) for tensor in self.tensors)
        return Targets(boxes, labels, cells, background, known, self.chunks)

    def padded(self, boxes: int, pairs: int) -> Targets:
        """The same targets with room for `boxes` boxes and `pairs` pairs, as a captured graph needs."""

        def pad(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor.new_zeros(boxes - len(tensor), *tensor.shape[1:])])

        assert pairs >= sum(chunk.pairs for chunk in self.chunks)
        chunks = (Chunk(0, boxes, pairs),)
        return self._replace(boxes=pad(self.boxes), labels=pad(self.labels), cells=pad(self.cells), chunks=chunks)


def make_targets(
    ground_truths: Sequence[GroundTruth], shape: Sequence[int], strides: Sequence[int], max_pairs: int = MAX_PAIRS
) -> Targets:
    """Lay out the ground truth of images of `shape` (height, width) for a head with these strides."""
    grids = np.array([[-(-shape[1] // stride), -(-shape[0] // stride)] for stride in strides])
    level_starts = np.concatenate([[0], np.cumsum(grids.prod(1))])
    # One padding box keeps a batch without objects on the ordinary path.
    padding = np.zeros((1, ground_truths[0].boxes.shape[1]))
    boxes = np.concatenate([*(ground_truth.boxes for ground_truth in ground_truths), padding], dtype=np.float32)
    labels = np.concatenate([*(ground_truth.labels for ground_truth in ground_truths), [0]], dtype=np.int64)
    images = np.repeat(
        [*range(len(ground_truths)), 0], [*(len(ground_truth.boxes) for ground_truth in ground_truths), 1]
    )

    # A head can describe an oriented box only from inside its moment box. The assigner drops the cells beside it.
    first, sides = _rectangles(boxes if boxes.shape[1] == 4 else encode_rows(boxes, np)[0], strides, grids)
    sides[-1] = 0
    row_lengths = np.broadcast_to(grids[:, 0], first.shape[:2])
    origins = images[:, None] * level_starts[-1] + level_starts[:-1] + first[..., 1] * row_lengths + first[..., 0]
    cells = np.stack([origins, row_lengths, sides[..., 0], sides.prod(2)], 2)

    background = np.ones((len(ground_truths), level_starts[-1]), bool)
    for mask, ground_truth in zip(background, ground_truths, strict=True):
        if len(ground_truth.ignored):
            levels = [mask[level_starts[i] : level_starts[i + 1]].reshape(grid[::-1]) for i, grid in enumerate(grids)]
            for region in np.concatenate(_rectangles(ground_truth.ignored, strides, grids), 2).tolist():
                for level, (x, y, width, height) in zip(levels, region, strict=True):
                    level[y : y + height, x : x + width] = False

    return Targets(
        torch.from_numpy(boxes),
        torch.from_numpy(labels),
        torch.from_numpy(cells),
        torch.from_numpy(background.ravel()),
        torch.from_numpy(np.array([[True] if each.known is None else each.known for each in ground_truths])),
        _chunks(cells[..., 3].sum(1), max_pairs),
    )


def _rectangles(boxes: np.ndarray, strides: Sequence[int], grids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells whose centres lie strictly inside each box: `(N, L, 2)` first column and row, and counts of each.

    A box narrower than two cells of the finest level is widened to that, or it might hold no centre at all.
    """
    boxes = boxes.astype(np.float64)
    growth = np.maximum(2 * strides[0] - (boxes[:, 2:] - boxes[:, :2]), 0) / 2
    steps = np.array(strides)[:, None]
    first = np.clip(np.floor((boxes[:, :2] - growth)[:, None] / steps - 0.5) + 1, 0, grids).astype(np.int64)
    stop = np.clip(np.ceil((boxes[:, 2:] + growth)[:, None] / steps - 0.5), first, grids).astype(np.int64)
    return first, stop - first


def _chunks(pairs_per_box: np.ndarray, max_pairs: int) -> tuple[Chunk, ...]:
    before = np.concatenate([[0], np.cumsum(pairs_per_box)])
    chunks, start = [], 0
    while start < len(pairs_per_box):
        stop = max(start + 1, int(np.searchsorted(before, before[start] + max_pairs, side="right")) - 1)
        chunks.append(Chunk(start, stop, max(1, int(before[stop] - before[start]))))
        start = stop
    return tuple(chunks)
