"""Frames of empty ground, with drawn boulders, and with people and vehicles pasted in at any angle."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np
from cutouts import PEOPLE, VEHICLES, Cutout

HEIGHT, WIDTH = 768, 1344
PATCH = 192


def scene(
    grounds: Sequence[np.ndarray], cutouts: Sequence[Sequence[Cutout]], rng: np.random.Generator
) -> tuple[np.ndarray, list[tuple[np.ndarray, int]]]:
    """A frame, and each object's xyxy box and class. Each group of `cutouts` is pasted about equally often."""
    image = np.vstack(
        [np.hstack([_ground(grounds, rng) for _ in range(WIDTH // PATCH)]) for _ in range(HEIGHT // PATCH)]
    ).astype(np.float32)
    for corner in rng.integers(0, [HEIGHT - PATCH, WIDTH - PATCH], (9, 2)):
        _draw_boulders(image[corner[0] : corner[0] + PATCH, corner[1] : corner[1] + PATCH], rng)
    taken, objects = np.zeros((HEIGHT, WIDTH), bool), []
    for group in rng.integers(len(cutouts), size=110):
        cutout = cutouts[group][rng.integers(len(cutouts[group]))]
        box = _paste(image, taken, cutout, rng)
        if box is not None and cutout.label >= 0:
            objects.append((box, cutout.label))
    return image.clip(0, 255).astype(np.uint8), objects


def _ground(grounds: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """The busiest of three patches of one photo, at any zoom, turn and contrast."""
    ground = grounds[rng.integers(len(grounds))]
    side = min(int(PATCH * np.exp(rng.uniform(np.log(0.6), np.log(2.5)))), *ground.shape[:2])
    corners = rng.integers(0, np.array(ground.shape[:2]) - side + 1, (3, 2))
    patch = max((ground[y : y + side, x : x + side] for y, x in corners), key=lambda each: each[::4, ::4, 1].std())
    patch = np.rot90(cv2.resize(patch, (PATCH, PATCH), interpolation=cv2.INTER_AREA), rng.integers(4))
    mean = patch.mean()
    return (patch - mean) * rng.uniform(0.9, 1.8) + (mean + rng.uniform(70, 150)) / 2


def _draw_boulders(patch: np.ndarray, rng: np.random.Generator) -> None:
    """A few or a field of rough stones, lit from one side, with their shadows. `patch` is changed."""
    heights, tones = np.zeros((2, PATCH, PATCH), np.float32)
    size, spread = np.exp(rng.uniform(np.log(3), np.log(14))), rng.uniform(25, 45, 2)
    for _ in range(int(np.exp(rng.uniform(np.log(4), np.log(4000 / size**1.5))))):
        radii = size * rng.lognormal(0, 0.35) * rng.uniform(0.6, 1.4, 2)
        corners = rng.normal(size=(7, 2))
        corners = corners / np.linalg.norm(corners, axis=1, keepdims=True) * radii + rng.normal(PATCH / 2, spread)
        hull = cv2.convexHull(corners.astype(np.int32))
        cv2.fillConvexPoly(heights, hull, (float(radii.mean() * rng.uniform(0.5, 1.2)),))
        cv2.fillConvexPoly(tones, hull, (rng.uniform(0.6, 1.25),))
    stone = cv2.GaussianBlur((heights > 0).astype(np.float32), (3, 3), 0.6)[..., None]
    grain = cv2.GaussianBlur(rng.normal(size=heights.shape).astype(np.float32), (0, 0), rng.uniform(0.8, 2))
    relief = cv2.GaussianBlur(heights, (0, 0), size / 5) + grain * rng.uniform(1, 3)
    bearing, reach = rng.uniform(0, 2 * np.pi), rng.uniform(0.2, 1.6)
    sun = np.array([np.cos(bearing), np.sin(bearing)])
    light = 1 + 0.35 * np.tanh(np.tensordot(sun, np.gradient(relief), 1))
    horizon = np.max(
        [
            np.roll(heights, (sun * step).round().astype(int), (0, 1)) - step / reach
            for step in size * np.r_[0.2:1.7:0.25]
        ],
        0,
    )
    shadow = cv2.GaussianBlur((horizon > heights).astype(np.float32), (3, 3), 0.8)
    colour = rng.uniform(80, 200) * (1 + rng.uniform(-0.08, 0.2) * np.array([1, 0, -1]))
    patch += stone * ((cv2.dilate(tones, np.ones((3, 3), np.uint8)) * light)[..., None] * colour - patch)
    patch *= 1 - rng.uniform(0.3, 0.8) * shadow[..., None]


def _paste(image: np.ndarray, taken: np.ndarray, cutout: Cutout, rng: np.random.Generator) -> np.ndarray | None:
    """Paste a cutout where nothing is yet, and return its box. A fifth of the vehicles are partly covered."""
    length = np.ptp(cutout.outline, axis=0).max()
    wanted = np.exp(rng.uniform(*np.log((28, 110) if cutout.label in VEHICLES else (10, 30))))
    zoom = min(wanted / length, 1.5)
    side = int(np.hypot(*cutout.alpha.shape) * zoom) + 4
    y, x = rng.integers(0, [HEIGHT - side, WIDTH - side])
    matrix = cv2.getRotationMatrix2D(np.array(cutout.alpha.shape[::-1]) / 2, rng.uniform(0, 360), zoom)
    matrix[:, 2] += side / 2 - np.array(cutout.alpha.shape[::-1]) / 2
    outline = (cutout.outline - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5 + [x, y]  # OpenCV counts from centres
    box = np.r_[outline.min(0), outline.max(0)]
    left, top, right, bottom = box.round().astype(int)
    if taken[top:bottom, left:right].any():
        return None
    taken[top:bottom, left:right] = True
    layers = np.dstack([cutout.pixels.astype(np.float32), cutout.alpha])
    if zoom < 0.8:
        layers = cv2.GaussianBlur(layers, (0, 0), 0.35 / zoom)
    layers = cv2.warpAffine(layers, matrix, (side, side))
    alpha, under = layers[..., 3:], image[y : y + side, x : x + side]
    if cutout.label in VEHICLES and rng.random() < 0.2:
        noise = (
            cv2.resize(rng.normal(size=(4, 4)), (side, side)) + cv2.resize(rng.normal(size=(20, 20)), (side, side)) / 2
        )
        alpha = alpha * (noise > np.quantile(noise[alpha[..., 0] > 0.5], rng.uniform(0.2, 0.55)))[..., None]
    under += alpha * (layers[..., :3] * rng.uniform(0.8, 1.15) - under)
    return box


def groups(cutouts: Sequence[Cutout]) -> list[list[Cutout]]:
    """People, vehicles and clutter, as far as there are any."""
    kinds = ([each for each in cutouts if each.label in labels] for labels in (PEOPLE, VEHICLES, (-1,)))
    return [kind for kind in kinds if kind]
