"""Reading an image. Training, scoring and prediction all see the upright RGB picture that this gives."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from sora_det.common.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"})


def read_image(path: str | Path) -> np.ndarray:
    """uint8 `(H, W, 3)`, RGB, turned upright as its EXIF orientation says."""
    try:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    except (OSError, cv2.error) as error:
        raise UserError(f"{path}: cannot be read ({error}). Replace or remove the file.") from error
    if image is None:
        raise UserError(f"{path}: is not a readable image. Replace or remove the file.")
    return image
