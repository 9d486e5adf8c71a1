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
from sora_det.datasets.augment import Piece, Sample, assemble, check_side, check_zoom, jitter_colours, transpose
from sora_det.datasets.objects import Objects
from sora_det.datasets.rotation import check_rotation, draw_turn
from sora_det.datasets.training import Draw
from sora_det.datasets.training_images import TrainingImages


@dataclass(frozen=True)
class Cropping:
    """Attributes:

    side: of the square crop.
    per_epoch: the crops in an epoch; by default as many as would cover the images once.
    zoom: the range of the random zoom, which is uniform in its logarithm.
    mosaic: the chance that a crop is made of four pieces instead of one.
    on_objects: the chance that a piece is placed over an object instead of anywhere.
    rarity: 0 draws every object equally often, and 1 every class.
    turn: whether crops take every quarter turn, as views from straight above may.
    flip, hsv, rotate, rotate_chance: as in `Augmentation`.
    """

    side: int = 224
    per_epoch: int | None = None
    zoom: Sequence[float] = (0.6, 1.6)
    mosaic: float = 1.0
    on_objects: float = 0.8
    rarity: float = 0.5
    turn: bool = False
    flip: float = 0.5
    hsv: Sequence[float] = (0.015, 0.7, 0.4)
    rotate: float = 0
    rotate_chance: float = 0.5

    def __post_init__(self) -> None:
        check_side("side", self.side)
        if self.per_epoch is not None and not (isinstance(self.per_epoch, int) and self.per_epoch > 0):
            raise ValueError(f"per_epoch is {self.per_epoch}; give a whole number above 0")
        check_zoom("zoom", self.zoom)
        check_rotation(self.rotate, self.rotate_chance)

    @property
    def detail(self) -> float:
        """Enough detail for the greater zooms, while the lesser ones still read every pixel."""
        return min(self.zoom[1], 2 * self.zoom[0])


class CropSet:
    """Augmented crops of a split."""

    def __init__(self, split: Split, settings: Cropping, images: TrainingImages) -> None:
        self.split, self.settings, self.images = split, settings, images
        objects = Objects.of(split)
        self._owners, labels = objects.images, objects.labels
        self._centres = (objects.boxes[:, :2] + objects.boxes[:, 2:]) / 2 / split.shapes[self._owners, ::-1]
        pixels = split.shapes.prod(1) * images.zooms**2
        self._length = settings.per_epoch or math.ceil(round(pixels.sum()) / settings.side**2)

        # For each set of labelled classes: the running odds of its objects, and of its images.
        odds, sets = np.bincount(labels)[labels] ** -float(settings.rarity), images.label_sets
        self._odds = [
            (np.cumsum(odds * (sets[self._owners] == each)), np.cumsum(pixels * (sets == each)))
            for each in range(sets.max() + 1)
        ]
        self._set_odds = np.cumsum([math.sqrt(by_image[-1]) for _, by_image in self._odds])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, draw: Draw) -> Sample:
        settings, side = self.settings, self.settings.side
        rng = np.random.default_rng([draw.seed, draw.epoch, draw.index])
        cuts = [[0, side]] * 2
        if rng.random() < settings.mosaic:
            cuts = [[0, cut, side] for cut in rng.integers(side // 4, 3 * side // 4, 2).tolist()]
        by_object, by_image = self._odds[_pick(self._set_odds, rng)]
        pieces = []
        for spans in product(*map(pairwise, cuts)):
            if by_object[-1] and rng.random() < settings.on_objects:
                row = _pick(by_object, rng)
                index, point = int(self._owners[row]), self._centres[row]
            else:
                index, point = _pick(by_image, rng), rng.random(2)
            pieces.append(self._piece(index, point, np.array(spans).T, rng))
        sample = assemble(pieces, side, self.images.point_side)
        jitter_colours(sample.image, settings.hsv, rng)
        if settings.turn and rng.random() < 0.5:
            sample = transpose(sample)
        return sample._replace(known=self.images.known(index))

    def _piece(self, index: int, point: np.ndarray, window: np.ndarray, rng: np.random.Generator) -> Piece:
        """Show in `window` the part of an image around `point`, which is in shares of its sides."""
        settings, sides = self.settings, self.split.shapes[index, ::-1]
        zoom = self.images.zooms[index] * math.exp(rng.uniform(*np.log(settings.zoom)))
        extent, mirrored = sides * zoom, rng.random(2) < [settings.flip, settings.turn / 2]
        # The point falls anywhere in the window; then the image slides until it fills the window, or lies inside it.
        corner = rng.uniform(*window) - np.where(mirrored, 1 - point, point) * extent
        corner = np.clip(corner, *np.sort([window[0], window[1] - extent], axis=0))
        shown = np.clip([corner, corner + extent], *window).round().astype(int)
        gain, offset = np.where(mirrored, -zoom, zoom), corner + mirrored * extent
        # A rotation about the point keeps its object in the window.
        pivot = offset + gain * point * sides
        turn = draw_turn(settings.rotate, settings.rotate_chance, pivot, self.images.round_classes, rng)
        shown, needed = (shown, shown) if turn is None else (window, turn.source(window))
        margin = np.array([[-2], [2]]) / min(zoom, 1)  # for the interpolation
        part, covered = self.images.load(index, np.sort((needed - offset) / gain, axis=0) + margin)
        part_gain = gain * (covered[1] - covered[0]) / part.image.shape[1::-1]
        return Piece(part, part_gain, offset + gain * covered[0], shown, turn)


def _pick(running_odds: np.ndarray, rng: np.random.Generator) -> int:
    return int(np.searchsorted(running_odds, rng.random() * running_odds[-1], side="right"))
