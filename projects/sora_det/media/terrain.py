"""The ground under a flight, in local metres: level, or from a digital elevation model (DEM)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError

_EQUATOR_RADIUS, _ECCENTRICITY_SQUARED = 6378137.0, 6.69437999014e-3  # WGS 84
_MAX_GRID_SIDE = 2048
_FINEST_CELL = 1.0
_UNMAPPED_SLOPE = 0.1
_MARCHING_STEPS, _BISECTIONS = 64, 14
_EARTHS_ELEVATIONS = (-500, 9000)
_METRES_PER_UNIT = {"ft": 0.3048, "foot": 0.3048, "feet": 0.3048, "us survey foot": 1200 / 3937}


@dataclass(frozen=True)
class LocalFrame:
    """Metres east and north of a point. It is linear in longitude and latitude, which suits a site of some 10 km."""

    longitude: float
    latitude: float

    @property
    def metres_per_degree(self) -> np.ndarray:
        latitude = math.radians(self.latitude)
        w = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
        radii = max(math.cos(latitude), 1e-6) / w**0.5, (1 - _ECCENTRICITY_SQUARED) / w**1.5
        return np.radians(radii) * _EQUATOR_RADIUS

    def to_metres(self, degrees: np.ndarray) -> np.ndarray:
        """`(..., 2)` longitude and latitude to east and north."""
        return ((degrees - (self.longitude, self.latitude) + 180) % 360 - 180) * self.metres_per_degree

    def to_degrees(self, metres: np.ndarray) -> np.ndarray:
        """`(..., 2)` east and north to longitude and latitude."""
        return (metres / self.metres_per_degree + (self.longitude, self.latitude) + 180) % 360 - 180


class Terrain:
    """Level ground at elevation 0. Points are `(N, 2)` east and north, or `(N, 3)` with the elevation."""

    def elevation(self, points: np.ndarray) -> np.ndarray:
        return np.zeros(len(points))

    def elevation_error(self, points: np.ndarray) -> np.ndarray:
        """The standard deviation that gaps in the terrain's data add, in metres."""
        return np.zeros(len(points))

    def slope(self, points: np.ndarray) -> np.ndarray:
        """`(N, 2)`: the rise per metre eastwards and northwards."""
        steps = 2.0 * np.eye(2)
        rises = [self.elevation(points[:, :2] + step) - self.elevation(points[:, :2] - step) for step in steps]
        return np.column_stack(rises) / 4

    def intersect(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """`(N, 3)`: where each ray, which starts above the ground and points down, first meets it."""
        return origins - directions * (origins[:, 2:] / directions[:, 2:])


class Dem(Terrain):
    """A DEM resampled to a square around `frame`'s origin. Gaps take the nearest elevation, with a larger error."""

    def __init__(self, path: str | Path, frame: LocalFrame, reach: float) -> None:
        from scipy.ndimage import distance_transform_edt

        grid = _resample(Path(path), frame, reach)
        self._reach, self._cell = reach, 2 * reach / len(grid)
        gaps = ~((grid > _EARTHS_ELEVATIONS[0]) & (grid < _EARTHS_ELEVATIONS[1]))
        if gaps.all():
            raise UserError(
                f"{path}: has no elevations near latitude {frame.latitude:.5f}, longitude {frame.longitude:.5f}. "
                "Give a DEM that covers the flight, or leave out --dem."
            )
        distances, nearest = distance_transform_edt(gaps, return_indices=True)
        self._grid = grid[tuple(nearest)]
        self._errors = (distances * self._cell * _UNMAPPED_SLOPE).astype(np.float32)
        self.lowest, self.highest = float(self._grid.min()), float(self._grid.max())

    def elevation(self, points: np.ndarray) -> np.ndarray:
        return self._sample(self._grid, points)

    def elevation_error(self, points: np.ndarray) -> np.ndarray:
        return self._sample(self._errors, points)

    def intersect(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        per_metre_down = directions / -directions[:, 2:]

        def is_buried(drop: np.ndarray) -> np.ndarray:
            points = origins + per_metre_down * drop[:, None]
            return points[:, 2] <= self.elevation(points)

        above, below = np.maximum(origins[:, 2] - self.highest, 0), origins[:, 2] - self.lowest
        step = (below - above) / _MARCHING_STEPS
        for _ in range(_MARCHING_STEPS - 1):
            above = np.where(is_buried(above + step), above, above + step)
        for _ in range(_BISECTIONS):
            step = step / 2
            above = np.where(is_buried(above + step), above, above + step)
        return origins + per_metre_down * above[:, None]

    def _sample(self, grid: np.ndarray, points: np.ndarray) -> np.ndarray:
        from scipy.ndimage import map_coordinates

        cells = np.nan_to_num([self._reach - points[:, 1], self._reach + points[:, 0]]) / self._cell - 0.5
        return map_coordinates(grid, cells, np.float64, order=1, mode="nearest")


def _resample(path: Path, frame: LocalFrame, reach: float) -> np.ndarray:
    """float32 `(S, S)` metres, north up, NaN where the file has none."""
    from rasterio._err import CPLE_BaseError
    from rasterio.enums import Resampling
    from rasterio.errors import CRSError, RasterioError
    from rasterio.transform import from_bounds
    from rasterio.vrt import WarpedVRT

    from sora_det.common.reading import open_file
    from sora_det.media.raster_files import open_with_gdal

    open_file(path).close()
    half = reach / frame.metres_per_degree
    centre = np.array([frame.longitude, frame.latitude])
    side = min(math.ceil(2 * reach / _FINEST_CELL), _MAX_GRID_SIDE)
    transform = from_bounds(*(centre - half), *(centre + half), side, side)
    try:
        with open_with_gdal(str(path.resolve()), "GTiff") as file:
            if not file.crs or file.transform.is_identity or file.count > 2:
                raise UserError(f"{path}: is not a DEM. Give a GeoTIFF with a CRS and one band of elevations.")
            grid = {"crs": "EPSG:4326", "transform": transform, "width": side, "height": side}
            with WarpedVRT(file, **grid, resampling=Resampling.bilinear, dtype="float32", nodata=np.nan) as warped:
                values = warped.read(1) * file.scales[0] + file.offsets[0]
            return values * _METRES_PER_UNIT.get((file.units[0] or "").lower(), 1.0)
    except (RasterioError, CPLE_BaseError, CRSError, ValueError) as error:
        raise UserError(
            f"{path}: cannot be read as a DEM. Give a whole GeoTIFF with one band of elevations."
        ) from error
