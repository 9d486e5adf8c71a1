"""Rotation as augmentation, and what it does to labels. A `matrix` is a `(2, 3)` affine map of x and y."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sora_det.geometry import oriented
from sora_det.geometry.boxes import expand_ranges

_REGION_TILE, _MOST_TILES = 24, 12


class Turn(NamedTuple):
    """A rotation by `angle` radians, clockwise, about `pivot`. The boxes of `round_classes`, a mask, stay upright."""

    angle: float
    pivot: np.ndarray
    round_classes: np.ndarray | None = None

    @property
    def matrix(self) -> np.ndarray:
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        rotation = np.array([[cos, -sin], [sin, cos]])
        return np.column_stack([rotation, self.pivot - rotation @ self.pivot])

    def after(self, matrix: np.ndarray) -> np.ndarray:
        """The map that applies `matrix` and then this."""
        return self.matrix @ np.vstack([matrix, [0, 0, 1]])

    def source(self, window: np.ndarray) -> np.ndarray:
        """The upright region whose turn covers `window`. The rows of both are two corners."""
        back = self._replace(angle=-self.angle).matrix
        return oriented.bounds(move_oriented(oriented.from_xyxy(window.reshape(1, 4)), back)).reshape(2, 2)


def check_rotation(degrees: float, chance: float) -> None:
    if not 0 <= degrees <= 180:
        raise ValueError(f"rotate is {degrees}; give degrees from 0 to 180")
    if not 0 <= chance <= 1:
        raise ValueError(f"rotate_chance is {chance}; give a share from 0 to 1")


def draw_turn(
    degrees: float, chance: float, pivot: np.ndarray, round_classes: np.ndarray | None, rng: np.random.Generator
) -> Turn | None:
    """By `chance`, a turn of up to `degrees` either way. At 0 degrees no random number is drawn."""
    if not degrees or rng.random() >= chance:
        return None
    return Turn(math.radians(rng.uniform(-degrees, degrees)), pivot, round_classes)


def move_oriented(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """float64 `(N, 5)` oriented boxes under a map that keeps right angles, mirrored or not."""
    linear, cos, sin = matrix[:, :2].astype(np.float64), np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    along, across = linear @ [cos, sin], linear @ [-sin, cos]
    sides = boxes[:, 2] * np.hypot(*along), boxes[:, 3] * np.hypot(*across)
    return np.column_stack([boxes[:, :2] @ linear.T + matrix[:, 2], *sides, np.arctan2(along[1], along[0])])


def move_regions(regions: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """xyxy boxes that cover these, once moved. A turned region is cut into tiles, whose bounds take in little else."""
    if matrix[0, 1]:
        sides = regions[:, 2:] - regions[:, :2]
        counts = np.ceil(sides * np.hypot(*matrix[:, 0]) / _REGION_TILE).clip(0, _MOST_TILES).astype(np.int64)
        owners, places = expand_ranges(counts.prod(1))
        steps = sides[owners] / counts[owners]
        corners = regions[owners, :2] + steps * np.column_stack(np.divmod(places, counts[owners, 1]))
        regions = np.hstack([corners, corners + steps])
    return oriented.bounds(move_oriented(oriented.from_xyxy(regions), matrix))
