"""Candidates on the host: a threshold first, then a top-k of the few that pass, and boxes for those alone."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from sora_det.geometry.decoding import decode_rows
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import OrientedBoxes

BoxesAt = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From N ascending anchor indices to the box branch's N float32 rows of outputs, and `(N, 3)` anchors."""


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
    boxes = decode_rows(*boxes_at(distinct), np)
    scores = 1 / (1 + np.exp(-class_logits.ravel()[picked].clip(min=-80)))
    return as_detections(boxes[places], scores, labels, classes)


def as_detections(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> Detections:
    """A network's columns. Boxes of five numbers are oriented."""
    oriented = boxes.shape[1] == OrientedBoxes.columns
    return Detections(boxes, scores, labels.astype(np.int64, copy=False), classes, "oriented" if oriented else "box")


def best_above(values: np.ndarray, floor: float, limit: int | None) -> np.ndarray:
    """Indices of the largest `limit` values that are not below `floor`, largest first. NaN passes, to be reported."""
    picked = np.flatnonzero(~(values < floor))
    if limit is not None and len(picked) > limit:
        picked = np.sort(picked[np.argpartition(-values[picked], limit)[:limit]])
    return picked[np.argsort(-values[picked], kind="stable")]
