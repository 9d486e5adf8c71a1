"""The images that INT8 is calibrated on: training images as the network sees them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.geometry.resize import PAD_VALUE, resize
from sora_det.inference.inputs import read_window
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.weights.spec import Preprocessing

CALIBRATION_IMAGES = 64


def calibration_images(split: Split, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """uint8 `(H, W, bands)` at the scale rule's zoom, from seeded images and, in a few large ones, seeded tiles."""
    random, rule = np.random.default_rng(0), ScaleRule(preprocessing)
    chosen = random.permutation(len(split))[:CALIBRATION_IMAGES].tolist()
    for index in chosen:
        reader = split.source(index, preprocessing.bands, preprocessing.value_range)
        gsd, placed = split.gsd(index) or getattr(reader, "gsd", None), getattr(reader, "georeference", None)
        windows = rule.plan(SourceFacts(reader.shape, gsd, georeferenced=placed is not None)).windows
        wanted = CALIBRATION_IMAGES // len(chosen)
        for place in random.permutation(len(windows)):
            if (pixels := read_window(reader, windows[place], len(preprocessing.bands))) is not None:
                yield _with_long_side(resize(pixels, windows[place].shape), preprocessing.size)
                if not (wanted := wanted - 1):
                    break


def _with_long_side(image: np.ndarray, size: int) -> np.ndarray:
    """Cut or padded, since the graph would resize an image of another long side."""
    image = image[:size, :size]
    spare = size - image.shape[1] if max(image.shape[:2]) < size else 0
    return np.pad(image, ((0, 0), (0, spare), (0, 0)), constant_values=PAD_VALUE)
