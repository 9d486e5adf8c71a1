"""Oriented boxes on the ground: their length, width and heading, and their outlines."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sora_det.geometry import oriented
from sora_det.media.placing import ground_dimensions
from sora_det.media.terrain import LocalFrame

if TYPE_CHECKING:
    from sora_det.media.georeference import Georeference


def raster_dimensions(rows: np.ndarray, georeference: Georeference) -> np.ndarray:
    """`(N, 3)`: `ground_dimensions` of oriented boxes in a raster's pixels.

    Each is measured on the ellipsoid where it lies, so neither the CRS's unit and stretch nor its grid north counts.
    """
    degrees = georeference.to_ground(oriented.corners(rows), "EPSG:4326")
    steps = degrees - degrees[:, :1]
    steps[..., 0] -= 360 * np.round(steps[..., 0] / 360)
    return ground_dimensions(oriented.from_skewed(steps * _metres_per_degree(degrees[:, 0, 1])))


def outlines(positions: np.ndarray, dimensions: np.ndarray) -> np.ndarray:
    """`(N, 4, 2)`: longitude and latitude of the corners, anticlockwise, of boxes with these centres and dimensions."""
    length, width, heading = dimensions.T
    rows = np.column_stack([np.zeros_like(positions), length, width, np.radians(90 - heading)])
    return positions[:, None] + oriented.corners(rows) / _metres_per_degree(positions[:, 1])


def _metres_per_degree(latitudes: np.ndarray) -> np.ndarray:
    """`(N, 1, 2)`, east and north. Places within a kilometre of latitude share a frame."""
    bands, places = np.unique(np.nan_to_num(latitudes).round(2), return_inverse=True)
    return np.array([LocalFrame(0, band).metres_per_degree for band in bands.tolist()]).reshape(-1, 1, 2)[places]
