"""Any photo or raster as an RGB picture to draw on."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.resize import PAD_VALUE, fitted_shape
from sora_det.media.pixels import open_pixels


def read_picture(path: str | Path, most_side: int, window: tuple[int, ...] | None = None) -> np.ndarray:
    """uint8 RGB of a file, or of its left, top, width and height, shrunk to at most `most_side`.

    A source without red, green and blue shows its first band in grey.
    """
    try:
        reader = open_pixels(path, window=window)
    except UserError:
        reader = open_pixels(path, [1], window=window)
    shape = fitted_shape(reader.shape, min(max(reader.shape), most_side))
    pixels = reader.read(0, 0, *reader.shape, shape)
    if pixels is None:
        return np.full((*shape, 3), PAD_VALUE, np.uint8)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
