"""Box arithmetic on NumPy arrays. Boxes are xyxy in continuous pixels (no +1) unless a name says otherwise."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

OUTWARD = np.array([-1, -1, 1, 1])
"""The sign of a step out of a box, for each of xyxy."""


def from_xywh(boxes_xywh: np.ndarray) -> np.ndarray:
    """`(..., 4)` left, top, width, height to xyxy."""
    return np.concatenate([boxes_xywh[..., :2], boxes_xywh[..., :2] + boxes_xywh[..., 2:]], axis=-1)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """`(..., 4)` xyxy to left, top, width, height."""
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def clip(boxes: np.ndarray, width: float, height: float) -> np.ndarray:
    """Cut boxes to an image."""
    return np.clip(boxes, 0, np.array([width, height, width, height], boxes.dtype))


def area(boxes: np.ndarray) -> np.ndarray:
    """Areas; 0 for a box turned inside out."""
    return np.maximum(boxes[..., 2] - boxes[..., 0], 0) * np.maximum(boxes[..., 3] - boxes[..., 1], 0)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Shared area of `a` and `b`, which broadcast: pass `a[:, None]` and `b[None]` for all pairs."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, broadcasting like `intersection`; 0 where both boxes are empty."""
    shared = intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-12)


def expand_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges of the given lengths laid end to end: each element's range, and its place in that range."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def expand_in_chunks(counts: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`expand_ranges` about `size` elements at a time, to bound memory. No range is split. Gives at least one."""
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // size)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(counts)]):
        owners, places = expand_ranges(counts[start:stop])
        yield owners + start, places


def largest(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """The maximum of `values` along the first axis in each of `count` groups, none of which is empty."""
    maxima = np.empty((count, *values.shape[1:]), values.dtype)
    maxima[groups] = values
    np.maximum.at(maxima, groups, values)
    return maxima
