"""Side files are compared with what GDAL itself makes of them."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import Affine
from rasterio.crs import CRS

from helpers.predict_cases import UTM, save_photo, save_raster, scene
from sora_det import UserError
from sora_det.media.georeference import WGS84, Georeference
from sora_det.media.images import image_shape, read_image
from sora_det.media.pixels import content_stamp, describe, open_pixels

WORLD = "0.1\r\n0.01\r\n0.02\r\n-0.1\r\n500000.05\r\n5399999.95\r\n"
MOVED = "<GeoTransform>500025, 0.2, 0, 4000010, 0, -0.2</GeoTransform>"


def aux(path, content):
    path.with_name(f"{path.name}.aux.xml").write_text(f"<PAMDataset>{content}</PAMDataset>")


@pytest.mark.parametrize(
    ("crs", "transform", "gsd"),
    [
        (32633, Affine(0.6, 0, 300000, 0, -0.6, 5e6), 0.6),
        (32633, Affine(0.3, 0.4, 300000, 0.4, -0.3, 5e6), 0.5),
        (2229, Affine(1, 0, 6.5e6, 0, -1, 1.8e6), 0.3048006),  # survey feet
        (3857, Affine(1, 0, 0, 0, -1, 8399738), 0.5008),  # at 60 degrees north
        (4326, Affine(2e-5, 0, 179.99999, 0, -1e-5, 60), (1.1160 * 1.11412) ** 0.5),
    ],
)
def test_the_gsd_is_in_metres_on_the_ground(crs, transform, gsd):
    assert Georeference(CRS.from_epsg(crs), transform).gsd == pytest.approx(gsd, rel=2e-4)


def test_pixels_go_to_the_ground_and_back():
    place = Georeference(CRS.from_epsg(32633), Affine(0.1, 0.02, 500000, 0.01, -0.1, 5400000))
    points = np.random.default_rng(0).uniform(0, 5000, (4, 5, 2))
    np.testing.assert_allclose(place.to_ground(np.zeros(2), WGS84), [15, 48.753013], atol=1e-6)
    np.testing.assert_allclose(place.to_pixels(place.to_ground(points, WGS84), WGS84), points, atol=1e-4)
    np.testing.assert_allclose(
        place.window(30, 40, 9, 9).to_ground(points), place.to_ground(points + np.array([30, 40]))
    )
    pixels = place.to_pixels(np.array([[15, 48], [15, 123], [np.nan, 0]]), WGS84)
    assert np.isfinite(pixels).all(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "names", ["a.tif a.tfw", "a.png a.pgw", "a.jpg a.jgw", "A.JPG A.JGW", "a.jpeg a.jpegw", "a.b.png a.b.wld"]
)
def test_a_world_file_with_a_prj(tmp_path, names):
    path, world = (tmp_path / name for name in names.split())
    Image.fromarray(scene()).save(path)
    world.write_text(WORLD)
    assert describe(path).georeference is None
    world.with_suffix(".prj").write_text(CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    place = describe(path).georeference
    with rasterio.open(path) as file:
        assert place.transform.almost_equals(file.transform, 1e-8) and place.crs.to_epsg() == 32633


@pytest.mark.parametrize("content", ["", MOVED, f"<SRS>{CRS.from_epsg(32632).to_wkt()}</SRS>{MOVED}"], ids=len)
def test_aux_xml_overrules_the_raster_and_that_its_world_file(tmp_path, content):
    path = save_raster(tmp_path / "a.tif", scene())
    stamp = content_stamp(path)
    path.with_suffix(".tfw").write_text(WORLD)
    aux(path, content)
    place = describe(path).georeference
    with rasterio.open(path) as file:
        assert (place.crs, place.transform) == (file.crs, file.transform)
    assert (place.transform == UTM["transform"]) == (not content) and content_stamp(path) != stamp


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_nodata_in_aux_xml(tmp_path, suffix):
    values = np.tile(np.linspace(1000, 2000, 100).astype(np.uint16), (40, 1))
    values[20:] = 1500
    Image.fromarray(values).save(path := tmp_path / f"a.{suffix}")
    aux(path, '<PAMRasterBand band="1"><NoDataValue>1.5E+03</NoDataValue></PAMRasterBand>')
    reader = open_pixels(path)
    assert reader.read(20, 0, 20, 100) is None
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning), rasterio.open(path) as file:
        np.testing.assert_array_equal(reader.valid_mask(100), file.read_masks(1) > 0)


def test_a_mask_in_a_side_file(tmp_path):
    mask = np.tile(np.arange(128) < 64, (96, 1))
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK="NO"):
        path = save_raster(tmp_path / "a.tif", scene(), mask=mask)
    assert (tmp_path / "a.tif.msk").exists()
    np.testing.assert_array_equal(open_pixels(path).valid_mask(64), mask[::2, ::2])


def test_a_placed_photo_is_not_turned(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    path = save_photo(tmp_path / "a.png", exif=exif)
    path.with_suffix(".pgw").write_text(WORLD)
    assert image_shape(path) == (96, 128)
    np.testing.assert_array_equal(read_image(path), scene())


def test_side_files_are_only_read(tmp_path, server):
    path, address = save_raster(tmp_path / "a.tif", scene()), f"http://{server.address}/x"
    aux(path, f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">/vsicurl/{address}.tif</MDI></Metadata>')
    assert open_pixels(path).overview(32).shape == (24, 32, 3)
    for content in (f"<SRS>{address}</SRS>", "<GeoTransform>1,2</GeoTransform>", "<Open>"):
        aux(path, content)
        with pytest.raises(UserError, match=r"a\.tif\.aux\.xml: is damaged"):
            describe(path)
    assert server.requests == []


def test_real_cases(real_data):
    cases = real_data.parent / "cases"
    place = describe(cases / "world-file/dop.tif").georeference
    np.testing.assert_allclose(place.to_ground(np.zeros(2), WGS84), [15, 48.753], atol=1e-4)
    assert describe(cases / "moved-georeference/moved.tif").georeference.transform.c == 500025
    assert describe(cases / "jp2/tile_TCI.jp2").gsd == 0.1
    assert open_pixels(real_data / "imagery/DJI_0024.JPG").gsd == pytest.approx(0.018, abs=0.002)
    with pytest.raises(UserError, match=r"raw photo.*Convert it"):
        describe(cases / "dng-thumbnail/DJI_0007.DNG")
