"""Candidates on the host: a threshold first, then a top-k of the few that pass, and boxes for those alone."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sora_det.geometry.detections import Detections
from sora_det.geometry.distributions import expected_boxes

BoxesAt = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From N ascending anchor indices to their float32 `(N, 4 * BINS)` box logits and `(N, 3)` anchors."""


def select_candidates(
    class_logits: np.ndarray, boxes_at: BoxesAt, min_score: float, limit: int | None, classes: tuple[str, ...]
) -> Detections:
    """The best `limit` (anchor, class) pairs of one image's `(A, C)` logits, less those clearly below `min_score`."""
    if class_logits.shape[1:] != (len(classes),):
        raise ValueError(f"it scores {class_logits.shape[-1]} classes and names {len(classes)}")
    min_logit = math.log(min_score / (1 - min_score)) - 1e-3 if 0 < min_score < 1 else -math.inf
    picked = best_above(class_logits.ravel(), min_logit, limit)
    anchor_indices, labels = np.divmod(picked, len(classes))
    distinct, places = np.unique(anchor_indices, return_inverse=True)
    box_logits, anchors = boxes_at(distinct)
    # With the bins first, each of the softmax's reductions is over whole rows, which NumPy is fast at.
    bins = np.moveaxis(box_logits.reshape(len(distinct), 4, box_logits.shape[1] // 4), 2, 0).copy()
    weights = np.exp(bins - bins.max(0))
    probabilities = np.moveaxis(weights / weights.sum(0), 0, 2)
    boxes = expected_boxes(probabilities, np.arange(len(bins), dtype=np.float32), anchors, np)
    scores = 1 / (1 + np.exp(-class_logits.ravel()[picked].clip(min=-80)))
    return Detections(boxes[places], scores, labels, classes)


def best_above(values: np.ndarray, floor: float, limit: int | None) -> np.ndarray:
    """Indices of the largest `limit` values that are not below `floor`, largest first. NaN passes, to be reported."""
    picked = np.flatnonzero(~(values < floor))
    if limit is not None and len(picked) > limit:
        picked = np.sort(picked[np.argpartition(-values[picked], limit)[:limit]])
    return picked[np.argsort(-values[picked], kind="stable")]
