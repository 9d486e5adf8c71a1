"""Fitting an image to the network's input, and taking boxes back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from sora_det.geometry.boxes import clip

PAD_VALUE = 114
PAD_MULTIPLE = 32

Shape = tuple[int, int]
"""Height and width in pixels."""

_MIN_BLENDED_PIXELS = 200_000
_MAX_TOTAL_WEIGHT = 65535 // 255  # the first sums are 16-bit
_BAND = 64


def fitted_shape(shape: Shape, size: int) -> Shape:
    """The shape of an image once its long side is `size`."""
    scale = size / max(shape)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def padded_shape(shape: Shape) -> Shape:
    """The smallest shape that holds `shape` and that the coarsest stride divides."""
    return shape[0] + -shape[0] % PAD_MULTIPLE, shape[1] + -shape[1] % PAD_MULTIPLE


def resize(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Shrink by averaging over areas, which keeps tiny objects from falling between samples; enlarge bilinearly."""
    if image.shape[:2] == shape:
        return image
    if _blends_faster(image, shape):
        return _blend(image, shape)
    shrinking = max(shape) < max(image.shape[:2])
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


@lru_cache(64)
def area_taps(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    """`(taps, after)` each: the rows that each output row covers, and by how much, in whole numbers of equal sum."""
    window, row = (length // math.gcd(before, after) for length in (before, after))
    starts = np.arange(after) * window
    sources = starts // row + np.arange(window // row + 2)[:, None]
    weights = (np.minimum((sources + 1) * row, starts + window) - np.maximum(sources * row, starts)).clip(min=0)
    used = weights.any(1)
    return sources[used].clip(max=before - 1), weights[used]


def _blends_faster(image: np.ndarray, shape: Shape) -> bool:
    """Summing whole rows takes half of OpenCV's time at a ratio that is above 2 and not whole, but on one thread."""
    sides = list(zip(image.shape[:2], shape, strict=True))
    return (
        (image.dtype, image.shape[2:]) == (np.uint8, (3,))
        and image.shape[0] * image.shape[1] >= _MIN_BLENDED_PIXELS
        and cv2.getNumThreads() <= 2
        and any(before % after for before, after in sides)
        and all(2 * after < before <= _MAX_TOTAL_WEIGHT * math.gcd(before, after) for before, after in sides)
    )


def _blend(image: np.ndarray, shape: Shape) -> np.ndarray:
    """The area mean, rounded once. Rows are summed, then transposed and summed again, in bands that fit the cache."""
    (rows, heights), (columns, widths) = map(area_taps, image.shape[:2], shape)
    scale = 1 / (heights[:, 0].sum() * widths[:, 0].sum())
    image, shrunk = np.ascontiguousarray(image), np.empty((*shape, 3), np.uint8)
    for band in (slice(top, top + _BAND) for top in range(0, shape[0], _BAND)):
        sums = _sum_rows(image, rows[:, band], heights[:, band].astype(np.uint16))
        sums = _sum_rows(cv2.transpose(sums), columns, widths.astype(np.float32))
        shrunk[band] = cv2.transpose(cv2.convertScaleAbs(sums, alpha=scale))
    return shrunk


def _sum_rows(image: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    taps = image.reshape(len(image), -1).take(sources, 0).astype(weights.dtype)
    return np.einsum("tr,trc->rc", weights, taps).reshape(sources.shape[1], -1, 3)


def to_canvas(images: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """uint8 `(B, H, W, 3)`: the images resized to `shape`, and padded right and below."""
    canvas = np.full((len(images), *padded_shape(shape), 3), PAD_VALUE, np.uint8)
    for place, image in zip(canvas, images, strict=True):
        place[: shape[0], : shape[1]] = resize(image, shape)
    return canvas


def rescale_boxes(boxes: np.ndarray, source: Shape, target: Shape) -> np.ndarray:
    """Take `(N, 4)` boxes from an image of shape `source` to its resized copy of shape `target`, cut to its edges."""
    factors = np.array([target[1] / source[1], target[0] / source[0]] * 2, boxes.dtype)
    return clip(boxes * factors, target[1], target[0])
