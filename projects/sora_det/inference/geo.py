"""Detections in a georeferenced raster as GeoJSON (RFC 7946)."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.media.locations import public_name
from sora_det.media.pixels import PixelReader, open_pixels
from sora_det.outputs.ground import NO_GEOREFERENCE, NO_PLACE_ON_EARTH, is_on_earth
from sora_det.outputs.layers import feature_collection
from sora_det.outputs.object_layers import raster_layer


def to_geojson(detections: Detections, raster: str | Path | PixelReader, *, centres: bool = False) -> dict[str, Any]:
    """A FeatureCollection in WGS 84, with the features and fields of `predict --format geojson`."""
    reader = raster if isinstance(raster, PixelReader) else open_pixels(raster, [1])
    if not (reader.georeference and is_on_earth(reader.georeference)):
        raise UserError(f"{public_name(reader.path)}: {NO_PLACE_ON_EARTH if reader.georeference else NO_GEOREFERENCE}.")
    return feature_collection(raster_layer(detections, reader.georeference, centres=centres))
