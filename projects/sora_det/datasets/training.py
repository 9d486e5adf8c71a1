"""Training samples. Each depends on its `Draw` alone, so workers, ranks and resuming cannot change it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import Augmentation, Sample, compose, jitter_colours, mix
from sora_det.datasets.image_cache import ImageCache
from sora_det.geometry.resize import rescale_boxes

__all__ = ["Augmentation", "Draw", "Sample", "TrainingSet", "load_sample"]


class Draw(NamedTuple):
    """One sample of a run of `epochs` epochs (0: not known). An `index` past the last image counts round again."""

    epoch: int
    index: int  # type: ignore[assignment]
    seed: int = 0
    epochs: int = 0


class TrainingSet:
    """Augmented square samples of a split."""

    def __init__(self, split: Split, augmentation: Augmentation, images: ImageCache | None = None) -> None:
        self.split = split
        self.augmentation = augmentation
        self.images = ImageCache(split, augmentation.size) if images is None else images

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, draw: Draw) -> Sample:
        settings = self.augmentation
        rng = np.random.default_rng([draw.seed, draw.epoch, draw.index])
        closed = draw.epochs and draw.epoch >= draw.epochs - min(settings.close_mosaic, draw.epochs // 4)
        index = draw.index % len(self)
        if closed or rng.random() >= settings.mosaic:
            sample = compose([self._load(index)], settings, rng)
        else:
            sample = self._mosaic(index, rng)
            if rng.random() < settings.mixup:
                sample = mix(sample, self._mosaic(int(rng.integers(len(self))), rng), rng)
        jitter_colours(sample.image, settings.hsv, rng)
        return sample

    def _mosaic(self, index: int, rng: np.random.Generator) -> Sample:
        indices = rng.permutation([index, *rng.integers(len(self), size=3)])
        return compose([self._load(each) for each in indices], self.augmentation, rng)

    def _load(self, index: int) -> Sample:
        return load_sample(self.split, self.images, index)


def load_sample(split: Split, images: ImageCache, index: int) -> Sample:
    """A cached image, with its annotations at that scale."""
    image = images[index]
    shapes = split.shapes[index], image.shape[:2]
    boxes, labels = split.objects(index)
    return Sample(image, rescale_boxes(boxes, *shapes), labels, rescale_boxes(split.ignored(index), *shapes))
