"""Generated inputs. Each function writes into the current folder."""

from __future__ import annotations

import os
from fractions import Fraction
from pathlib import Path

import cv2
import indexing
import numpy as np
import rasterio
import yaml
from rasterio.windows import Window

from sora_det.common.files import write_file
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scenes import draw_scene
from sora_det.evaluation.results import write_results
from sora_det.geometry.resize import Shape
from sora_det.media.images import read_image, write_jpeg
from sora_det.media.video import VideoWriter
from suite.results import make_detections, write_coco

_PICTURES = 8
_RATE = 25
_BLOCK = 512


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
    """Detections for the val split: `predictions.json`, and the same with its annotations in COCO's files."""
    split, rng = open_dataset(data).split("val"), np.random.default_rng(0)
    detections = [make_detections(split, image, rng) for image in range(len(split))]
    write_coco(Path(), split, write_results(split, detections, ".")[0])


def mosaic(photo: Path, shape: Shape) -> None:
    """`mosaic.jpg`: the photo repeated."""
    pixels = read_image(photo)
    write_jpeg("mosaic.jpg", pixels.take(range(shape[0]), 0, mode="wrap").take(range(shape[1]), 1, mode="wrap"))


def geotiff(photo: Path, side: int, strips: bool = False) -> None:
    """`map.tif`: the photo repeated at 5 cm per pixel, JPEG-compressed, in blocks or in GDAL's default strips."""
    layout = {"blockysize": 16} if strips else {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.05, 0, 500000, 0, -0.05, 5000000)}
    storage = {"dtype": "uint8", "compress": "jpeg", "photometric": "ycbcr", "BIGTIFF": "YES"}
    row = read_image(photo).transpose(2, 0, 1).take(np.arange(side), axis=2, mode="wrap")
    with (
        rasterio.Env(GDAL_CACHEMAX=128 << 20),
        rasterio.open("map.tif", "w", "GTiff", side, side, 3, **layout, **place, **storage) as file,
    ):
        for top in range(0, side, _BLOCK):
            rows = np.arange(top, min(top + _BLOCK, side))
            file.write(row.take(rows, axis=1, mode="wrap"), window=Window(0, top, side, len(rows)))


def video(photo: Path, frames: int) -> None:
    """`video.mp4`: the photo drifting sideways."""
    pixels = read_image(photo)
    with VideoWriter(Path("video.mp4"), Fraction(_RATE), pixels.shape[:2]) as writer:
        for index in range(frames):
            writer.write(np.roll(pixels, 2 * index, 1), index / _RATE)
