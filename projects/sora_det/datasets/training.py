"""Training samples. Each depends on its `Draw` alone, so workers, ranks and resuming cannot change it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import Augmentation, Sample, compose, jitter_colours, mix
from sora_det.datasets.training_images import TrainingImages

__all__ = ["Augmentation", "Draw", "Sample", "TrainingSet"]

_OVERSIZE = 1.5
"""An image that is longer than this many inputs is seen a window at a time."""


class Draw(NamedTuple):
    """One sample of a run of `epochs` epochs (0: not known). An `index` past the last image counts round again."""

    epoch: int
    index: int  # type: ignore[assignment]
    seed: int = 0
    epochs: int = 0


class TrainingSet:
    """Augmented square samples of a split. An epoch has one for each image, or for each input's worth of a mosaic."""

    def __init__(self, split: Split, augmentation: Augmentation, images: TrainingImages | None = None) -> None:
        self.split = split
        self.augmentation = augmentation
        self.images = TrainingImages(split, augmentation.size) if images is None else images
        inputs = split.shapes * self.images.zooms[:, None] / augmentation.size
        self._by_window = inputs.max(1) > _OVERSIZE
        counts = np.where(self._by_window, np.ceil(inputs).prod(1), 1).astype(np.int64)
        self._indices = np.repeat(np.arange(len(split)), counts)
        self._label_sets = self.images.label_sets[self._indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, draw: Draw) -> Sample:
        settings = self.augmentation
        rng = np.random.default_rng([draw.seed, draw.epoch, draw.index])
        closed = draw.epochs and draw.epoch >= draw.epochs - min(settings.close_mosaic, draw.epochs // 4)
        index = int(self._indices[draw.index % len(self)])
        if closed or rng.random() >= settings.mosaic:
            sample = self._compose([index], rng)
        else:
            alike = self._indices[self._label_sets == self.images.label_sets[index]]
            sample = self._mosaic(index, alike, rng)
            if rng.random() < settings.mixup:
                sample = mix(sample, self._mosaic(int(alike[rng.integers(len(alike))]), alike, rng), rng)
        jitter_colours(sample.image, settings.hsv, rng)
        return sample._replace(known=self.images.known(index))

    def _mosaic(self, index: int, alike: np.ndarray, rng: np.random.Generator) -> Sample:
        return self._compose(rng.permutation([index, *alike[rng.integers(len(alike), size=3)]]).tolist(), rng)

    def _compose(self, indices: list[int], rng: np.random.Generator) -> Sample:
        parts, long_sides = zip(*(self._load(index, rng) for index in indices), strict=True)
        return compose(parts, self.augmentation, rng, long_sides, self.images.point_side, self.images.round_classes)

    def _load(self, index: int, rng: np.random.Generator) -> tuple[Sample, float]:
        """An image or a window of it, and its long side in input pixels."""
        sides, zoom, region = self.split.shapes[index, ::-1], self.images.zooms[index], None
        if self._by_window[index]:
            window = np.minimum(sides, self.augmentation.size / zoom)
            boxes = self.split.objects(index)[0]
            point = boxes[rng.integers(len(boxes)), :2] if len(boxes) and rng.random() < 0.5 else rng.random(2) * sides
            corner = np.clip(point - rng.random(2) * window, 0, sides - window)
            region = np.array([corner, corner + window])
        sample, covered = self.images.load(index, region)
        return sample, float((covered[1] - covered[0]).max() * zoom)
