"""The fast recipe's samples: small crops at the scale of prediction, most of them around an object.

Aerial images are mostly background, and shrinking one to the input loses its small objects. A crop keeps them, and
costs a small part of the whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import Piece, Sample, assemble, check_side, check_zoom, jitter_colours
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.objects import Objects
from sora_det.datasets.training import Draw, load_sample


@dataclass(frozen=True)
class Cropping:
    """Attributes:

    size: the images' long side before the zoom, which is the size at which the model predicts.
    side: of the square crop.
    per_epoch: the crops in an epoch; by default as many as would cover the images once.
    zoom: the range of the random zoom, which is uniform in its logarithm.
    mosaic: the chance that a crop is made of four pieces instead of one.
    on_objects: the chance that a piece is placed over an object instead of anywhere.
    rarity: 0 draws every object equally often, and 1 every class.
    flip, hsv: as in `Augmentation`.
    """

    size: int = 1024
    side: int = 224
    per_epoch: int | None = None
    zoom: Sequence[float] = (0.6, 1.6)
    mosaic: float = 1.0
    on_objects: float = 0.8
    rarity: float = 0.5
    flip: float = 0.5
    hsv: Sequence[float] = (0.015, 0.7, 0.4)

    def __post_init__(self) -> None:
        check_side("size", self.size)
        check_side("side", self.side)
        if self.per_epoch is not None and not (isinstance(self.per_epoch, int) and self.per_epoch > 0):
            raise ValueError(f"per_epoch is {self.per_epoch}; give a whole number above 0")
        check_zoom("zoom", self.zoom)

    @property
    def cached_size(self) -> int:
        """Enough detail for the greater zooms, while the lesser ones still read every pixel."""
        return round(self.size * min(self.zoom[1], 2 * self.zoom[0]))


class CropSet:
    """Augmented crops of a split."""

    def __init__(self, split: Split, settings: Cropping, images: ImageCache) -> None:
        self.split, self.settings, self.images = split, settings, images
        objects = Objects.of(split)
        self._owners, labels = objects.images, objects.labels
        self._centres = (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2 / split.shapes[self._owners, ::-1]
        self._odds = np.cumsum(np.bincount(labels)[labels] ** -float(settings.rarity))
        self._length = settings.per_epoch or math.ceil(fitted_pixels(split, settings.size) / settings.side**2)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, draw: Draw) -> Sample:
        settings, side = self.settings, self.settings.side
        rng = np.random.default_rng([draw.seed, draw.epoch, draw.index])
        cuts = [[0, side]] * 2
        if rng.random() < settings.mosaic:
            cuts = [[0, cut, side] for cut in rng.integers(side // 4, 3 * side // 4, 2).tolist()]
        windows = [np.array(spans).T for spans in product(*map(pairwise, cuts))]
        sample = assemble([self._piece(window, rng) for window in windows], side)
        jitter_colours(sample.image, settings.hsv, rng)
        return sample

    def _piece(self, window: np.ndarray, rng: np.random.Generator) -> Piece:
        settings = self.settings
        if rng.random() < settings.on_objects:
            row = np.searchsorted(self._odds, rng.random() * self._odds[-1])
            index, point = self._owners[row], self._centres[row]
        else:
            index, point = rng.integers(len(self.split)), rng.random(2)
        part = load_sample(self.split, self.images, int(index))
        pixels = np.array(part.image.shape[1::-1])
        gain = settings.size / pixels.max() * math.exp(rng.uniform(*np.log(settings.zoom)))
        extent, mirrored = pixels * gain, np.array([rng.random() < settings.flip, False])
        # The point falls anywhere in the window; then the image slides until it fills the window, or lies inside it.
        corner = rng.uniform(*window) - np.where(mirrored, 1 - point, point) * extent
        corner = np.clip(corner, *np.sort([window[0], window[1] - extent], axis=0))
        shown = np.clip([corner, corner + extent], *window).round().astype(int)
        return Piece(part, np.where(mirrored, -gain, gain), corner + mirrored * extent, shown)


def fitted_pixels(split: Split, size: int) -> int:
    """The pixels of all images, once each has this long side."""
    return round(size**2 * (split.shapes.min(1) / split.shapes.max(1)).sum())
