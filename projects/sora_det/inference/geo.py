"""Detections in a georeferenced raster as GeoJSON (RFC 7946)."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError
from rasterio.warp import transform

from sora_det.common.errors import UserError
from sora_det.evaluation.results import coco_records
from sora_det.geometry.detections import Detections
from sora_det.media.rasters import Raster

_DECIMALS = 8  # about 1 mm
_RING_XY = [0, 1, 0, 3, 2, 3, 2, 1, 0, 1]


def to_geojson(detections: Detections, raster: str | Path | Raster) -> dict[str, Any]:
    """A FeatureCollection in WGS 84: a polygon per box, with its class, its score and its box in pixels."""
    raster = raster if isinstance(raster, Raster) else Raster(raster)
    check_georeference(raster)
    rings = _to_wgs84(raster, detections.boxes.astype(np.float64)[:, _RING_XY].reshape(-1, 5, 2))
    # Longitudes run on across the antimeridian, from a first corner within -180..180.
    rings[..., 0] -= 360 * np.round((rings[..., 0] - rings[:, :1, 0]) / 360)
    rings[..., 0] -= 360 * np.floor((rings[..., 0].min(axis=1, keepdims=True) + 180) / 360)
    x, y = (rings - rings[:, :1]).transpose(2, 0, 1)
    clockwise = (x[:, :-1] * y[:, 1:] - x[:, 1:] * y[:, :-1]).sum(axis=1) < 0
    rings[clockwise] = rings[clockwise, ::-1]
    rings = rings.round(_DECIMALS)
    crossing = (rings[..., 0].max(axis=1) > 180).tolist()
    features = [
        {
            "type": "Feature",
            "geometry": _cut_in_two(ring) if crosses else {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "class": record["category_name"],
                "category_id": record["category_id"],
                "score": record["score"],
                "bbox_px": record["bbox"],
            },
        }
        for ring, crosses, record in zip(rings.tolist(), crossing, coco_records(detections, 0, ""), strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}


def check_georeference(raster: Raster) -> None:
    """Raise unless the raster's pixels have a longitude and a latitude."""
    if not raster.crs or raster.transform.is_identity or raster.transform.is_degenerate:
        raise UserError(
            f"{raster.path}: has no CRS and transform of its own, which GeoJSON needs. If they are in side files or "
            "are control points, put them inside with `gdalwarp IN.tif OUT.tif`; else choose another format."
        )
    _to_wgs84(raster, np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * raster.shape[::-1])


def _to_wgs84(raster: Raster, points: np.ndarray) -> np.ndarray:
    """`(..., 2)` x and y in pixels to longitude and latitude."""
    matrix = np.reshape(raster.transform[:6], (2, 3))
    x, y = matrix[:, :2] @ points.reshape(-1, 2).T + matrix[:, 2:]
    try:
        degrees = np.array(transform(raster.crs, "EPSG:4326", x, y)).T
    except (CPLE_BaseError, CRSError):
        degrees = np.full((1, 2), np.nan)
    if not (np.isfinite(degrees).all() and (np.abs(degrees[:, 1]) <= 90).all()):
        raise UserError(
            f"{raster.path}: its CRS gives these pixels no place on Earth, which GeoJSON needs. "
            "Set the right one with `gdal_translate -a_srs`, or choose another format."
        )
    return degrees.reshape(points.shape)


def _cut_in_two(ring: list[list[float]]) -> dict[str, Any]:
    """The parts of a convex ring before and after longitude 180."""
    before, after = [], []
    for (x, y), (next_x, next_y) in pairwise(ring):
        if x <= 180:
            before.append([x, y])
        if x >= 180:
            after.append([round(x - 360, _DECIMALS), y])
        if (x - 180) * (next_x - 180) < 0:
            latitude = round(y + (next_y - y) * (180 - x) / (next_x - x), _DECIMALS)
            before.append([180.0, latitude])
            after.append([-180.0, latitude])
    return {"type": "MultiPolygon", "coordinates": [[[*part, part[0]]] for part in (before, after) if len(part) > 2]}
