"""Choosing candidates on the host: a threshold first, and only then a top-k of the few that pass."""

from __future__ import annotations

import math

import numpy as np


def pick(class_logits: np.ndarray, min_score: float, limit: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Anchors, labels and logits of the best `limit` of `(A, C)` logits, best first, less those clearly too low.

    NaN passes the threshold, so that the caller can report it.
    """
    min_logit = math.log(min_score / (1 - min_score)) - 1e-3 if 0 < min_score < 1 else -math.inf
    logits = class_logits.ravel()
    picked = np.flatnonzero(~(logits < min_logit))
    if limit is not None and len(picked) > limit:
        picked = np.sort(picked[np.argpartition(-logits[picked], limit)[:limit]])
    picked = picked[np.argsort(-logits[picked], kind="stable")]
    anchors, labels = np.divmod(picked, class_logits.shape[1])
    return anchors, labels, logits[picked]
