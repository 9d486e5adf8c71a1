"""From a box branch's outputs to upright or oriented boxes. The loss, exported graphs and every runtime use this.

An angle jumps where a box's descriptions meet, and a network cannot output a jump. So an oriented head outputs
only what changes smoothly as a box turns, and is the same for all of its descriptions:

- The *moment box*, by the upright head's four distributions: the upright box with the same centre and the same
  variance along x and along y. An upright box is its own moment box.
- The *shear*: atanh of the correlation between x and y over the box. At 45 degrees it is the log of the aspect ratio.
- The cosine and sine of four times the angle. The moments give the angle of any box but a square; these give that.

With the last three at 0, the result is the moment box at angle 0. Weights of an upright head are therefore those of
an oriented one. `xp` is `numpy` or `torch`, whichever the arrays belong to.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from sora_det.geometry.distributions import expected_boxes

ANGLE_OUTPUTS = 3
"""The shear, the cosine and the sine, which follow the four sides' logits."""
ANGLE_SCALE = 4.0
"""Those outputs are multiplied by this. Their weights start at 0, and would take a short run to grow large enough."""

_MOMENT_WEIGHT = 2.0
"""At this, the moments and the cosine and sine have an equal say in the angle of a box of 2 by 1."""


def decode_rows(outputs: Any, anchors: Any, xp: ModuleType) -> Any:
    """Boxes in the anchors' pixels, from float32 outputs and `(..., 3)` anchors (x, y and stride).

    `(..., 4 * bins)` outputs give `(..., 4)` xyxy. `(..., 4 * bins + ANGLE_OUTPUTS)` give `(..., 5)`: centre,
    width, height, and an angle within 45 degrees of 0.
    """
    bins, extra = divmod(int(outputs.shape[-1]), 4)
    if not extra:
        return _side_boxes(outputs, bins, anchors, xp)
    return _oriented_rows(_side_boxes(outputs[..., : 4 * bins], bins, anchors, xp), outputs[..., 4 * bins :], xp)


def encode_rows(rows: Any, xp: ModuleType) -> tuple[Any, Any]:
    """What a head should output for `(..., 5)` oriented boxes: xyxy moment boxes, and `(..., ANGLE_OUTPUTS)`."""
    width, height, angle = rows[..., 2], rows[..., 3], rows[..., 4]
    cos, sin = xp.cos(angle), xp.sin(angle)
    half = xp.stack([xp.hypot(width * cos, height * sin), xp.hypot(width * sin, height * cos)], -1) / 2
    shear = xp.arcsinh((width**2 - height**2) * cos * sin / (width * height + 1e-12))
    boxes = xp.concatenate([rows[..., :2] - half, rows[..., :2] + half], -1)
    return boxes, xp.stack([shear, xp.cos(4 * angle), xp.sin(4 * angle)], -1) / ANGLE_SCALE


def _side_boxes(logits: Any, bins: int, anchors: Any, xp: ModuleType) -> Any:
    if xp.__name__ == "torch":
        steps = xp.arange(bins, device=logits.device, dtype=xp.float32)
        return expected_boxes(logits.unflatten(-1, (4, bins)).softmax(-1), steps, anchors, xp)
    # With the bins first, each of the softmax's reductions is over whole rows, which NumPy is fast at.
    logits = xp.moveaxis(logits.reshape(*logits.shape[:-1], 4, bins), -1, 0).copy()
    weights = xp.exp(logits - logits.max(0))
    return expected_boxes(xp.moveaxis(weights / weights.sum(0), 0, -1), xp.arange(bins, dtype=xp.float32), anchors, xp)


def _oriented_rows(boxes: Any, outputs: Any, xp: ModuleType) -> Any:
    left, top, right, bottom = (boxes[..., i : i + 1] for i in range(4))
    shear, cos4, sin4 = (ANGLE_SCALE * outputs[..., i : i + 1] for i in range(ANGLE_OUTPUTS))
    # The sides as shares of their sum, so that no square overflows in float16.
    scale = (right - left) + (bottom - top) + 1e-4
    across, down = (right - left) / scale, (bottom - top) / scale
    trace = across * across + down * down + 1e-7
    # This vector points at twice the long side's angle. Its length goes from 0 for a square to 1 for a line.
    x, y = (across * across - down * down) / trace, 2 * xp.tanh(shear) * across * down / trace
    squareness = 1 - x * x - y * y
    cos4 = squareness * cos4 + _MOMENT_WEIGHT * (x * x - y * y) + 1e-4  # ONNX has no angle for (0, 0)
    sin4 = squareness * sin4 + _MOMENT_WEIGHT * 2 * x * y
    angle = xp.arctan2(sin4, cos4) / 4
    # The sides are the moments along that angle and across it, so they swap just where the angle jumps.
    stretch = x * xp.cos(2 * angle) + y * xp.sin(2 * angle)
    sides = [scale * xp.sqrt(xp.abs(trace * share / 2)) for share in (1 + stretch, 1 - stretch)]
    return xp.concatenate([(left + right) / 2, (top + bottom) / 2, *sides, angle], -1)
