import cv2
import numpy as np
import pytest
import rasterio
from msgspec.structs import replace
from rasterio.transform import from_origin
from rasterio.warp import transform

from sora_det.common.errors import UserError
from sora_det.media.camera import Camera, Position
from sora_det.media.placing import StandIns, error_radii, place_boxes
from sora_det.media.poses import POSE_SIZE, Poses
from sora_det.media.terrain import Terrain

LOCAL = "+proj=aeqd +lat_0=46.8 +lon_0=-92 +datum=WGS84"
CAMERA = Camera((3000, 4000), Position(46.8, -92, 240), height=40, yaw=0, pitch=-90, focal_length=2000)


def metres(camera, pixels, **stand_ins):
    placed = place_boxes(camera, np.tile(pixels, 2) + np.array([-5.0, -5, 5, 5]), StandIns(**stand_ins))
    return np.array(transform("EPSG:4326", LOCAL, *placed.positions.T)).T, placed.errors


def write_dem(path, elevation, **profile):
    east, north = np.meshgrid(np.arange(-297.5, 300, 5), np.arange(297.5, -300, -5))
    grid = {"crs": LOCAL, "transform": from_origin(-300, 300, 5, 5), "dtype": "float32"} | profile
    with rasterio.open(path, "w", "GTiff", 120, 120, 1, **grid) as file:
        file.write(elevation(east, north), 1)
    return path


@pytest.mark.parametrize(
    ("angles", "pixel", "expected"),
    [
        ({}, (3000, 1000), (20, 10)),
        ({"yaw": 90}, (3000, 1000), (10, -20)),
        ({"yaw": 180, "roll": 180}, (3000, 1000), (20, 10)),
        ({"yaw": -90, "pitch": -45}, (2000, 1500), (-40, 0)),
        ({"pitch": -45}, (2000, 500), (0, 120)),
        ({"pitch": 0, "roll": 90}, (4000, 1500), (0, 40)),
    ],
)
def test_hand_worked_positions(angles, pixel, expected):
    assert metres(replace(CAMERA, **angles), [pixel])[0][0] == pytest.approx(expected, abs=0.02)


def test_a_ray_near_the_horizon_has_no_position():
    placed = place_boxes(replace(CAMERA, pitch=-3), np.array([[0, y, 9, y + 9.0] for y in (100, 1500, 1800, 2900)]))
    assert np.isnan(placed.positions[:2]).all() and np.isnan(placed.errors[:2]).all()
    assert placed.errors[2] > 3 * placed.errors[3] and np.isfinite(placed.footprint).all()


def test_the_lens_agrees_with_opencv_and_the_jacobian_with_differences():
    rng = np.random.default_rng(0)
    poses = Poses.of([replace(CAMERA, yaw=30, pitch=-70, roll=5, distortion=(-0.1, 0.02, 0))], [[3, 4, 40]])
    index, pixels = np.zeros(50, int), rng.uniform((500, 500), (3500, 2500), (50, 2))
    points = poses.to_ground(index, pixels, Terrain())
    matrix, local = np.array([[2e3, 0, 2e3], [0, 2e3, 1500], [0, 0, 1]]), (points - (3, 4, 40)) @ poses.rotations[0]
    projected = cv2.projectPoints(local, np.zeros(3), np.zeros(3), matrix, np.array([-0.1, 0.02, 0, 0]))[0]
    assert np.allclose(projected[:, 0], pixels, atol=0.01) and np.allclose(poses.to_pixels(index, points), pixels)
    moved = [poses.changed(1e-6 * step[None]).to_ground(index, pixels, Terrain()) for step in np.eye(POSE_SIZE)]
    differences = (np.stack(moved, axis=2) - points[..., None])[:, :2] / 1e-6
    jacobians = poses.jacobians(index, points)[0]
    assert np.allclose(jacobians[..., :6], differences[..., :6], atol=1e-2)
    assert np.allclose(jacobians[..., 6:], differences[..., 6:], rtol=0.25, atol=1e-2)


@pytest.mark.parametrize("pitch", [-90, -45])
def test_the_stated_error_is_honest_and_not_idle(pitch):
    rng, shares = np.random.default_rng(1), []
    for _ in range(100):
        pixels, true = rng.uniform((0, 500), (4000, 3000), (3, 2)), replace(CAMERA, pitch=pitch)
        position = Position(46.8 + rng.normal(0, 2) / 111e3, -92 + rng.normal(0, 2) / 76e3)
        recorded = replace(true, position=position, yaw=rng.normal(0, 5), height=rng.normal(40, 4))
        boxes = np.tile(pixels, 2)
        placed = place_boxes(recorded, boxes)
        misses = (placed.positions - place_boxes(true, boxes).positions) * (76e3, 111e3)
        shares += list(np.hypot(*misses.T) / placed.errors)
    assert 0.6 < np.quantile(shares, 0.95) < 1


@pytest.mark.parametrize("minor", [0, 0.5, 0.8, 1])
def test_error_radii_hold_95_percent(minor):
    distances = np.hypot(*(np.random.default_rng(0).normal(size=(100_000, 2)) * (1, minor)).T)
    assert error_radii(np.diag([1, minor**2])[None])[0] == pytest.approx(np.quantile(distances, 0.95), rel=0.02)


def test_stand_ins_fill_in_only_what_is_missing():
    bare = Camera(CAMERA.shape, CAMERA.position, yaw=90)
    problem = place_boxes(bare, np.zeros((1, 4))).problem
    assert "--height and --pitch and --focal-length" in problem
    position = metres(bare, [(3000, 1500)], height=30, takeoff=10, pitch=-90, heading=0, focal_length=17.307)[0]
    assert position[0] == pytest.approx((0, -20), abs=0.02)
    assert "GPS" in place_boxes(None, np.zeros((0, 4))).problem
    assert "--takeoff" in place_boxes(replace(CAMERA, height=-3), np.zeros((1, 4))).problem
    with pytest.raises(UserError, match="--pitch is 90"):
        StandIns(pitch=90)


def test_a_dem(tmp_path):
    slope = write_dem(tmp_path / "slope.tif", lambda east, north: 200 + east / 4)
    assert metres(CAMERA, [(4000, 1500), (0, 1500)], dem=slope)[0][:, 0] == pytest.approx((32, -160 / 3), abs=0.1)
    ridge = write_dem(tmp_path / "ridge.tif", lambda east, north: np.where(abs(east - 25) < 10, 220, 200), nodata=-9)
    wrong_altitude = replace(CAMERA, position=Position(46.8, -92, 170))
    assert metres(wrong_altitude, [(4000, 1500), (0, 1500)], dem=ridge)[0][:, 0] == pytest.approx((20, -40), abs=0.1)
    with pytest.raises(UserError, match="no elevations near"):
        metres(replace(CAMERA, position=Position(40, -92)), [(0, 0)], dem=slope)
    (tmp_path / "text.tif").write_text("no DEM")
    with pytest.raises(UserError, match=r"text\.tif"):
        metres(CAMERA, [(0, 0)], dem=tmp_path / "text.tif")
