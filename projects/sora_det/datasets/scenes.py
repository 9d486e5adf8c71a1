"""Drawn aerial scenes with exact labels, for the demo and for tests: fields, a road with cars, a river with boats."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from sora_det.common.files import write_file
from sora_det.datasets.augment import Sample
from sora_det.geometry.boxes import intersection, to_xywh
from sora_det.media.images import write_jpeg

CLASSES = ("car", "boat", "tent")

_PAINTS = ((232, 232, 236), (226, 228, 230), (28, 30, 36), (168, 30, 32), (36, 66, 140), (150, 154, 160))
_CANVAS = ((240, 130, 30), (240, 210, 50), (40, 120, 220))
_SPRITE = 64


def draw_scene(seed: int, shape: tuple[int, int] = (320, 320), length: float = 36) -> Sample:
    """A scene of `shape` (height, width) seen from above, in which a car is about `length` pixels long."""
    rng = np.random.default_rng(seed)
    height, width = shape
    image = np.array([84, 108, 62]) + _texture(rng, shape, 60, 12) * [1.4, 1, 0.8] + _texture(rng, shape, 4, 7)
    road, river = rng.uniform(0.25, 0.75) * height, rng.uniform(0.2, 0.8) * width
    y, x = np.mgrid[:height, :width]
    water = np.abs(x - river + 0.2 * length * np.sin(y / length)) < 1.4 * length
    image[water] = (np.array([48, 84, 104]) + _texture(rng, shape, 6, 4))[water]
    across = np.abs(y - road) / length
    image[across < 1.75] = (158 + _texture(rng, shape, 3, 4))[across < 1.75]
    image[across < 1.5] = (104 + _texture(rng, shape, 20, 3))[across < 1.5]
    image[(np.abs(across - 0.75) < 0.025) & (x // length % 2 == 0) | (across < 0.025)] = 220

    boxes, labels = np.zeros((0, 4), np.float32), []
    for _ in range(round(0.4 * height * width / length**2)):
        centre = rng.uniform(0.7 * length, np.array([width, height]) - 0.7 * length)
        off_road, off_river = abs(centre[1] - road) / length, abs(centre[0] - river) / length
        if off_road < 1.5:
            lane = (centre[1] - road) / length // 0.75
            label, angle = 0, 180 * (lane < 0) + rng.normal(0, 2)
            centre[1] = road + (lane + 0.5) * 0.75 * length
        elif off_road > 2.4 and off_river < 0.9:
            label, angle = 1, rng.choice([90, 270]) + rng.normal(0, 15)
        elif off_road > 2.4 and off_river > 2.2 and rng.random() < 0.4:
            label, angle = 2, rng.uniform(0, 90)
        else:
            continue
        box = _paste(image, _sprite(label, rng), centre, angle, length * rng.uniform(0.9, 1.1), boxes)
        if box is not None:
            boxes = np.concatenate([boxes, box[None]], dtype=np.float32)
            labels.append(label)
    image = cv2.GaussianBlur(image, (0, 0), 0.5) + rng.normal(0, 2, image.shape)
    return Sample(image.clip(0, 255).astype(np.uint8), boxes, np.array(labels, np.int64), boxes[:0])


def write_scenes(folder: Path, train: int, val: int, size: int = 320, length: float = 36) -> Path:
    """A YOLO data set of square scenes."""
    for seed in range(train + val):
        split, scene = "train" if seed < train else "val", draw_scene(seed, (size, size), length)
        write_jpeg(folder / "images" / split / f"{seed:04d}.jpg", scene.image)
        boxes = to_xywh(scene.boxes / size)
        boxes[:, :2] += boxes[:, 2:] / 2
        rows = (
            f"{label} {' '.join(f'{v:.6f}' for v in box)}\n" for label, box in zip(scene.labels, boxes, strict=True)
        )
        write_file(folder / "labels" / split / f"{seed:04d}.txt", "".join(rows))
    write_file(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n")
    return folder


def _texture(rng: np.random.Generator, shape: tuple[int, int], grain: int, strength: float) -> np.ndarray:
    coarse = rng.normal(0, strength, (shape[0] // grain + 2, shape[1] // grain + 2))
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)[..., None]


def _sprite(label: int, rng: np.random.Generator) -> np.ndarray:
    """An RGBA picture of one object, pointing right."""
    sprite = np.zeros((_SPRITE, _SPRITE, 4), np.float32)

    def fill(colour: object, *upper: tuple[int, int]) -> None:
        """A shape that is symmetric about the long axis, given by half of its outline."""
        outline = [(x, 32 - y) for x, y in upper] + [(x, 31 + y) for x, y in reversed(upper)]
        cv2.fillPoly(sprite, [np.array(outline, np.int32)], [*np.broadcast_to(np.array(colour), 3).tolist(), 1])

    if label == 0:
        paint = np.array(_PAINTS[rng.integers(len(_PAINTS))])
        fill(paint * 0.7, (0, 8), (3, 13), (8, 14), (54, 14), (61, 11), (63, 6))
        fill(paint, (2, 8), (5, 12), (54, 12), (61, 8))
        fill(paint * 0.8, (42, 16), (44, 16))
        fill((24, 30, 38), (8, 7), (11, 11), (44, 12), (48, 9), (50, 3))
        fill(paint * 0.96 + 8, (17, 8), (20, 9), (37, 9), (39, 5))
        if rng.random() < 0.5:
            fill((22, 24, 30), (29, 6), (35, 6))
    elif label == 1:
        fill(238, (0, 9), (34, 11), (52, 7), (63, 0))
        fill((150, 104, 60), (4, 6), (34, 8), (44, 5))
        fill(210, (20, 6), (30, 6))
    else:
        canvas = np.array(_CANVAS[rng.integers(len(_CANVAS))])
        fill(canvas, (14, 18), (50, 18))
        fill(canvas * 0.7, (14, 18), (32, 0))
        fill(canvas * 0.85, (32, 0), (50, 18))
    return sprite


def _paste(
    image: np.ndarray, sprite: np.ndarray, centre: np.ndarray, angle: float, length: float, taken: np.ndarray
) -> np.ndarray | None:
    """Draw the sprite and its shadow and return its box, unless it would leave the image or touch a `taken` box."""
    side = round(1.3 * length)
    matrix = cv2.getRotationMatrix2D((_SPRITE / 2, _SPRITE / 2), angle, 4 * length / _SPRITE)
    matrix[:, 2] += 2 * side - _SPRITE // 2
    patch = cv2.resize(cv2.warpAffine(sprite, matrix, (4 * side,) * 2), (side, side), interpolation=cv2.INTER_AREA)
    left, top = (centre - side / 2).round().astype(int)
    x, y, w, h = cv2.boundingRect((patch[..., 3] > 0.5).astype(np.uint8))
    box = np.array([left + x, top + y, left + x + w, top + y + h])
    area = image[max(top, 0) : top + side, max(left, 0) : left + side]
    if area.shape[:2] != (side, side) or intersection(box + np.array([-2, -2, 2, 2]), taken).any():
        return None
    shift = max(1, round(length / 16))
    area *= (
        1 - 0.65 * cv2.GaussianBlur(np.roll(patch[..., 3], (shift, shift // 2), (0, 1)), (0, 0), shift / 2)[..., None]
    )
    area[...] = area * (1 - patch[..., 3:]) + patch[..., :3]
    return box
