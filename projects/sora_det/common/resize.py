"""Fitting an image to the network's input, and taking boxes back."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

from sora_det.common.boxes import clip

PAD_VALUE = 114
PAD_MULTIPLE = 32

Shape = tuple[int, int]
"""Height and width in pixels."""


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
    shrinking = max(shape) < max(image.shape[:2])
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR)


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
