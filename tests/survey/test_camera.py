import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base
from scipy.spatial.transform import Rotation

from sora_det.media.camera import Position, read_camera

GPS = {1: "N", 2: (46.0, 30.0, 0.0), 3: "W", 4: (92.0, 0.0, 0.0), 6: 198.0}
NADIR = {"RelativeAltitude": "+40.00", "GimbalYawDegree": "+45.0", "GimbalPitchDegree": "-90.0"}


def camera_of(path, size=(400, 300), lens=None, dji=NADIR, xmp=None, gps=GPS, orientation=1):
    exif = Image.Exif()
    exif[IFD.GPSInfo], exif[IFD.Exif] = gps, lens or {Base.FocalLengthIn35mmFilm: 20}
    exif[Base.Orientation] = orientation
    xmp = xmp or "<rdf:Description " + " ".join(f'drone-dji:{key}="{value}"' for key, value in dji.items()) + "/>"
    Image.new("RGB", size).save(path, exif=exif.tobytes(), xmp=xmp.encode())
    return read_camera(path)


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_a_dji_photo(tmp_path, suffix):
    camera = camera_of(tmp_path / f"a.{suffix}", gps=GPS | {9: "V"})
    assert (camera.position, camera.height, camera.yaw, camera.pitch) == (Position(46.5, -92, 198), 40, 45, -90)
    assert camera.gsd == pytest.approx(40 * 43.267 / 20 / 500, rel=1e-4)


@pytest.mark.parametrize(
    ("size", "lens", "dji", "pixels"),
    [
        ((400, 225), {Base.FocalLengthIn35mmFilm: 20, Base.FocalLength: 3.61}, {}, 3.61 / 6.25 * 400),
        ((547, 308), {Base.FocalLengthIn35mmFilm: 24, Base.FocalLength: 8.8}, {}, 8.8 / 13.2 * 547),
        ((486, 365), {Base.FocalLengthIn35mmFilm: 24, Base.FocalLength: 8.8}, {}, 8.8 / 13.2 * 547),
        ((400, 300), {Base.FocalLengthIn35mmFilm: 20, Base.DigitalZoomRatio: 2.0}, {}, 462.2),
        ((528, 396), None, {"CalibratedFocalLength": 3725.0, "CalibratedOpticalCenterX": 2640}, 372.5),
        ((400, 300), {Base.FocalLength: 5.0, Base.FocalPlaneXResolution: 2540.0, Base.ExifImageWidth: 800}, {}, 250),
    ],
)
def test_focal_length_of_crops_zooms_and_resized_copies(tmp_path, size, lens, dji, pixels):
    assert camera_of(tmp_path / "a.jpg", size, lens, NADIR | dji).focal_length == pytest.approx(pixels, rel=0.003)


@pytest.mark.parametrize(
    ("change", "metres"),
    [
        ({"GimbalPitchDegree": "-30"}, 80),
        ({"LRFStatus": "Normal", "LRFTargetDistance": "25"}, 25),
        ({"LRFStatus": "TooFar", "LRFTargetDistance": "25"}, 40),
        ({"GimbalPitchDegree": "0"}, None),
        ({"RelativeAltitude": "-3"}, None),
        ({"RelativeAltitude": "nan"}, None),
    ],
)
def test_gsd_follows_the_distance_to_the_ground(tmp_path, change, metres):
    camera = camera_of(tmp_path / "a.jpg", dji=NADIR | change)
    assert camera.gsd == (metres and pytest.approx(metres / camera.focal_length))


@pytest.mark.parametrize("angles", [(30, 0, 0), (30, 0, 4), (-100, 20, -7), (200, -5, 3)])
def test_pix4d_angles_give_the_same_rotation(tmp_path, angles):
    tags = zip(("Yaw", "Pitch", "Roll", "AboveGroundAltitude"), (*angles, "101/2"), strict=True)
    camera = camera_of(tmp_path / "a.jpg", xmp="".join(f"<Camera:{key}>{value}</Camera:{key}>" for key, value in tags))
    expected = Rotation.from_euler("ZYX", angles, degrees=True) * Rotation.from_euler("Y", -90, degrees=True)
    actual = Rotation.from_euler("ZYX", (camera.yaw, camera.pitch, camera.roll), degrees=True)
    assert np.allclose(actual.as_matrix(), expected.as_matrix()) and camera.height == 50.5


def test_files_without_a_camera(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "plain.jpg")
    (tmp_path / "text.jpg").write_text("no photo")
    assert [read_camera(tmp_path / name) for name in ("plain.jpg", "text.jpg", "missing.jpg")] == [None] * 3


def test_a_real_photo(real_data):
    camera = read_camera(real_data / "imagery" / "DJI_0024.JPG")
    assert (camera.yaw, camera.pitch, camera.height) == (-140, -89.9, 39.9)
    assert camera.gsd == pytest.approx(39.9 * 6.17 / 3.61 / 4000, rel=0.02)  # the sensor is 6.17 mm wide
