"""The NMS that Ultralytics gives oriented boxes, which its exports need in order to give its results.

The overlap is ProbIoU (Llerena et al., 2021): 1 less the Hellinger distance between two Gaussians, each with the
mean and covariance of a box. The suppression is Fast NMS (Bolya et al., "YOLACT", 2019): a box that is dropped
still drops others. Our own models use exact IoU and greedy NMS.
"""

from __future__ import annotations

import math

import numpy as np

from sora_det.geometry.nms import overlapping_pairs

_CLASS_SHIFT = np.float32(7680)
"""Ultralytics parts the classes by this many pixels in float32. That rounds the centres, and so settles near ties."""


def fast_nms(rows: np.ndarray, labels: np.ndarray, max_overlap: float) -> np.ndarray:
    """bool `(N,)`: which oriented boxes, given best first, overlap no better one of their class by more than this."""
    centres = (rows[:, :2] + labels[:, None].astype(np.float32) * _CLASS_SHIFT).astype(np.float64)
    width, height, angle = rows[:, 2:].T.astype(np.float64)
    mean, excess = (width**2 + height**2) / 24, (width**2 - height**2) / 24
    moments = np.stack(
        [mean + excess * np.cos(2 * angle), mean - excess * np.cos(2 * angle), excess * np.sin(2 * angle)]
    )
    # The threshold as a Bhattacharyya distance. That is at least an eighth of the squared Mahalanobis distance
    # between the centres, which limits how many deviations apart two boxes that clash can be.
    min_distance = -math.log(1 - (1 - max_overlap) ** 2)
    reach = np.sqrt(4 * min_distance * moments[:2].T.clip(min=0))
    first, second = overlapping_pairs(np.hstack([centres - reach, centres + reach]), labels)
    (xx, yy, xy), (x, y) = (moments[:, first] + moments[:, second]) / 2, (centres[first] - centres[second]).T
    determinant, spreads = xx * yy - xy**2, np.abs(width * height) / 12
    with np.errstate(divide="ignore", invalid="ignore"):  # a box without area clashes with none
        distance = (yy * x**2 - 2 * xy * x * y + xx * y**2) / (8 * determinant)
        distance += np.log(determinant / (spreads[first] * spreads[second])) / 2
    kept = np.ones(len(rows), bool)
    kept[second[distance < min_distance]] = False
    return kept
