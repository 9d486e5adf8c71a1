"""Refusing, before any work, options that fit none of a job's sources."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sora_det.common.errors import UserError
from sora_det.inference.sources import Source
from sora_det.inference.tracking import check_tracker
from sora_det.media.bands import Bands
from sora_det.media.locations import public_name
from sora_det.media.pixels import describe
from sora_det.media.placing import StandIns, place_boxes
from sora_det.outputs.formats import FORMATS, LAYER_FORMATS
from sora_det.outputs.ground import NO_GEOREFERENCE, NO_PLACE_ON_EARTH, Ground
from sora_det.outputs.results import is_raster

if TYPE_CHECKING:
    from sora_det.outputs.regions import Area, PolygonLayer

_log = logging.getLogger("sora_det")


def check_options(
    sources: Sequence[Source], formats: Sequence[str], bands: Bands | None, track: bool, every: int
) -> None:
    videos = sum(source.is_video for source in sources)
    if unknown := [name for name in formats if name not in FORMATS]:
        raise UserError(f"{unknown[0]!r} is not a format. Choose from {', '.join(FORMATS)}.")
    if every < 1:
        raise UserError(f"--every is {every}. Give a whole number above 0.")
    if (track or every > 1) and not videos:
        raise UserError(f"{'--track' if track else '--every'} is for video, and no source is one. Leave it out.")
    if track:
        check_tracker()
    if bands and not any(map(is_raster, sources)):
        raise UserError("--bands is for TIFFs and other rasters, and no source is one that can be read. Leave it out.")
    if "labelstudio" in formats and videos == len(sources):
        raise UserError("--format labelstudio is for images, and every source is a video. Use --format cvat.")
    for name, file in (("labelstudio", "tasks.json"), ("coco", "instances.json")):
        if name in formats and videos:
            _log.warning("%s holds only images, so %d video(s) are not in it.", file, videos)


def check_places(sources: Sequence[Source], formats: Sequence[str], ground: Ground, stand_ins: StandIns | None) -> None:
    """Refuse a DEM that does not fit, and layers of rasters that have no place. Photos are searched all the same."""
    if stand_ins and stand_ins.dem:
        for source in sources:
            if place_boxes(ground.camera(source), np.zeros((0, 4)), stand_ins).problem is None:
                break
    if (layers := [name for name in LAYER_FORMATS if name in formats]) and all(map(is_raster, sources)):
        cameras = (ground.camera(source) for source in sources)
        if not (any(map(ground.is_on_earth, sources)) or any(camera and camera.position for camera in cameras)):
            raise _not_on_earth(sources[0], ground, f"--format {layers[0]}")


def read_regions(
    sources: Sequence[Source], ground: Ground, area: str | Path | None, zones: str | Path | None
) -> tuple[Area | None, PolygonLayer | None]:
    """The polygons of `--area` and `--zones`. Every source that can be read must be a georeferenced raster."""
    if area is None and zones is None:
        return None, None
    from sora_det.outputs.regions import Area, PolygonLayer

    regions = (None if area is None else Area(area)), (None if zones is None else PolygonLayer(zones))
    option = "--zones" if area is None else "--area"
    for source in sources:
        if not ground.is_on_earth(source) and (len(sources) == 1 or source.is_video or _can_be_read(source)):
            raise _not_on_earth(source, ground, option)
    places = [place for place in map(ground.georeference, sources) if place]
    for polygons in filter(None, regions):
        if places and not any(len(polygons.meeting(place)[0]) for place in places):
            raise UserError(
                f"{polygons.layer.path}: none of its polygons lies on {public_name(sources[0].location)}"
                f"{' or the other rasters' * (len(places) > 1)}. Check that it is the right layer, with the right CRS."
            )
    return regions


def _can_be_read(source: Source) -> bool:
    try:
        return bool(describe(source.location))
    except UserError:
        return False


def _not_on_earth(source: Source, ground: Ground, need: str) -> UserError:
    name = public_name(source.location)
    if not source.is_video:
        describe(source.location)  # raises if that is the trouble
    if ground.georeference(source):
        return UserError(f"{name}: {NO_PLACE_ON_EARTH}; or leave out {need}.")
    if is_raster(source):
        return UserError(f"{name}: {NO_GEOREFERENCE}; or leave out {need}.")
    return UserError(
        f"{name}: is not a georeferenced raster, as {need} needs. Name only rasters; for the objects of overlapping "
        "photos, each once, use `sora-det survey`."
    )
