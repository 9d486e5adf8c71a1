"""Counts and densities per polygon, over all rasters of a job."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from rasterio.features import shapes

from sora_det.common.names import one_line
from sora_det.media.georeference import Georeference
from sora_det.media.pixels import open_pixels
from sora_det.outputs.ground import Ground
from sora_det.outputs.layers import Layer
from sora_det.outputs.regions import Area, PolygonLayer, contains, window_around
from sora_det.outputs.results import SourceResult
from sora_det.outputs.summary import Calibrations, ZoneSummary, named_counts, total_interval

_MASK_SIDE = 2048
_NAME_FIELDS = ("name", "zone", "label", "title", "id")
_GEOPACKAGE_FIELDS = ("fid", "geom")
_MAX_CLASS_FIELDS = 100
_FIELD_NAME_BYTES = 10
_log = logging.getLogger("sora_det")


def count_zones(
    zones: PolygonLayer, results: Sequence[SourceResult], ground: Ground, area: Area | None, calibrations: Calibrations
) -> list[ZoneSummary]:
    """One summary per polygon, from one or more searched rasters. An object counts where its centre is."""
    classes, size = results[0].classes, len(zones.layer.geometries)
    counts, square_metres, covered = np.zeros((size, len(classes)), np.int64), np.zeros(size), np.zeros(size)
    parts: list[list[shapely.Geometry]] = [[] for _ in range(size)]
    for result in results:
        georeference = ground.georeference(result.source)
        assert georeference is not None
        indices, polygons = zones.meeting(georeference)
        if not len(indices):
            continue
        polygons = shapely.transform(polygons, georeference.to_pixels)
        wanted = shapely.box(*shapely.total_bounds(polygons))
        searched = _searched_pixels(result, wanted.intersection(area.in_pixels(georeference)) if area else wanted)
        detections = result.detections()
        centres = detections.points
        objects = shapely.STRtree(shapely.points(centres))
        for index, polygon in zip(indices, polygons, strict=True):
            near = objects.query(shapely.buffer(polygon.envelope, 1))
            inside = near[contains(polygon, centres[near])]
            counts[index] += np.bincount(detections.labels[inside], minlength=len(classes))
            part = polygon if searched.covers(polygon) else polygon.intersection(searched)
            square_metres[index] += part.area * math.prod(georeference.pixel_metres or (math.nan,))
            covered[index] += part.area / polygon.area if polygon.area else 0
            if len(results) > 1:
                parts[index].append(
                    shapely.transform(part, lambda xy, place=georeference: place.to_ground(xy, "EPSG:4326"))
                )
    names = _zone_names(zones)
    if twice := [name for name, pieces in zip(names, parts, strict=True) if _overlap(pieces)]:
        message = "Rasters overlap in %d zone(s), such as %s, so objects there count twice. Join them: `gdalbuildvrt`."
        _log.warning(message, len(twice), one_line(twice[0]))
    summaries = []
    for name, row, hectares, share in zip(names, counts.tolist(), square_metres / 1e4, covered, strict=True):
        by_class, count = named_counts(dict(enumerate(row)), classes), sum(row)
        density = round(count / float(hectares), 3) if hectares > 0 else None
        interval = total_interval(by_class, calibrations) if share else None
        summaries.append(
            ZoneSummary(name, count, by_class, interval, round(float(hectares), 6), round(float(share), 4), density)
        )
    return summaries


def zone_layer(
    zones: PolygonLayer, summaries: Sequence[ZoneSummary], classes: Sequence[str], like: Georeference
) -> Layer:
    """The zones in a raster's CRS, with their counts and their own fields. A zone that was not searched has nulls."""

    def column(values: Sequence[Any]) -> list[Any]:
        return [value if zone.covered else None for value, zone in zip(values, summaries, strict=True)]

    fields: dict[str, Any] = {"zone": [zone.zone for zone in summaries]}
    fields["count"] = column([zone.count for zone in summaries])
    if any(zone.interval for zone in summaries):
        for end, name in enumerate(("count_low", "count_high")):
            fields[name] = [zone.interval and zone.interval[end] for zone in summaries]
    fields |= {key: [getattr(zone, key) for zone in summaries] for key in ("per_ha", "area_ha", "covered")}
    found = {name for zone in summaries for name in zone.counts}
    for number, name in enumerate(classes, 1):
        if len(classes) <= _MAX_CLASS_FIELDS or name in found:
            key = re.sub(r"\W", "_", f"n_{name}".lower()).encode()[:_FIELD_NAME_BYTES].decode(errors="ignore")
            fields[f"n{number}" if key in fields else key] = column([zone.counts.get(name, 0) for zone in summaries])
    taken = {"", *fields, *_GEOPACKAGE_FIELDS}
    for name, values in zones.layer.fields.items():
        if (key := re.sub(r"\W", "_", name)).lower() not in taken:
            taken.add(key.lower())
            fields[key] = values
    return Layer(zones.layer.to_crs(like.crs).geometries, fields, like.crs)


def _searched_pixels(result: SourceResult, wanted: shapely.Geometry) -> shapely.Geometry:
    """The part of a region, in a raster's pixels, where the raster has data. Nothing far from it is read."""
    if (window := window_around(wanted, result.shape)) is None:
        return shapely.Polygon()
    valid = open_pixels(result.source.location, [1], window=window).valid_mask(_MASK_SIDE)
    outlines = shapely.MultiPolygon([shapely.geometry.shape(each) for each, _ in shapes(valid.astype(np.uint8), valid)])
    cell = np.array(window[2:]) / valid.shape[::-1]
    searched = shapely.make_valid(shapely.transform(outlines, lambda xy: xy * cell + window[:2])).intersection(wanted)
    shapely.prepare(searched)
    return searched


def _overlap(parts: Sequence[shapely.Geometry]) -> bool:
    if len(parts) < 2:
        return False
    return bool(shapely.area(parts).sum() > 1.001 * shapely.union_all(shapely.make_valid(parts)).area)


def _zone_names(zones: PolygonLayer) -> list[str]:
    """From a field that is named like a name, else from the first of text, else the number from 1."""
    fields = {name.lower(): values for name, values in zones.layer.fields.items()}
    texts = (name for name, values in fields.items() if any(isinstance(value, str) for value in values))
    field = next((name for name in _NAME_FIELDS[:-1] if name in fields), None) or next(texts, _NAME_FIELDS[-1])
    values = fields.get(field, [None] * len(zones.layer.geometries))
    return [str(number if value in (None, "") or value != value else value) for number, value in enumerate(values, 1)]
