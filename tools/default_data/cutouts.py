"""People and vehicles seen from above, cut out of labelled frames."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

PEOPLE = (0, 1)
VEHICLES = (3, 4, 5, 8)


class Cutout(NamedTuple):
    """Attributes:

    pixels: uint8 `(H, W, 3)`.
    alpha: float32 `(H, W)`.
    outline: `(V, 2)`, x and y. The box around it, however it is turned, is the object's.
    label: a VisDrone class from 0, or -1 for clutter.
    """

    pixels: np.ndarray
    alpha: np.ndarray
    outline: np.ndarray
    label: int


def is_steep(boxes: np.ndarray, labels: np.ndarray, height: int) -> bool:
    """Whether a frame looks steeply down: its people are stocky, or its cars as large at the top as at the bottom."""
    sides = boxes[:, 2:] - boxes[:, :2]
    if (labels == 0).sum() >= 4:
        return bool(np.median(sides[labels == 0, 1] / sides[labels == 0, 0]) < 1.45)
    rows = (boxes[labels == 3, 1] + boxes[labels == 3, 3]) / 2 / height
    if len(rows) < 6 or rows.std() < 0.15:
        return False
    return bool(abs(np.polyfit(rows, np.log(sides[labels == 3].prod(1)) / 2, 1)[0]) < 0.15)


def cut_out(image: np.ndarray, box: np.ndarray, label: int) -> Cutout | None:
    """One object, or None if it cannot be parted from its ground.

    A vehicle has to lie along an axis, so that its box is its shape. Anything else has to stand on plain ground, and
    is what differs from that, its shadow included.
    """
    sides = box[2:] - box[:2]
    vehicle, margin = label in VEHICLES, 3 if label in VEHICLES else int(0.6 * sides.max()) + 2
    (left, top), (right, bottom) = box[:2].astype(int) - margin, box[2:].astype(int) + margin
    if min(left, top) < 0 or right > image.shape[1] or bottom > image.shape[0] or sides.min() < 8:
        return None
    pixels, centre = image[top:bottom, left:right].copy(), (box[:2] + box[2:]) / 2 - [left, top]
    turns = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    ring = np.stack([np.cos(turns), np.sin(turns)], 1)
    outline = centre + np.sign(ring) * np.abs(ring) ** (0.4 if vehicle else 1) * sides / 2
    if vehicle:
        if sides.max() < 2 * sides.min():
            return None
        alpha = _filled(outline, pixels.shape[:2])
    else:
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]).astype(np.float32)
        if border.std(0).max() > 15:
            return None
        difference = np.abs(pixels - np.median(border, 0)).max(2)
        alpha = ((difference - 14) / 22).clip(0, 1) * _filled(centre + ring * (sides / 2 + margin - 2), pixels.shape)
        inside = _filled(outline, pixels.shape)
        if (alpha * inside).sum() < 0.45 * inside.sum():
            return None
        alpha = np.maximum(alpha, _filled(centre + ring * sides / 4, pixels.shape))
    return Cutout(pixels, cv2.GaussianBlur(alpha.astype(np.float32), (3, 3), 0.7), outline, label)


def clutter(ground: np.ndarray, count: int = 25) -> list[Cutout]:
    """The spots that stand out most from empty ground, cut out as people are, so that a cut edge is no clue."""
    grey = cv2.cvtColor(ground, cv2.COLOR_RGB2GRAY).astype(np.float32)
    cutouts = []
    for radius in (5, 10):
        contrast = np.abs(cv2.GaussianBlur(grey, (0, 0), radius / 2) - cv2.blur(grey, (6 * radius + 1,) * 2))
        rows, columns = np.nonzero(contrast == cv2.dilate(contrast, np.ones((6 * radius,) * 2, np.uint8)))
        best = np.argsort(-contrast[rows, columns])[: 8 * count]
        boxes = np.stack([columns, rows] * 2, 1)[best] + np.array([-1.0, -1, 1, 1]) * radius
        cutouts += [each for box in boxes if (each := cut_out(ground, box, -1))][:count]
    return cutouts


def _filled(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = cv2.fillPoly(np.zeros(shape[:2], np.uint8), [np.round(outline - 0.5).astype(np.int32)], (1,))
    return mask.astype(np.float32)
