"""The size at which to see a data set's images, and the crops to train on, from the sizes of its objects."""

from __future__ import annotations

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.datasets.objects import Objects
from sora_det.geometry.resize import PAD_MULTIPLE

LEAST_SIZE = 384
"""Images are not shrunk below this, however large their objects."""
GREATEST_SIZE = 4096
MAX_ENLARGEMENT = 1.5


def choose_size(split: Split, object_pixels: float) -> int:
    """The long side at which a quarter of the objects are smaller than `object_pixels` across."""
    native = float(np.median(split.shapes.max(1)))
    wanted = object_pixels / np.percentile(np.sqrt(_relative_sides(split).prod(1)), 25)
    return _rounded(min(max(wanted, min(native, LEAST_SIZE)), MAX_ENLARGEMENT * native, GREATEST_SIZE))


def choose_side(split: Split, size: int, least: int) -> int:
    """The crop's side: at least `least`, twice as long as nine in ten objects, and within the image."""
    roomy = 2 * size * np.percentile(_relative_sides(split).max(1), 90)
    return _rounded(min(max(least, roomy), size))


def _relative_sides(split: Split) -> np.ndarray:
    """`(N, 2)`: the objects' widths and heights, as shares of their image's long side."""
    objects = Objects.of(split)
    return (objects.boxes[:, 2:] - objects.boxes[:, :2]) / objects.long_sides[:, None]


def _rounded(side: float) -> int:
    return max(2, round(side / PAD_MULTIPLE)) * PAD_MULTIPLE
