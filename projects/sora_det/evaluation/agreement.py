"""Which objects a pass finds, whatever class it gives them, so that two passes can be compared object by object."""

from __future__ import annotations

import numpy as np

from sora_det.evaluation.columns import run_starts
from sora_det.geometry.boxes import iou
from sora_det.geometry.nms import overlapping_pairs

LEAST_IOU = 0.3
ISOLATION = 64
"""An object is isolated if no other lies within this many pixels of the network's input."""


def found_by(objects: np.ndarray, detections: np.ndarray) -> np.ndarray:
    """bool `(N,)`: the objects that some detection overlaps more than it does any other. Both are xyxy."""
    boxes = np.vstack([objects, detections]).astype(np.float64)
    first, second = overlapping_pairs(boxes, np.zeros(len(boxes), np.int64), LEAST_IOU)
    across = (first < len(objects)) & (second >= len(objects))
    first, second = first[across], second[across]
    order = np.lexsort((-iou(boxes[first], boxes[second]), second))
    return np.isin(np.arange(len(objects)), first[order][run_starts(second[order])])


def isolated(objects: np.ndarray, distance: float) -> np.ndarray:
    """bool `(N,)`: the xyxy boxes that have no other within `distance`, both across and down."""
    grown = objects.astype(np.float64) + np.array([-0.5, -0.5, 0.5, 0.5]) * distance
    return ~np.isin(np.arange(len(objects)), np.concatenate(overlapping_pairs(grown, np.zeros(len(grown), np.int64))))
