"""Whole images as upright RGB arrays, for drawing and checking; and writing them."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sora_det.common.files import write_file
from sora_det.media.photos import decode_photo, header_of, turn_upright
from sora_det.media.pixels import open_pixels
from sora_det.media.radiometry import GivenRange

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".jp2"})
DRAWING_MARK = ".detections"
"""Ends the stem of every drawing. Such files are never sources or data, so a drawing cannot replace one or be one."""


def read_image(path: str | Path) -> np.ndarray:
    """uint8 `(H, W, 3)`: all that `open_pixels` gives by default."""
    return open_pixels(path).whole()


def read_preview(path: str | Path, long_side: int) -> np.ndarray:
    """As `read_image`, shrunk to `long_side` if it is larger. A JPEG is decoded at a part of its size."""
    from sora_det.geometry.resize import PAD_VALUE, fitted_shape, resize

    header = header_of(path)
    if header.format == "JPEG":
        shape = fitted_shape(header.upright_shape, min(long_side, max(header.upright_shape)))
        factor = max(header.upright_shape) // max(shape)
        return resize(turn_upright(decode_photo(path, shrink=factor), header.orientation), shape)
    reader = open_pixels(path, one_pass=True)
    shape = fitted_shape(reader.shape, min(long_side, max(reader.shape)))
    image = reader.read(0, 0, *reader.shape, shape)
    return np.full((*shape, 3), PAD_VALUE, np.uint8) if image is None else image


def image_shape(path: str | Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""
    header = header_of(path)
    return header.upright_shape if header.height else open_pixels(path, [1]).shape


def verify_image(path: str | Path) -> tuple[int, int]:
    """Raise if an image cannot be decoded; else return its height and width. A large raster is only opened."""
    header = header_of(path)
    if not header.is_raster:
        decode_photo(path, shrink=8)
        return header.upright_shape
    return open_pixels(path, [1], GivenRange((0, 255))).load().shape


def write_jpeg(path: str | Path, image: np.ndarray) -> None:
    """Write uint8 RGB atomically, with full colour resolution so that thin coloured lines stay sharp."""
    import simplejpeg

    write_file(path, simplejpeg.encode_jpeg(np.ascontiguousarray(image), 90, colorsubsampling="444", fastdct=True))
