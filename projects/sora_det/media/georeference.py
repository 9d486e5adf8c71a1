"""Going between a raster's pixels and the ground."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.transform import Affine
from rasterio.warp import transform as transform_coordinates

WGS84 = "EPSG:4326"

_EQUATOR_METRES, _ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014
_TRUE_TO_SCALE = 0.01  # UTM and national grids stretch less, and their nominal pixel size is the one that people know


@dataclass(frozen=True)
class Georeference:
    """Where a raster lies. Pixel coordinates are continuous x and y, with (0, 0) the first pixel's outer corner.

    Attributes:
        transform: from pixels to the coordinates of `crs`.
        shape: the raster's height and width. `gsd` is measured at its centre.
    """

    crs: CRS
    transform: Affine
    shape: tuple[int, int] = (0, 0)

    def to_ground(self, points: np.ndarray, crs: Any = None) -> np.ndarray:
        """float64 `(..., 2)`: pixels as x and y (longitude first) in `crs`, by default the raster's own.

        A point that has no place in `crs` is NaN.
        """
        ground = _apply(self.transform, points)
        return ground if crs is None else reproject(ground, self.crs, crs)

    def to_pixels(self, points: np.ndarray, crs: Any = None) -> np.ndarray:
        """The inverse of `to_ground`."""
        return _apply(~self.transform, points if crs is None else reproject(points, crs, self.crs))

    def window(self, left: int, top: int, width: int, height: int) -> Georeference:
        """The georeference of a part of the raster."""
        (x, y), (a, b, _, d, e, _) = self.to_ground(np.array([left, top])), self.transform[:6]
        return Georeference(self.crs, Affine(a, b, x, d, e, y), (height, width))

    @cached_property
    def pixel_metres(self) -> tuple[float, float] | None:
        """A pixel's width and height on the ground, whatever the CRS's unit and stretch; None if it has no size."""
        a, b, _, d, e, _ = self.transform[:6]
        centre = np.array(self.shape[::-1]) / 2
        measured = _metres(self.to_ground(centre + np.array([[0, 0], [1, 0], [0, 1]]), WGS84))
        if self.crs.is_geographic:
            return measured
        try:
            unit = self.crs.units_factor[1]
        except CRSError:
            return measured
        nominal = math.hypot(a, d) * unit, math.hypot(b, e) * unit
        if measured is None or np.allclose(measured, nominal, rtol=_TRUE_TO_SCALE, atol=0):
            return nominal
        return measured

    @property
    def gsd(self) -> float | None:
        """Metres per pixel: the side of a square pixel of the same area."""
        return self.pixel_metres and float(f"{math.sqrt(math.prod(self.pixel_metres)):.9g}")


def make_georeference(crs: CRS | None, transform: Affine | None, shape: tuple[int, int]) -> Georeference | None:
    """None unless both the CRS and the transform say something."""
    if not crs or transform is None or transform.is_identity or not 0 < abs(transform.determinant) < math.inf:
        return None
    return Georeference(crs, transform, shape) if np.isfinite(transform[:6]).all() else None


def reproject(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """float64 `(..., 2)`: x and y taken from one CRS to another. A point that has no place there is NaN."""
    points = np.asarray(points, np.float64)
    with rasterio.Env():  # or else GDAL prints its errors
        source, target = CRS.from_user_input(source), CRS.from_user_input(target)
        if not points.size or source is target or source == target:
            return points
        moved = np.full((points.size // 2, 2), np.nan)
        if all(crs.is_geographic or crs.is_projected for crs in (source, target)):
            usable = (np.abs(points.reshape(-1, 2)) < 1e10).all(axis=1)  # PROJ takes minutes to wrap larger ones
            moved[usable] = _reproject(points.reshape(-1, 2)[usable], source, target)
        if target.is_geographic:
            moved[np.abs(moved[:, 1]) > 90] = np.nan
    moved[~np.isfinite(moved).all(axis=1)] = np.nan
    return moved.reshape(points.shape)


def _reproject(points: np.ndarray, source: CRS, target: CRS, halvings: int = 10) -> np.ndarray:
    """One point outside a projection's domain fails the whole call, so the others are tried again without it."""
    try:
        return np.array(transform_coordinates(source, target, *points.T)).T.reshape(-1, 2)
    except (CPLE_BaseError, CRSError):
        if len(points) < 2 or not halvings:
            return np.full(points.shape, np.nan)
        return np.concatenate([_reproject(half, source, target, halvings - 1) for half in np.array_split(points, 2)])


def _apply(transform: Affine, points: np.ndarray) -> np.ndarray:
    matrix = np.reshape(transform[:6], (2, 3))
    return np.asarray(points, np.float64) @ matrix[:, :2].T + matrix[:, 2]


def _metres(degrees: np.ndarray) -> tuple[float, float] | None:
    """From the first of three nearby places to the other two, on the WGS 84 ellipsoid."""
    latitude = math.radians(degrees[0, 1])
    flattening = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    radii = np.array([math.cos(latitude), (1 - _ECCENTRICITY_SQUARED) / flattening]) * _EQUATOR_METRES / flattening**0.5
    steps = degrees[1:] - degrees[0]
    steps[:, 0] -= 360 * np.round(steps[:, 0] / 360)
    width, height = np.linalg.norm(np.radians(steps) * radii, axis=1).tolist()
    return (width, height) if width > 0 and height > 0 else None
