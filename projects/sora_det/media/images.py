"""Whole images as upright RGB arrays, for drawing and checking; and writing them."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sora_det.common.files import write_file
from sora_det.media.photos import decode_photo, header_of
from sora_det.media.pixels import open_pixels
from sora_det.media.radiometry import GivenRange

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".jp2"})
DRAWING_MARK = ".detections"
"""Ends the stem of every drawing. Such files are never sources or data, so a drawing cannot replace one or be one."""


def read_image(path: str | Path) -> np.ndarray:
    """uint8 `(H, W, 3)`: all that `open_pixels` gives by default."""
    return open_pixels(path).whole()


def image_shape(path: str | Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""
    header = header_of(path)
    return header.upright_shape if header.height else open_pixels(path, [1]).shape


def verify_image(path: str | Path) -> tuple[int, int]:
    """Raise if an image cannot be decoded; else return its height and width. A large raster is only opened."""
    header = header_of(path)
    if not header.is_raster:
        decode_photo(path, thumbnail=True)
        return header.upright_shape
    return open_pixels(path, [1], GivenRange((0, 255))).load().shape


def write_jpeg(path: str | Path, image: np.ndarray) -> None:
    """Write uint8 RGB atomically, with full colour resolution so that thin coloured lines stay sharp."""
    import simplejpeg

    write_file(path, simplejpeg.encode_jpeg(np.ascontiguousarray(image), 90, colorsubsampling="444", fastdct=True))
