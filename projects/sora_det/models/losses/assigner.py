"""Task-aligned assignment (Feng et al., "TOOD", 2021) over a list of (box, anchor) pairs.

The usual implementation compares every box with every anchor. This one looks only at the anchors inside each
box, keeps the best K of each in an `(N, K)` table, and settles the rest on that table. Shapes never depend on
values, so it can be captured in a CUDA graph.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sora_det.models.heads.dfl import Predictions, decode_boxes
from sora_det.models.losses.ciou import ciou
from sora_det.models.losses.targets import Chunk, Targets


class Assignment(NamedTuple):
    """Each of N boxes' K best anchors, as indices among the batch's B * A, and their weights; 0 if not positive."""

    anchors: Tensor
    weights: Tensor


class PairListAssigner(nn.Module):
    """Ranks a box's anchors by score ** alpha * CIoU ** beta, and gives it the best `topk`.

    Args:
        min_weight: what makes sure that every box is learned; 0 gives the published rule. A box that loses all its
            anchors to neighbours takes one back that its owner can spare, and each box's best anchor weighs at
            least this much. Without it a 2 px box has weights near 1e-12 until it is already found.
    """

    def __init__(self, topk: int = 10, alpha: float = 0.5, beta: float = 6.0, min_weight: float = 0.01) -> None:
        super().__init__()
        self.topk, self.alpha, self.beta, self.min_weight = topk, alpha, beta, min_weight

    @torch.no_grad()
    def forward(self, predictions: Predictions, targets: Targets) -> Assignment:
        total = len(targets.background)
        decoded = None
        if sum(chunk.pairs for chunk in targets.chunks) > total:  # cheaper to decode each anchor once
            decoded = torch.cat([self.decode(logits, predictions.anchors) for logits in predictions.box_logits])
        tables = [self._best_pairs(predictions, decoded, targets, chunk) for chunk in targets.chunks]
        anchors, overlap, alignment, listed = (torch.cat(column) for column in zip(*tables, strict=True))

        won = _resolve_conflicts(anchors, overlap, listed, total)
        if self.min_weight:
            spare = listed & ~_held(anchors, _first(won), total)
            rescued = _resolve_conflicts(anchors, overlap, _first(spare & ~won.any(1, keepdim=True)), total)
            won = rescued | (won & ~_held(anchors, rescued, total))

        alignment = alignment * won
        weights = alignment * (overlap * won).amax(1, keepdim=True) / (alignment.amax(1, keepdim=True) + 1e-9)
        return Assignment(anchors, torch.maximum(weights, _first(won) * self.min_weight))

    def decode(self, box_logits: Tensor, anchors: Tensor) -> Tensor:
        """The predictions, as `overlap` takes them."""
        return decode_boxes(box_logits, anchors)

    def overlap(self, predicted: Tensor, boxes: Tensor) -> Tensor:
        """Up to 1 for a perfect prediction, and below 0 for one that misses its box."""
        return ciou(predicted, boxes)

    def inside(self, boxes: Tensor, anchors: Tensor, index: Tensor) -> Tensor | None:
        """Which listed pairs, of `boxes` and the batch's anchors at `index`, may be assigned. None for all."""
        return None

    def _best_pairs(
        self, predictions: Predictions, decoded: Tensor | None, targets: Targets, chunk: Chunk
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For a chunk's boxes, `(N, K)` anchors, overlaps and alignments, best first, and which of them exist."""
        rows = slice(chunk.start, chunk.stop)
        cells = targets.cells[rows]
        box, anchor, real = _list_pairs(cells, chunk.pairs)
        if decoded is None:
            logits = predictions.box_logits.flatten(0, 1).index_select(0, anchor)
            predicted = self.decode(logits, predictions.anchors.index_select(0, anchor % len(predictions.anchors)))
        else:
            predicted = decoded.index_select(0, anchor)
        boxes = targets.boxes[rows].index_select(0, box)
        complete = self.overlap(predicted, boxes)
        overlap = complete.clamp(min=0)
        score = predictions.class_logits.flatten(0, 1)[anchor, targets.labels[rows][box]].float().sigmoid()
        alignment = score.pow(self.alpha) * overlap.pow(self.beta)

        # One sort orders the pairs by box and, within a box, best first. Among pairs with no overlap the nearest
        # leads. Unused room sorts last.
        merit = torch.where(complete > 0, _sortable(alignment), -_sortable(complete.abs()))
        inside = self.inside(boxes, predictions.anchors, anchor)
        if inside is not None:
            merit = torch.where(inside, merit, -(2**32))
        order = (torch.where(real, box, len(cells)) * 2**33 - merit).argsort(stable=True)
        counts = cells[..., 3].sum(1, keepdim=True)
        ranks = torch.arange(self.topk, device=counts.device)
        best = order[(counts.cumsum(0) - counts + ranks).clamp(max=chunk.pairs - 1)]
        listed = ranks < counts if inside is None else (ranks < counts) & inside[best]
        return anchor[best], overlap[best], alignment[best], listed


def _list_pairs(cells: Tensor, room: int) -> tuple[Tensor, Tensor, Tensor]:
    """Spell the rectangles out as `(room,)` boxes and anchors, and a mask that is False on the unused room."""
    rectangles = cells.flatten(0, 1)
    ends = rectangles[:, 3].cumsum(0)
    position = torch.arange(room, device=cells.device)
    real = position < ends[-1]
    owner = torch.searchsorted(ends, position, right=True).clamp(max=len(ends) - 1)
    origin, row_length, width, count = rectangles.index_select(0, owner).unbind(1)
    place, width = position - ends[owner] + count, width.clamp(min=1)
    return owner // cells.shape[1], (origin + place // width * row_length + place % width) * real, real


def _sortable(values: Tensor) -> Tensor:
    """Integers in the order of these non-negative float32 values: their bits."""
    return values.view(torch.int32).long() & 0x7FFFFFFF


def _resolve_conflicts(anchors: Tensor, overlap: Tensor, claims: Tensor, total: int) -> Tensor:
    """The claims that win their anchor: the highest overlap does, and on a tie the earlier box."""
    earliness = torch.arange(len(anchors), 0, -1, device=anchors.device)[:, None]
    bids = (_sortable(overlap) * 2**31 + earliness) * claims
    highest = bids.new_zeros(total).scatter_reduce_(0, anchors.flatten(), bids.flatten(), "amax")
    return claims & (bids == highest[anchors])


def _held(anchors: Tensor, marked: Tensor, total: int) -> Tensor:
    """The entries whose anchor is that of any marked entry."""
    return anchors.new_zeros(total).scatter_add_(0, anchors.flatten(), marked.flatten().long())[anchors] > 0


def _first(mask: Tensor) -> Tensor:
    """Only the first True of each row."""
    return mask & (mask.cumsum(1) == 1)
