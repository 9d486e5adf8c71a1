"""The scale at which training shows a data set's objects to the network."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from sora_det.datasets.annotations import Split
from sora_det.datasets.objects import Objects
from sora_det.geometry.resize import MAX_FRAME, PAD_MULTIPLE, has_camera_aspect
from sora_det.geometry.training_scale import Scale

LEAST_SIZE = 384
"""Images are not shrunk below this, however large their objects."""
GREATEST_SIZE = 4096
MAX_CHIP = 2048
"""A longer image that is no camera frame is a mosaic: no `size` can show it whole."""
MAX_ENLARGEMENT = 1.5
PASSES = 1.5
"""Objects are shown larger than their least only while the run still covers the images this often."""

_SPARSE_POINT_SIDE = 32


def measure_scale(split: Split, size: int, zoom: float | None = None) -> Scale:
    """The scale at which a typical image has a long side of `size`, or else is resized by `zoom`.

    For mosaics `size` is only the side of a tile, and the zoom follows their objects.
    """
    if zoom is None and is_mosaic(split):
        zoom = choose_zoom(split)
    frames, zoom = zoom is None and _are_frames(split), zoom or size / typical_side(split)
    gsd = None if frames else _typical_gsd(split)
    scale = Scale(frames, zoom, gsd and gsd / zoom)
    objects = Objects.of(split)
    if split.geometry == "point":
        sides = np.full(len(objects.labels), point_side(split, objects) * zoom)
    else:
        sides = np.sqrt(objects.sides.prod(1)) * zoom * _relative_zooms(split, frames)[objects.images]
    order = np.argsort(objects.labels, kind="stable")
    by_class = np.split(sides[order], np.searchsorted(objects.labels[order], np.arange(1, len(split.classes))))
    return replace(scale, object_sides=tuple(round(float(np.median(each)), 2) if len(each) else 0 for each in by_class))


def image_zooms(split: Split, size: int, scale: Scale) -> np.ndarray:
    """`(I,)`: input pixels per pixel of each image. `sora_det.inference.scale` applies the same rule."""
    long_sides = split.shapes.max(1)
    zooms = np.where(scale.frames & (long_sides <= MAX_FRAME), size / long_sides, scale.zoom)
    if scale.gsd and split.gsds is not None:
        zooms = np.where(np.isnan(split.gsds), zooms, split.gsds / scale.gsd)
    return zooms


def input_pixels(split: Split, size: int, scale: Scale) -> int:
    """The pixels of all images, at that scale."""
    return round(float((split.shapes.prod(1) * image_zooms(split, size, scale) ** 2).sum()))


def typical_side(split: Split) -> float:
    """The median long side, in pixels of a typical resolution."""
    return float(np.median(split.shapes.max(1) * _relative_zooms(split, frames=False)))


def is_mosaic(split: Split) -> bool:
    return split.windows is not None or (typical_side(split) > MAX_CHIP and not _are_frames(split))


def choose_zoom(split: Split, object_pixels: Sequence[float] = (10, 24), budget: float = 0) -> float:
    """Input pixels per pixel of a typical image.

    A quarter of the objects end up under some size in the range `object_pixels`: the least for a short run, and
    more as the `budget`, in pixels trained on, allows. Camera frames are enlarged only to reach the least.
    """
    frames = _are_frames(split)
    relative, native = _relative_zooms(split, frames), typical_side(split)
    objects = Objects.of(split)
    sides = np.sqrt(_object_sides(split, objects).prod(1)) * relative[objects.images]
    if not len(sides):
        return 1.0
    least, greatest = np.array(object_pixels) / np.percentile(sides, 25)
    affordable = np.sqrt(budget / PASSES / (split.shapes.prod(1) * relative**2).sum())
    ample = min(affordable, greatest, 1 if frames else max(1, (least + greatest) / 2))
    floor = 0 if is_mosaic(split) else min(1, LEAST_SIZE / native)
    return float(min(max(least, ample, floor), MAX_ENLARGEMENT))


def choose_side(split: Split, size: int, scale: Scale, least: int) -> int:
    """The crop's side: at least `least`, twice as long as nine in ten objects, and within the image."""
    objects = Objects.of(split)
    lengths = _object_sides(split, objects).max(1) * image_zooms(split, size, scale)[objects.images]
    return rounded(min(max(least, 2 * np.percentile(lengths, 90)), size))


def point_side(split: Split, objects: Objects | None = None) -> float:
    """The side of the box that stands for a point, in pixels of a typical image: the spacing of close neighbours.

    Objects that crowd each other, as trees do, show their size by it. Scattered ones only set a bound.
    """
    from scipy.spatial import KDTree

    objects = objects or Objects.of(split)
    points = objects.boxes[:, :2] * _relative_zooms(split, _are_frames(split))[objects.images, None]
    apart = np.column_stack([points, objects.images * 1e9])
    gaps = KDTree(apart).query(apart, k=2, distance_upper_bound=1e8)[0][:, 1] if len(apart) else np.zeros(0)
    gaps = gaps[np.isfinite(gaps) & (gaps > 0)]
    if len(gaps) < 20:
        return float(np.clip(np.median(gaps), 8, _SPARSE_POINT_SIDE)) if len(gaps) else _SPARSE_POINT_SIDE
    closest, median = np.percentile(gaps, [5, 50])
    crowded = closest > 0.45 * median  # points thrown at random give 0.27
    return float(max(8, median if crowded else min(median, _SPARSE_POINT_SIDE)))


def rounded(side: float) -> int:
    return max(2, round(side / PAD_MULTIPLE)) * PAD_MULTIPLE


def _are_frames(split: Split) -> bool:
    """Whether most images have a camera's shape and no stated resolution. Never, beside windows of a raster."""
    if split.windows is not None:
        return False
    shapes, places = np.unique(split.shapes, axis=0, return_inverse=True)
    frames = np.array([has_camera_aspect(shape) and max(shape) <= MAX_FRAME for shape in shapes.tolist()])[
        places.ravel()
    ]
    if split.gsds is not None:
        frames &= np.isnan(split.gsds)
    return bool(frames.mean() > 0.5)


def _typical_gsd(split: Split) -> float | None:
    known = np.zeros(0) if split.gsds is None else split.gsds[~np.isnan(split.gsds)]
    return float(np.median(known)) if len(known) else None


def _relative_zooms(split: Split, frames: bool) -> np.ndarray:
    """`(I,)`: what brings each image to the resolution of a typical one."""
    scale = Scale(frames, 1.0, None if frames else _typical_gsd(split))
    return image_zooms(split, round(typical_side(split)) if frames else 1, scale)


def _object_sides(split: Split, objects: Objects) -> np.ndarray:
    """`(N, 2)`: the objects' widths and heights in their images' own pixels."""
    if split.geometry == "point":
        own = point_side(split, objects) / _relative_zooms(split, _are_frames(split))[objects.images]
        return np.column_stack([own, own])
    return objects.sides
