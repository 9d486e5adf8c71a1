"""Ground positions of the objects in photos and video. The camera looks straight down from 40 m, facing east."""

import json

import numpy as np
import pytest
from rasterio import Affine
from rasterio.warp import transform

from helpers.predict_cases import records, save_drone_photo, save_raster, save_video, scene
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.media.placing import StandIns
from sora_det.workflows.predict import predict

LOCAL = "+proj=aeqd +lat_0=46 +lon_0=9 +datum=WGS84"
FOCAL = 24 * 160 / np.hypot(36, 24)  # in pixels: the pictures' diagonal is 160
# The square's centre is 40 px left of the picture's, which is north, and 8 px above it, which is east.
EXPECTED = np.array([8, 40]) * 40 / FOCAL


def metres(longitude, latitude):
    return np.ravel(transform("EPSG:4326", LOCAL, [longitude], [latitude]))


def place_of(record):
    return metres(record["ground"]["longitude"], record["ground"]["latitude"])


def test_a_photos_boxes_are_placed_and_one_that_cannot_be_keeps_them(tmp_path, finder, capsys):
    save_drone_photo(tmp_path / "a.jpg")
    save_drone_photo(tmp_path / "b.jpg", RelativeAltitude=None)
    command = ["predict", str(tmp_path), "--out", str(tmp_path), "--format=geojson", "--format=csv"]
    assert main(command) == 1 and "b.jpg: records no height. Give --height" in capsys.readouterr().err
    placed, unplaced = records(tmp_path)
    assert place_of(placed) == pytest.approx(EXPECTED, abs=0.1) and 3 < placed["ground"]["error_m"] < 15
    assert "ground" not in unplaced and unplaced["bbox"] == placed["bbox"] and not (tmp_path / "b.geojson").exists()
    [feature] = json.loads((tmp_path / "a.geojson").read_text())["features"]
    latitude, longitude, error = placed["ground"].values()
    assert (feature["geometry"]["coordinates"], feature["properties"]["error_m"]) == ([longitude, latitude], error)
    assert f",{latitude},{longitude},{error}" in (tmp_path / "predictions.csv").read_text()
    assert f"[{longitude},{latitude}]" in (tmp_path / "review.html").read_text()

    assert main([*command, "--height", "80"]) == 0 and finder.seen == 2
    np.testing.assert_allclose([place_of(each) for each in records(tmp_path)], [EXPECTED, 2 * EXPECTED], atol=0.2)


def test_a_dem_is_used_and_one_of_elsewhere_refused(tmp_path, finder):
    photo, elevations = save_drone_photo(tmp_path / "a.jpg"), np.full((20, 20), 480, np.float32)
    dem = save_raster(tmp_path / "dem.tif", elevations, crs=LOCAL, transform=Affine(100, 0, -1000, 0, -100, 1000))
    predict(photo, out=tmp_path, stand_ins=StandIns(dem=dem, takeoff=500), drawings=False)
    assert place_of(records(tmp_path)[0]) == pytest.approx(1.5 * EXPECTED, abs=0.15)
    with pytest.raises(UserError, match=r"far\.tif: has no elevations near"):
        predict(photo, out=tmp_path / "out", stand_ins=StandIns(dem=save_raster(tmp_path / "far.tif", elevations)))


def test_a_box_at_the_horizon_keeps_its_row_without_a_place(tmp_path, finder):
    photo = save_drone_photo(tmp_path / "a.jpg", GimbalPitchDegree=-6)
    assert not predict(photo, out=tmp_path, formats=["geojson", "kml", "gpkg"], drawings=False).errors
    [feature] = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert feature["geometry"] is None and "ground" not in records(tmp_path)[0]


@pytest.mark.parametrize("gimbal", ["[gb_yaw: 90 gb_pitch: -90]", ""])
def test_frames_are_placed_from_telemetry_or_else_get_the_cameras_position(tmp_path, finder, gimbal):
    video = save_video(tmp_path / "a.mp4", [scene()] * 3, rate=1)
    cue = "{0}\n00:00:0{0},000 --> 00:00:0{1},000\n[focal_len: 24.00] [latitude: 46.000{0}0] [longitude: 9.00000] "
    cue += f"[rel_alt: 40.0 abs_alt: 540.0] {gimbal}\n\n"
    (tmp_path / "a.SRT").write_text("".join(cue.format(second, second + 1) for second in range(3)))
    summary = predict(video, out=tmp_path, formats=["geojson"], drawings=False)
    assert [each["gps"]["latitude"] for each in records(tmp_path)] == [46, 46.0001, 46.0002]
    if gimbal:
        expected = [EXPECTED + (0, 11.115 * second) for second in range(3)]  # noqa: RUF005
        np.testing.assert_allclose([place_of(each) for each in records(tmp_path)], expected, atol=0.2)
        features = json.loads((tmp_path / "a.geojson").read_text())["features"]
        assert [each["properties"]["frame"] for each in features] == [0, 1, 2] and not summary.errors
    else:
        assert "--pitch and --heading" in summary.errors[0] and "ground" not in records(tmp_path)[0]
