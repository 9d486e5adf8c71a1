"""Detections as map layers. Every field is a number or text with a name of at most ten letters, as shapefiles need."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import shapely

from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.detections import Detections, concatenate
from sora_det.media.georeference import Georeference
from sora_det.media.placing import DIMENSIONS, Placement
from sora_det.outputs.ground import Ground
from sora_det.outputs.ground_boxes import outlines, raster_dimensions
from sora_det.outputs.layers import Layer
from sora_det.outputs.results import SourceResult, as_written

_ANTICLOCKWISE = [0, 3, 2, 1]


def source_layer(result: SourceResult, ground: Ground, *, centres: bool = False) -> Layer:
    """The objects of a source that can be placed. In photos and video they have errors, and upright ones are points."""
    if result.source.is_video:
        return _video_layer(result, ground, centres)
    detections = result.detections()
    if georeference := ground.georeference(result.source):
        return raster_layer(detections, georeference, centres=centres)
    return _camera_layer(detections, [ground.place(result.source, detections)], {}, centres)


def raster_layer(detections: Detections, georeference: Georeference, *, centres: bool = False) -> Layer:
    """Boxes or their centres in the raster's own CRS, with sizes in metres and, if oriented, headings."""
    fields = _pixel_fields(detections)
    if centres or detections.geometry == "point":
        geometries = shapely.points(georeference.to_ground(detections.points))
    else:
        geometries = shapely.polygons(georeference.to_ground(detections.polygons[:, _ANTICLOCKWISE]))
    if detections.geometry == "oriented":
        fields |= _oriented_fields(raster_dimensions(detections.boxes, georeference))
    elif detections.geometry == "box" and georeference.pixel_metres:
        width, height = (to_xywh(detections.boxes.astype(np.float64))[:, 2:] * georeference.pixel_metres).T
        fields |= {"width_m": width.round(3), "height_m": height.round(3), "area_m2": (width * height).round(4)}
    return Layer(geometries, fields, georeference.crs)


def _video_layer(result: SourceResult, ground: Ground, centres: bool) -> Layer:
    frames, _, placements = zip(*ground.place_frames(result), strict=True)
    counts = [len(frame.detections) for frame in frames]
    fields = {
        "frame": np.repeat([frame.number for frame in frames], counts),
        "time": np.repeat([frame.time for frame in frames], counts),
    }
    if frames[0].track_ids is not None:
        track_ids = np.concatenate([frame.track_ids for frame in frames])
        fields["track_id"] = np.where(track_ids > 0, track_ids, None)  # type: ignore[call-overload]
    detections = concatenate([frame.detections for frame in frames], result.classes)
    return _camera_layer(detections, placements, fields, centres)


def _camera_layer(
    detections: Detections, placements: Sequence[Placement], fields: dict[str, np.ndarray], centres: bool
) -> Layer:
    """A box too near the horizon keeps its row, without a geometry."""
    positions = np.concatenate([placement.positions for placement in placements])
    errors = np.concatenate([placement.errors for placement in placements])
    fields, geometries = {"error_m": errors.round(2)} | fields, np.full(len(positions), None)
    if detections.geometry == "oriented":
        dimensions = np.concatenate(
            [
                np.full((len(each.errors), 3), np.nan) if each.dimensions is None else each.dimensions
                for each in placements
            ]
        )
        fields = _oriented_fields(dimensions) | fields
    if detections.geometry == "oriented" and not centres:
        corners = outlines(positions, dimensions)
        placed = np.isfinite(corners).all(axis=(1, 2))
        geometries[placed] = shapely.polygons(corners[placed])
    else:
        placed = np.isfinite(positions).all(axis=1)
        geometries[placed] = shapely.points(positions[placed])
    return Layer(geometries, _pixel_fields(detections) | fields)


def _oriented_fields(dimensions: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(DIMENSIONS, dimensions.T, strict=True)) | {"area_m2": dimensions[:, :2].prod(axis=1).round(4)}


def _pixel_fields(detections: Detections) -> dict[str, np.ndarray]:
    names = ("x_px", "y_px") if detections.geometry == "point" else ("x_px", "y_px", "width_px", "height_px")
    columns = to_xywh(as_written(detections).bounds.astype(np.float64)).round(3).T
    return {
        "class": np.array(detections.classes, object)[detections.labels],
        "class_id": detections.labels + 1,
        "score": detections.scores.astype(np.float64).round(6),
        **dict(zip(names, columns, strict=False)),
    }
