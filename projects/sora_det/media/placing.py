"""Placing a photo's boxes on the ground from its metadata alone, each with an error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file
from sora_det.geometry import oriented
from sora_det.media.camera import MIN_DEPRESSION, MIN_HEIGHT, Camera, focal_length_in_pixels
from sora_det.media.poses import Poses
from sora_det.media.terrain import Dem, LocalFrame, Terrain

# Standard deviations of a consumer drone's metadata: each photo's own, and what a whole flight shares.
GPS_ERROR, SHARED_GPS_ERROR = 2.0, 1.2
"""Metres along each axis."""
HEIGHT_ERROR, SHARED_HEIGHT_ERROR = 0.07, 0.1
"""Shares of the height. They include ground that is not level with the take-off point."""
HEADING_ERROR, SHARED_HEADING_ERROR = math.radians(5), math.radians(4)
TILT_ERROR = math.radians(1.5)
FOCAL_ERROR, RADIAL_ERROR = 0.02, 0.02
CENTRE_ERROR = 0.1
"""Of a box's centre, as a share of its size."""

DIMENSIONS = ("length_m", "width_m", "heading")
"""The names, in layers, of the columns of `ground_dimensions`."""

DEM_REACH = 600.0
"""Metres around the cameras in which a DEM is read, at the least. The take-off point is taken to lie within it."""
BELOW_GROUND = "is not above the ground by its recorded height. Give --takeoff, the take-off point's elevation"

_BOUNDS = {
    "height": (MIN_HEIGHT, 20000),
    "pitch": (-90, 0),
    "heading": (-360, 360),
    "focal_length": (5, 5000),
    "takeoff": (-9000, 9000),
}


@dataclass(frozen=True)
class StandIns:
    """Values for what photos do not record, and what is known of the ground.

    Attributes:
        height: Metres above the take-off point.
        pitch: Degrees above the horizon: -90 is straight down.
        heading: Degrees clockwise from north.
        focal_length: The 35 mm equivalent, in millimetres.
        dem: A GeoTIFF of elevations. Without it, the ground is level.
        takeoff: The take-off point's elevation in the DEM; without one, its height above the ground in view.
    """

    height: float | None = None
    pitch: float | None = None
    heading: float | None = None
    focal_length: float | None = None
    dem: str | Path | None = None
    takeoff: float | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _BOUNDS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise UserError(f"--{name.replace('_', '-')} is {value:g}. Give a number from {low:g} to {high:g}.")
        if self.dem:
            open_file(self.dem).close()

    def fill(self, camera: Camera) -> Camera:
        """The camera with its missing values filled in. Recorded ones stay."""
        focal_length = self.focal_length and focal_length_in_pixels(self.focal_length, camera.shape)
        values = {"height": self.height, "pitch": self.pitch, "yaw": self.heading, "focal_length": focal_length}
        return msgspec.structs.replace(camera, **{k: v for k, v in values.items() if getattr(camera, k) is None})


@dataclass(frozen=True, eq=False)
class Placement:
    """Where N boxes lie on the ground. A box without a position has NaN.

    Attributes:
        positions: `(N, 2)`, longitude and latitude in WGS 84 of each box's centre.
        errors: `(N,)`, the radius in metres that holds the true position 95 times in 100.
        footprint: `(K, 2)`, longitude and latitude of the outline of the ground in view.
        problem: Why the photo cannot be placed, and the fix, as a clause that follows its name.
        dimensions: `(N, 3)` for oriented boxes, as `ground_dimensions` gives them.
    """

    positions: np.ndarray
    errors: np.ndarray
    footprint: np.ndarray | None = None
    problem: str | None = None
    dimensions: np.ndarray | None = None


def place_boxes(camera: Camera | None, boxes: np.ndarray, stand_ins: StandIns | None = None) -> Placement:
    """Place `(N, 4)` xyxy or `(N, 5)` oriented boxes of one photo. Only an unusable DEM raises `UserError`."""
    stand_ins = stand_ins or StandIns()
    camera = camera and stand_ins.fill(camera)
    nowhere = np.full((len(boxes), 2), np.nan), np.full(len(boxes), np.nan)
    if problem := why_unplaced(camera, stand_ins):
        return Placement(*nowhere, problem=problem)
    assert camera is not None and camera.position is not None
    # Neighbouring photos share a frame, and so one reading of the DEM.
    frame = LocalFrame(round(camera.position.longitude * 200) / 200, round(camera.position.latitude * 200) / 200)
    terrain = _cached_dem(stand_ins.dem, frame) if stand_ins.dem else Terrain()
    centres = camera_centres([camera], frame, terrain, stand_ins)
    height = float(centres[0, 2] - terrain.elevation(centres)[0])
    if height < MIN_HEIGHT:
        return Placement(*nowhere, problem=BELOW_GROUND)
    poses, index = Poses.of([camera], centres), np.zeros(len(boxes), np.int64)
    is_oriented = boxes.shape[1] == 5
    upright = oriented.unrotated(boxes) if is_oriented else boxes
    points = poses.to_ground(index, (upright[:, :2] + upright[:, 2:]) / 2, terrain)
    shifts = poses.ground_errors(index, points, np.diag(np.hypot(*metadata_errors(camera, height)))[None], terrain)
    covariances = shifts @ shifts.transpose(0, 2, 1) + box_covariances(poses, index, upright, points, terrain)
    footprint = frame.to_degrees(poses.footprints(terrain)[0])
    dimensions = ground_dimensions(ground_boxes(poses, index, boxes, points)) if is_oriented else None
    return Placement(frame.to_degrees(points[:, :2]), error_radii(covariances), footprint, dimensions=dimensions)


def why_unplaced(camera: Camera | None, stand_ins: StandIns, *, needs_heading: bool = True) -> str | None:
    """What a camera, already filled in, lacks to be placed."""
    if camera is None or camera.position is None:
        return "records no GPS position. Use the camera's original file"
    has_altitude = stand_ins.dem and camera.position.altitude is not None
    lacks = {
        ("height", "--height"): camera.height is None and camera.ground_height is None and not has_altitude,
        ("gimbal pitch", "--pitch"): camera.pitch is None,
        ("heading", "--heading"): camera.yaw is None and needs_heading,
        ("focal length", "--focal-length"): camera.focal_length is None,
    }
    if missing := [names for names, lacking in lacks.items() if lacking]:
        values, options = zip(*missing, strict=True)
        return f"records no {' or '.join(values)}. Give {' and '.join(options)}"
    assert camera.pitch is not None and camera.focal_length is not None
    if camera.pitch - math.degrees(math.atan(camera.shape[0] / 2 / camera.focal_length)) > -MIN_DEPRESSION:
        return "shows no ground below the horizon, by its gimbal pitch"
    return None


def camera_centres(cameras: Sequence[Camera], frame: LocalFrame, terrain: Terrain, stand_ins: StandIns) -> np.ndarray:
    """`(P, 3)`: east, north and elevation of cameras that can be placed.

    A drone's altitude above sea level is often tens of metres off. Over a DEM, the take-off elevation that it
    implies is therefore kept within the elevations around the flight.
    """
    centres = np.zeros((len(cameras), 3))
    for centre, camera in zip(centres, cameras, strict=True):
        assert camera.position is not None
        centre[:2] = frame.to_metres(np.array([camera.position.longitude, camera.position.latitude]))
        altitude, height = camera.position.altitude, camera.height
        if not isinstance(terrain, Dem):
            by_laser = camera.laser_range and camera.ground_height
            centre[2] = by_laser or (height or 0.0) + (stand_ins.takeoff or 0.0)
        elif height is not None and stand_ins.takeoff is not None:
            centre[2] = stand_ins.takeoff + height
        elif altitude is None:
            centre[2] = terrain.elevation(centre[None])[0] + (camera.ground_height or 0.0)
        else:
            centre[2] = (
                altitude if height is None else np.clip(altitude - height, terrain.lowest, terrain.highest) + height
            )
    return centres


def metadata_errors(camera: Camera, height: float) -> tuple[np.ndarray, np.ndarray]:
    """Standard deviations of a pose's `POSE_SIZE` numbers: the photo's own, and those shared with its flight."""
    gps, shared_gps = (camera.position_error,) * 2 if camera.position_error else (GPS_ERROR, SHARED_GPS_ERROR)
    own = [gps, gps, HEIGHT_ERROR * height, TILT_ERROR, TILT_ERROR, HEADING_ERROR, 0, 0]
    shared = [
        shared_gps,
        shared_gps,
        SHARED_HEIGHT_ERROR * height,
        0,
        0,
        SHARED_HEADING_ERROR,
        FOCAL_ERROR,
        RADIAL_ERROR,
    ]
    return np.array(own), np.array(shared)


def box_sizes(poses: Poses, index: np.ndarray, boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(N,)`: the root mean square of each box's sides, in metres across the line of sight."""
    pixels = np.maximum(np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T) / math.sqrt(2), 1)
    return pixels * poses.depths(index, points) / poses.focal_lengths[index]


def ground_boxes(poses: Poses, index: np.ndarray, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(N, 5)`: oriented boxes on level ground through `points`, in metres east and north. NaN at the horizon."""
    rays = poses.rays(np.repeat(index, 4), oriented.corners(rows).reshape(-1, 2)).reshape(-1, 4, 3)
    centres = poses.centres[index, None]
    steps = (points[:, None, 2:] - centres[..., 2:]) / np.where(rays[..., 2:] < 0, rays[..., 2:], np.nan)
    return oriented.from_skewed(centres[..., :2] + steps * rays[..., :2])


def ground_dimensions(rows: np.ndarray) -> np.ndarray:
    """`(N, 3)`: length, width and heading of `(N, 5)` oriented boxes in metres east and north.

    The heading is the long side's, in degrees clockwise from north. It is below 180, as a box has no front.
    """
    length, width, angle = oriented.canonical(rows)[:, 2:].T
    return np.column_stack([length.round(3), width.round(3), (90 - np.degrees(angle)).round(1) % 180])


def box_covariances(
    poses: Poses, index: np.ndarray, boxes: np.ndarray, points: np.ndarray, terrain: Terrain
) -> np.ndarray:
    """`(N, 2, 2)`: the error of a position under a perfect pose. A box's centre is inexact, and above the ground."""
    sizes, leans = box_sizes(poses, index, boxes, points), poses.leans(index, points)
    elevation_variances = (0.3 * sizes) ** 2 + terrain.elevation_error(points) ** 2
    along_ray = leans[:, :, None] * leans[:, None] * elevation_variances[:, None, None]
    return along_ray + np.eye(2) * (CENTRE_ERROR * sizes[:, None, None]) ** 2


def error_radii(covariances: np.ndarray) -> np.ndarray:
    """`(N,)`: the radius that holds 95% of each `(N, 2, 2)` normal distribution, to within 2%."""
    (a, b), (_, c) = covariances.transpose(1, 2, 0)
    mean, spread = (a + c) / 2, np.hypot((a - c) / 2, b)
    ratio = np.sqrt(np.maximum(mean - spread, 0) / np.maximum(mean + spread, 1e-12))
    return np.sqrt(mean + spread) * (1.960 + 0.488 * ratio**3)


def _cached_dem(path: str | Path, frame: LocalFrame) -> Dem:
    return _read_dem(path, Path(path).is_file() and Path(path).stat().st_mtime_ns, frame)


@lru_cache(maxsize=4)
def _read_dem(path: str | Path, _version: int, frame: LocalFrame) -> Dem:
    return Dem(path, frame, DEM_REACH + 300)
