"""A stand-in for a trained gate."""

import numpy as np

from sora_det.geometry.resize import to_canvas


def bright_cells(image):
    """A gate that opens on painted shapes."""
    image = to_canvas([image], image.shape[:2])[0]
    cells = image[..., 1].reshape(image.shape[0] // 8, 8, -1, 8).max((1, 3))
    return np.where(cells == 255, 1.0, -1.0)
