"""From a gate's open cells to the patches that the network sees, packed into one canvas.

Patches are int64 `(P, 4)`, xyxy, in pixels of the network's padded input. Their edges lie on the grid of the coarsest
stride, in the input and in the canvas, so that every object meets the same anchors as in the dense pass.
"""

from __future__ import annotations

import math

import cv2
import numpy as np

from sora_det.geometry.boxes import area, clip, from_xywh
from sora_det.geometry.resize import PAD_MULTIPLE, PAD_VALUE, Shape


def open_boxes(is_open: np.ndarray) -> np.ndarray:
    """The bounds, in cells, of each group of touching cells of a bool map."""
    return from_xywh(cv2.connectedComponentsWithStats(is_open.astype(np.uint8))[2][1:, :4].astype(np.int64))


def plan_patches(boxes: np.ndarray, margin: int, shape: Shape) -> np.ndarray:
    """Patches of an input of `shape`, one of which holds each xyxy box with `margin` around it. They may overlap."""
    first, last = np.floor((boxes[:, :2] - margin) / PAD_MULTIPLE), np.ceil((boxes[:, 2:] + margin) / PAD_MULTIPLE)
    patches = clip(np.hstack([first, last]).astype(np.int64) * PAD_MULTIPLE, shape[1], shape[0])
    return _merged(patches[area(patches) > 0])


def context(boxes: np.ndarray, patch: np.ndarray, shape: Shape) -> np.ndarray:
    """How far each xyxy box lies inside a patch; negative if it reaches out. The input's own edges cut off nothing."""
    gaps = np.hstack([boxes[:, :2] - patch[:2], patch[2:] - boxes[:, 2:]])
    return np.where(patch == (0, 0, shape[1], shape[0]), np.inf, gaps).min(1)


def _merged(patches: np.ndarray) -> np.ndarray:
    """Joins any two patches whose common bounds are no larger than the two together."""
    kept = np.zeros((0, 4), np.int64)
    for patch in patches[np.argsort(-area(patches), kind="stable")]:
        while len(kept):
            joined = np.hstack([np.minimum(kept[:, :2], patch[:2]), np.maximum(kept[:, 2:], patch[2:])])
            savings = area(kept) + area(patch) - area(joined)
            if savings[best := savings.argmax()] < 0:
                break
            patch, kept = joined[best], np.delete(kept, best, 0)
        kept = np.vstack([kept, patch])
    return kept


def pack(patches: np.ndarray) -> tuple[np.ndarray, Shape]:
    """Each patch's place in a small canvas, as xyxy, and the canvas's shape. There is at least one patch."""
    sides = (patches[:, 2:] - patches[:, :2]) // PAD_MULTIPLE
    widest, square = int(sides[:, 0].max()), math.ceil(math.sqrt(sides.prod(1).sum()))
    widths = sorted({max(widest, round(square * factor)) for factor in (0, 0.8, 1, 1.25, 1.6)})
    places = min((_stacked(sides, width) for width in widths), key=lambda each: each[:, 2:].max(0).prod())
    width, height = (places[:, 2:].max(0) * PAD_MULTIPLE).tolist()
    return places * PAD_MULTIPLE, (height, width)


def _stacked(sides: np.ndarray, width: int) -> np.ndarray:
    """Skyline packing: the tallest first, each as near to the top as it fits."""
    skyline, places = [0] * width, np.zeros((len(sides), 4), np.int64)
    for index in np.lexsort((-sides[:, 0], -sides[:, 1])):
        across, down = sides[index].tolist()
        top, left = min((max(skyline[start : start + across]), start) for start in range(width - across + 1))
        skyline[left : left + across] = [top + down] * across
        places[index] = left, top, left + across, top + down
    return places


def assemble(image: np.ndarray, patches: np.ndarray, places: np.ndarray, shape: Shape) -> np.ndarray:
    """The canvas of `pack`, filled from the padded input."""
    canvas = np.full((*shape, image.shape[2]), PAD_VALUE, np.uint8)
    for (left, top, right, bottom), (x0, y0, x1, y1) in zip(patches.tolist(), places.tolist(), strict=True):
        canvas[y0:y1, x0:x1] = image[top:bottom, left:right]
    return canvas
