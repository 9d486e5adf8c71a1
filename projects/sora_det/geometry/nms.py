"""Finding the boxes that overlap, and greedy non-maximum suppression, without comparing every pair."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sora_det.geometry.boxes import expand_in_chunks

Pairs = tuple[np.ndarray, np.ndarray]

_CHUNK = 2048
_PAIRS_AT_ONCE = 1 << 20


def overlapping_pairs(boxes: np.ndarray, labels: np.ndarray, min_iou: float = 0.0) -> Pairs:
    """Indices `first < second` of every two boxes of one label whose IoU is above `min_iou`."""
    if len(boxes) < 2:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    left, top, right, bottom = boxes.T.astype(np.float64)
    # Each label gets its own stretch of the x axis, and one sweep along it serves them all.
    shift = labels * (right.max() - left.min() + 1)
    order = np.argsort(left + shift)
    left, top, right, bottom, shift = (column[order] for column in (left, top, right, bottom, shift))
    # IoU is at most the shared width over either box's width, so a partner starts in the box's first part.
    reach = np.searchsorted(left + shift, right - min_iou * (right - left) + shift)
    partners = np.maximum(reach - np.arange(1, len(order) + 1), 0)
    areas = (right - left) * (bottom - top)
    pairs = []
    for a, step in expand_in_chunks(partners, _PAIRS_AT_ONCE):
        b = a + step + 1
        heights = np.minimum(bottom[a], bottom[b]) - np.maximum(top[a], top[b])
        near = np.flatnonzero(heights > 0)
        a, b = a[near], b[near]
        shared = heights[near] * (np.minimum(right[a], right[b]) - left[b])
        close = shared > min_iou * (areas[a] + areas[b] - shared)
        pairs.append((order[a[close]], order[b[close]]))
    a, b = map(np.concatenate, zip(*pairs, strict=True))
    return np.minimum(a, b), np.maximum(a, b)


def survivors(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """bool `(count,)`: what greedy suppression keeps, when each `first` that is kept removes its later `second`."""
    kept = np.ones(count, bool)
    while len(first):
        threatened = np.zeros(count, bool)
        threatened[second] = True
        kept[second[~threatened[first]]] = False
        undecided = kept[first] & kept[second]
        first, second = first[undecided], second[undecided]
    return kept


def nms(
    boxes: np.ndarray,
    labels: np.ndarray,
    iou: float,
    limit: int | None = None,
    pairs: Callable[[np.ndarray, np.ndarray, float], Pairs] = overlapping_pairs,
) -> np.ndarray:
    """Indices of the first `limit` boxes that class-wise NMS keeps. Boxes come best first.

    No box depends on a worse one, so the work stops as soon as `limit` are kept. `pairs` finds the boxes that clash.
    """
    limit = len(boxes) if limit is None else limit
    kept = np.zeros(0, np.int64)
    start = 0
    while start < len(boxes) and len(kept) < limit:
        stop = min(start + max(_CHUNK, len(kept)), len(boxes))
        rows = np.concatenate([kept, np.arange(start, stop)])
        kept = rows[survivors(len(rows), *pairs(boxes[rows], labels[rows], iou))]
        start = stop
    return kept[:limit]
