"""Fitting an image to the network's input, and taking boxes back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np

from sora_det.geometry.boxes import clip

PAD_VALUE = 114
PAD_MULTIPLE = 32

Shape = tuple[int, int]
"""Height and width in pixels."""

MAX_FRAME = 12_000
"""A longer image is no camera frame, in training and in prediction alike."""

_CAMERA_ASPECTS = (5 / 4, 4 / 3, 3 / 2, 16 / 9, 256 / 135)
_OPENCV_BANDS = 4


def fitted_shape(shape: Shape, size: int) -> Shape:
    """The shape of an image once its long side is `size`."""
    scale = size / max(shape)
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def has_camera_aspect(shape: Shape) -> bool:
    """Whether the sides are in a ratio that cameras give, to within 1%. Chips and mosaics seldom are."""
    return any(math.isclose(max(shape) / min(shape), aspect, rel_tol=0.01) for aspect in _CAMERA_ASPECTS)


def padded_shape(shape: Shape) -> Shape:
    """The smallest shape that holds `shape` and that the coarsest stride divides."""
    return shape[0] + -shape[0] % PAD_MULTIPLE, shape[1] + -shape[1] % PAD_MULTIPLE


def resize(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Shrink by averaging over areas, which keeps tiny objects from falling between samples; enlarge bilinearly."""
    if image.shape[:2] == shape:
        return image
    if image.ndim == 3 and image.shape[2] > _OPENCV_BANDS:
        starts = range(0, image.shape[2], _OPENCV_BANDS)
        return np.dstack([resize(image[..., start : start + _OPENCV_BANDS], shape) for start in starts])
    shrinking = max(shape) < max(image.shape[:2])
    resized = cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)
    return resized.reshape(*shape, *image.shape[2:])  # OpenCV drops the axis of a single band


def to_canvas(images: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """uint8 `(B, H, W, bands)`: the images resized to `shape`, and padded right and below."""
    canvas = np.full((len(images), *padded_shape(shape), images[0].shape[2]), PAD_VALUE, np.uint8)
    for place, image in zip(canvas, images, strict=True):
        place[: shape[0], : shape[1]] = resize(image, shape)
    return canvas


def rescale_boxes(boxes: np.ndarray, source: Shape, target: Shape) -> np.ndarray:
    """Take `(N, 4)` boxes from an image of shape `source` to its resized copy of shape `target`, cut to its edges."""
    factors = np.array([target[1] / source[1], target[0] / source[0]] * 2, boxes.dtype)
    return clip(boxes * factors, target[1], target[0])
