"""Where a job's objects lie on the ground: by a raster's georeference, or by the camera of a photo or frame."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.inference.sources import Source, still_location
from sora_det.media.camera import Camera, Position, read_camera
from sora_det.media.locations import is_address, printable, public_name
from sora_det.media.pixels import describe
from sora_det.media.placing import Placement, StandIns, place_boxes
from sora_det.outputs.ground_boxes import raster_dimensions
from sora_det.outputs.results import FrameResult, SourceResult, is_raster

if TYPE_CHECKING:
    from sora_det.media.georeference import Georeference
    from sora_det.media.telemetry import Telemetry

NO_PLACE_ON_EARTH = "its CRS gives its pixels no place on Earth. Set the right one with `gdal_translate -a_srs`"
NO_GEOREFERENCE = "has no CRS and transform. If it has control points, apply them with `gdalwarp IN.tif OUT.tif`"
_NO_TELEMETRY = "has no telemetry. Put the drone's .SRT file of the same name beside it"


class Ground:
    """Each source's metadata is read once. A source that cannot be read has none: the job reports it."""

    def __init__(self, stand_ins: StandIns | None = None) -> None:
        self._stand_ins = stand_ins
        self.georeference = cache(_read_georeference)
        self.camera = cache(_read_camera)
        self._telemetry = cache(_read_telemetry)

    def is_on_earth(self, source: Source) -> bool:
        """Whether the source has a georeference that gives all its pixels a longitude and a latitude."""
        return (georeference := self.georeference(source)) is not None and is_on_earth(georeference)

    def place(self, source: Source, detections: Detections) -> Placement:
        """The objects of a photo or raster. A raster's positions have no error: NaN."""
        if georeference := self.georeference(source):
            if not is_on_earth(georeference):
                return _nowhere(len(detections), NO_PLACE_ON_EARTH)
            positions = georeference.to_ground(detections.points, "EPSG:4326")
            positions[:, 0] -= 360 * np.round(positions[:, 0] / 360)
            footprint = georeference.to_ground(corners(*georeference.shape), "EPSG:4326")
            sizes = raster_dimensions(detections.boxes, georeference) if detections.geometry == "oriented" else None
            return Placement(positions, np.full(len(detections), np.nan), footprint, dimensions=sizes)
        camera = self.camera(source)
        if not (camera and camera.position) and is_raster(source):
            return _nowhere(len(detections), NO_GEOREFERENCE)
        return self._place_by_camera(camera, detections)

    def place_frames(self, result: SourceResult) -> Iterator[tuple[FrameResult, Position | None, Placement]]:
        """A video's frames, each with the camera's own position and the places of its objects."""
        telemetry = self._telemetry(result.source)
        for frame in result.frames():
            if isinstance(telemetry, str):
                yield frame, None, _nowhere(len(frame.detections), telemetry)
            else:
                camera = telemetry.camera_at(frame.time, frame.shape)
                yield frame, camera.position if camera else None, self._place_by_camera(camera, frame.detections)

    def why_unplaced(self, result: SourceResult) -> str | None:
        """A message if none of an opened source's objects can be placed."""
        source = result.source
        if source.is_video:
            problem = None
            for _, _, placement in self.place_frames(result):
                if (problem := placement.problem) is None or isinstance(self._telemetry(source), str):
                    break
        else:
            problem = self.place(source, Detections.empty(result.classes)).problem
        return problem and printable(f"{public_name(source.location)}: {problem}.")

    def has_position(self, source: Source) -> bool:
        """Whether the file says anything of where it is."""
        if source.is_video:
            return self._telemetry(source) != _NO_TELEMETRY
        camera = self.camera(source)
        return bool(camera and camera.position) or self.georeference(source) is not None

    def _place_by_camera(self, camera: Camera | None, detections: Detections) -> Placement:
        try:
            return place_boxes(camera, detections.boxes, self._stand_ins)
        except UserError as error:  # a DEM that does not reach this photo
            return _nowhere(len(detections), str(error).rstrip("."))


def corners(height: int, width: int) -> np.ndarray:
    """`(4, 2)`: x and y of a picture's corners, clockwise from the top left."""
    return np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float64)


@lru_cache(64)
def is_on_earth(georeference: Georeference) -> bool:
    degrees = georeference.to_ground(corners(*georeference.shape), "EPSG:4326")
    return bool((np.abs(degrees) <= (540, 90)).all())


def _nowhere(count: int, problem: str) -> Placement:
    return Placement(np.full((count, 2), np.nan), np.full(count, np.nan), problem=problem)


def _read_georeference(source: Source) -> Georeference | None:
    try:
        return None if source.is_video else describe(still_location(source.location)).georeference
    except UserError:
        return None


def _read_camera(source: Source) -> Camera | None:
    return None if source.is_video or is_address(source.location) else read_camera(source.location)


def _read_telemetry(source: Source) -> Telemetry | str:
    """The telemetry, or why there is none."""
    from sora_det.media.telemetry import read_telemetry

    try:
        telemetry = None if source.is_stream else read_telemetry(source.location)
    except UserError as error:
        return str(error).rstrip(".")
    return _NO_TELEMETRY if telemetry is None else telemetry
