"""Boxes from distributions over their sides' distances (Li et al., "Generalized Focal Loss", 2020)."""

from __future__ import annotations

from types import ModuleType
from typing import Any


def expected_boxes(probabilities: Any, steps: Any, anchors: Any, xp: ModuleType) -> Any:
    """xyxy boxes in the anchors' pixels. The loss, exported graphs and every runtime decode with this.

    Args:
        probabilities: float32 `(..., 4, bins)`: of the left, top, right and bottom side lying at each step.
        steps: float32 `(bins,)`: the distances, in strides.
        anchors: float32 `(..., 3)`: centre x, centre y and stride.
        xp: `numpy` or `torch`, whichever the arrays belong to.
    """
    sides = (probabilities * steps).sum(-1) * anchors[..., 2:]
    return xp.concatenate([anchors[..., :2] - sides[..., :2], anchors[..., :2] + sides[..., 2:]], -1)
