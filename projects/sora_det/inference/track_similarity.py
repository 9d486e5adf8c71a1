"""How alike a track and a detection are, for the tracker, which itself knows only upright boxes."""

from __future__ import annotations

import numpy as np
from trackers import BIoU

from sora_det.geometry import oriented

BUFFER = 0.3
"""Boxes are widened by this share on each side. One of 10 px that moves by 5 would else lose most of its overlap."""


class TrackSimilarity(BIoU):
    """Buffered IoU (Yang et al., 2023).

    The bounds of slanting neighbours overlap a lot. So an oriented detection is also compared with a copy of itself at
    the track's predicted centre, and the lesser overlap counts.
    """

    def __init__(self) -> None:
        super().__init__(BUFFER)
        self._oriented: dict[tuple[float, ...], np.ndarray] = {}

    def set_oriented(self, bounds: np.ndarray, rows: np.ndarray) -> None:
        """Give the next frame's `(N, 5)` boxes, with the `(N, 4)` bounds by which the tracker will ask about them."""
        self._oriented = dict(zip(map(tuple, bounds.tolist()), rows, strict=True))

    def _compute(self, boxes_1: np.ndarray, boxes_2: np.ndarray) -> np.ndarray:
        """`(T, N)`, of the xyxy boxes of T tracks and N detections."""
        similarity = super()._compute(boxes_1, boxes_2)
        if self._oriented:
            tracks, detections = np.nonzero(similarity)
            own = np.array([self._oriented[tuple(bounds)] for bounds in boxes_2.tolist()])[detections]
            own[:, 2:4] *= 1 + 2 * BUFFER
            moved = np.column_stack([oriented.from_xyxy(boxes_1[tracks])[:, :2], own[:, 2:]])
            similarity[tracks, detections] = np.minimum(similarity[tracks, detections], oriented.iou(own, moved))
        return similarity
