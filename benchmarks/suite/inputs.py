"""Generated inputs. Each function writes into the current folder."""

from __future__ import annotations

import json
import os
from fractions import Fraction
from pathlib import Path

import cv2
import indexing
import numpy as np
import raster
import scoring
import yaml

from sora_det.common.files import write_file
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scenes import draw_scene
from sora_det.evaluation.results import write_results
from sora_det.geometry.resize import Shape
from sora_det.media.images import read_image, write_jpeg
from sora_det.media.video import VideoWriter

_PICTURES = 8
_RATE = 25


def paint(
    rng: np.random.Generator, shape: Shape, objects: int, side: float, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ground with detail at every scale and patches about `side` px wide, and their rows in YOLO's form."""
    height, width = shape
    image = np.zeros((height, width, 3), np.uint8)
    for grain in (2, 8, 32):
        coarse = rng.integers(0, 80, (height // grain + 2, width // grain + 2, 3), np.uint8)
        image += cv2.resize(coarse, (width, height))
    sides = (side * rng.lognormal(0, 0.4, (objects, 2))).clip(3, (0.9 * width, 0.9 * height))
    corners = rng.uniform(0, (width, height) - sides)
    for (left, top), (across, down) in zip(corners.astype(int), sides.astype(int), strict=True):
        image[top : top + down, left : left + across] = rng.integers(256, size=3)
    boxes = np.hstack([corners + sides / 2, sides]) / np.tile((width, height), 2)
    return image, np.column_stack([rng.integers(classes, size=objects), boxes])


def scenes(train: int, val: int, *, shape: Shape, objects: int, side: float, classes: int) -> None:
    """A YOLO data set. A split's first few scenes are repeated, so ten times the images are ten times the work."""
    rng = np.random.default_rng(0)
    for split, count in (("val", val), ("train", train)):
        for index in range(count):
            image, labels = Path(f"images/{split}/{index:05}.jpg"), Path(f"labels/{split}/{index:05}.txt")
            if index < _PICTURES:
                pixels, rows = paint(rng, shape, objects, side, classes)
                write_jpeg(image, pixels)
                write_file(labels, "".join("{:g} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows))
            else:
                for file in (image, labels):
                    os.link(file.with_stem(f"{index % _PICTURES:05}"), file)
    names = [f"class{number}" for number in range(classes)]
    description = {"train": "images/train" if train else "images/val", "val": "images/val", "names": names}
    write_file("data.yaml", yaml.safe_dump(description))


def street(shape: Shape) -> None:
    """`street.jpg`: a drawn scene, in which trained weights find something."""
    write_jpeg("street.jpg", draw_scene(0, shape).image)


def annotations(format: str, files: int) -> None:
    indexing.generate(Path("data"), format, files)


def results(data: Path) -> None:
    """Detections for the val split: `predictions.json`, and the same with its truth in COCO's files."""
    split, rng = open_dataset(data).split("val"), np.random.default_rng(0)
    found = [scoring.make_detections(split, image, rng) for image in range(len(split))]
    scoring.write_coco(Path(), split, write_results(split, found, ".")[0])
    ground_truth = json.loads(Path("truth.json").read_bytes())
    for image, (height, width) in zip(ground_truth["images"], split.shapes.tolist(), strict=True):
        image.update(height=height, width=width)
    write_file("truth.json", json.dumps(ground_truth))


def mosaic(photo: Path, shape: Shape) -> None:
    """`mosaic.jpg`: the photo repeated."""
    pixels = read_image(photo)
    write_jpeg("mosaic.jpg", pixels.take(range(shape[0]), 0, mode="wrap").take(range(shape[1]), 1, mode="wrap"))


def geotiff(photo: Path, side: int) -> None:
    raster.write_raster(Path("map.tif"), read_image(photo), side, strips=False)


def video(photo: Path, frames: int) -> None:
    """`video.mp4`: the photo drifting sideways."""
    pixels = read_image(photo)
    with VideoWriter(Path("video.mp4"), Fraction(_RATE), pixels.shape[:2]) as writer:
        for index in range(frames):
            writer.write(np.roll(pixels, 2 * index, 1), index / _RATE)
