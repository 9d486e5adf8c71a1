"""Detections as map layers. Every field is a number or text with a name of at most ten letters, as shapefiles need."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import shapely

from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.detections import Detections, concatenate
from sora_det.media.georeference import Georeference
from sora_det.media.placing import Placement
from sora_det.outputs.ground import Ground
from sora_det.outputs.layers import Layer
from sora_det.outputs.results import SourceResult, as_written

_RING_XY = [0, 1, 0, 3, 2, 3, 2, 1]


def source_layer(result: SourceResult, ground: Ground, *, centres: bool = False) -> Layer:
    """The objects of a source that can be placed. Those of photos and video are points, with their errors."""
    if result.source.is_video:
        return _video_layer(result, ground)
    detections = result.detections()
    if georeference := ground.georeference(result.source):
        return raster_layer(detections, georeference, centres=centres)
    return _camera_layer(detections, [ground.place(result.source, detections)], {})


def raster_layer(detections: Detections, georeference: Georeference, *, centres: bool = False) -> Layer:
    """Boxes or their centres in the raster's own CRS, with sizes in metres."""
    fields, boxes = _pixel_fields(detections), detections.boxes.astype(np.float64)
    if centres or detections.geometry == "point":
        geometries = shapely.points(georeference.to_ground(detections.points))
    else:
        geometries = shapely.polygons(georeference.to_ground(boxes[:, _RING_XY].reshape(-1, 4, 2)))
    if detections.geometry != "point" and georeference.pixel_metres:
        width, height = (to_xywh(boxes)[:, 2:] * georeference.pixel_metres).T
        fields |= {"width_m": width.round(3), "height_m": height.round(3), "area_m2": (width * height).round(4)}
    return Layer(geometries, fields, georeference.crs)


def _video_layer(result: SourceResult, ground: Ground) -> Layer:
    frames, _, placements = zip(*ground.place_frames(result), strict=True)
    counts = [len(frame.detections) for frame in frames]
    fields = {
        "frame": np.repeat([frame.number for frame in frames], counts),
        "time": np.repeat([frame.time for frame in frames], counts),
    }
    if frames[0].track_ids is not None:
        track_ids = np.concatenate([frame.track_ids for frame in frames])
        fields["track_id"] = np.where(track_ids > 0, track_ids, None)  # type: ignore[call-overload]
    return _camera_layer(concatenate([frame.detections for frame in frames], result.classes), placements, fields)


def _camera_layer(detections: Detections, placements: Sequence[Placement], fields: dict[str, np.ndarray]) -> Layer:
    """A box too near the horizon keeps its row, without a geometry."""
    positions = np.concatenate([placement.positions for placement in placements])
    errors = np.concatenate([placement.errors for placement in placements])
    points, placed = np.full(len(positions), None), np.isfinite(positions).all(axis=1)
    points[placed] = shapely.points(positions[placed])
    return Layer(points, _pixel_fields(detections) | {"error_m": errors.round(2)} | fields)


def _pixel_fields(detections: Detections) -> dict[str, np.ndarray]:
    names = ("x_px", "y_px") if detections.geometry == "point" else ("x_px", "y_px", "width_px", "height_px")
    columns = to_xywh(as_written(detections).boxes.astype(np.float64)).round(3).T
    return {
        "class": np.array(detections.classes, object)[detections.labels],
        "class_id": detections.labels + 1,
        "score": detections.scores.astype(np.float64).round(6),
        **dict(zip(names, columns, strict=False)),
    }
