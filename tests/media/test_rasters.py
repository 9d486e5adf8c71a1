import numpy as np
import pytest
import rasterio
from PIL import Image

from helpers.predict_cases import save_raster, scene
from sora_det import Detector, UserError
from sora_det.inference.sources import open_source
from sora_det.media import block_cache, rasters
from sora_det.media.images import read_image
from sora_det.media.rasters import Raster

LAYOUTS = {
    "strips": {"blockysize": 7, "compress": "lzw"},
    "tiles": {"tiled": True, "blockxsize": 64, "blockysize": 48, "compress": "deflate"},
    "planes": {"interleave": "band", "BIGTIFF": "YES"},
}


@pytest.fixture
def by_window(monkeypatch):
    """Treat every raster as a large one."""
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", 0)
    monkeypatch.setattr(rasters, "_STRIP_ROWS", 32)
    monkeypatch.setattr(rasters, "_CACHED_WIDTH", 0)


def whole(raster):
    return raster.read(0, 0, *raster.shape)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_window_is_that_part_of_the_picture(tmp_path, by_window, monkeypatch, layout):
    monkeypatch.setattr(block_cache, "KEPT_ROWS", 64)
    random = np.random.default_rng(1)
    pixels = random.integers(0, 256, (203, 301, 3), np.uint8)
    raster = Raster(save_raster(tmp_path / "a.tif", pixels, **LAYOUTS[layout]))
    for _ in range(20):
        (top, bottom), (left, right) = (np.sort(random.choice(side + 1, 2, replace=False)) for side in raster.shape)
        window = raster.read(top, left, bottom - top, right - left)
        np.testing.assert_array_equal(window, pixels[top:bottom, left:right])


def test_strips_are_decoded_once_for_a_row_of_windows(tmp_path, by_window, monkeypatch):
    raster = Raster(save_raster(tmp_path / "a.tif", scene(shape=(256, 1024)), blockysize=8, compress="lzw"))
    read, rows = raster._decode, []
    monkeypatch.setattr(raster, "_decode", lambda *window: rows.append(window[2]) or read(*window))
    for top in (0, 96, 128):
        for left in range(0, 1024, 128):
            raster.read(top, left, 128, 128)
    assert sum(rows) == 256


def test_one_compressed_strip_is_decoded_in_one_go(tmp_path, by_window):
    pixels = np.random.default_rng(0).integers(0, 256, (2100, 40), np.uint8)
    raster = Raster(save_raster(tmp_path / "a.tif", pixels, blockysize=2100, compress="lzw"))
    np.testing.assert_array_equal(raster.read(2000, 0, 100, 40)[..., 0], pixels[2000:])
    assert raster._cell == (2100, 40)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 65535), ("int16", -9999), ("float32", np.nan)])
def test_deep_data_has_one_scaling_that_nodata_does_not_move(tmp_path, by_window, layout, dtype, nodata):
    pixels = np.tile(np.linspace(1000, 3000, 400), (300, 1)).astype(dtype)
    pixels[100:] = nodata
    raster = Raster(save_raster(tmp_path / "a.tif", pixels, nodata=nodata, **LAYOUTS[layout]))
    row = np.concatenate([raster.read(0, left, 50, 100)[0, :, 0] for left in range(0, 400, 100)])
    np.testing.assert_allclose(row, np.linspace(0, 255, 400), atol=4)
    assert raster.read(100, 0, 200, 400) is None
    assert raster.read(99, 0, 200, 400) is not None


@pytest.mark.parametrize(
    ("dtype", "fill"), [("uint16", 0), ("uint16", 65535), ("int16", -9999), ("float32", np.finfo("float32").min)]
)
def test_an_undeclared_border_does_not_move_the_scaling(tmp_path, request, dtype, fill):
    pixels = np.full((300, 500), fill, dtype)
    pixels[200:, 100:] = np.linspace(9000, 11000, 400)
    path = save_raster(tmp_path / "a.tif", pixels, **LAYOUTS["tiles"])
    images = [read_image(path), whole(Raster(path))]
    request.getfixturevalue("by_window")
    for image in (*images, whole(Raster(path))):
        np.testing.assert_allclose(image[250, 100:, 0], np.linspace(0, 255, 400), atol=4)


def test_a_few_objects_on_a_ground_of_zero_all_stay_visible(tmp_path, by_window):
    pixels = np.zeros((300, 500), np.uint16)
    pixels[20:28, 20:28], pixels[200:208, 400:408] = 2000, 3000
    path = save_raster(tmp_path / "a.tif", pixels, **LAYOUTS["tiles"])
    for image in (read_image(path), whole(Raster(path))):
        assert image[[0, 24, 204], [0, 24, 404], 0].tolist() == [0, 170, 255]


@pytest.mark.parametrize("kind", ["alpha", "mask", "alpha after five bands"])
def test_what_is_masked_cannot_be_seen(tmp_path, finder, kind):
    pixels = scene([(16, 16, 0), (96, 16, 0)])
    mask = np.full((96, 128), 255, np.uint8)
    mask[:, 64:] = 0
    if kind == "mask":
        path = save_raster(tmp_path / "a.tif", pixels, mask=mask)
    else:
        extra = 0 if kind == "alpha" else 2
        meanings = ["red", "green", "blue", *["undefined"] * extra, "alpha"]
        path = save_raster(tmp_path / "a.tif", np.dstack([pixels, pixels[..., :extra], mask]), meanings=meanings)
    assert Raster(path).read(0, 64, 96, 64) is None
    np.testing.assert_array_equal(read_image(path), whole(Raster(path)))
    np.testing.assert_allclose(Detector()(path).boxes, [[16, 16, 32, 32]], atol=0.01)


def test_white_objects_stay_white_where_white_is_nodata(tmp_path):
    pixels = scene()
    pixels[60:70, 60:70] = 255
    np.testing.assert_array_equal(whole(Raster(save_raster(tmp_path / "a.tif", pixels, nodata=255))), pixels)


def test_bands_are_found_by_meaning_or_chosen(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 5), np.uint8)
    path = save_raster(tmp_path / "a.tif", pixels, meanings=["gray", "blue", "green", "red", "undefined"])
    np.testing.assert_array_equal(whole(open_source(path)), pixels[..., [3, 2, 1]])
    np.testing.assert_array_equal(whole(open_source(path, [5, 1, 1])), pixels[..., [4, 0, 0]])
    np.testing.assert_array_equal(whole(open_source(path, [2])), pixels[..., [1, 1, 1]])
    for bands in ([6], [0, 1, 2]):
        with pytest.raises(UserError, match="has bands 1 to 5"):
            open_source(path, bands)


@pytest.mark.parametrize("mode", ["P", "L", "LA", "1", "CMYK", "I;16"])
def test_plain_tiffs_look_as_in_training(tmp_path, mode):
    image = Image.fromarray(scene())
    (image.convert("L") if mode == "I;16" else image).convert(mode).save(tmp_path / "a.tif")
    np.testing.assert_allclose(whole(open_source(tmp_path / "a.tif")), read_image(tmp_path / "a.tif"), atol=1)


@pytest.mark.parametrize("mode", ["LAB", "YCbCr"])
def test_other_colour_spaces_are_converted(tmp_path, mode):
    Image.fromarray(scene()).convert(mode).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(whole(open_source(tmp_path / "a.tif")), read_image(tmp_path / "a.tif"))
    assert np.abs(read_image(tmp_path / "a.tif").astype(int) - scene()).mean() < 12


@pytest.mark.parametrize(
    ("stored", "options"),
    [([255, 170, 0], {"photometric": "MINISWHITE"}), ([0, 5, 15], {"nbits": 4})],
)
def test_grey_is_shown_from_black_to_white(tmp_path, by_window, stored, options):
    path = save_raster(tmp_path / "a.tif", np.uint8([stored]), **options)
    assert read_image(path)[0, :, 0].tolist() == whole(Raster(path))[0, :, 0].tolist() == [0, 85, 255]


@pytest.mark.parametrize("orientation", [2, 3, 6])
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_turned_tiff_photo_is_upright(tmp_path, mode, orientation):
    Image.fromarray(scene()).convert(mode).save(tmp_path / "a.tif", tiffinfo={274: orientation})
    upright = {2: scene()[:, ::-1], 3: scene()[::-1, ::-1], 6: np.rot90(scene(), -1)}[orientation]
    np.testing.assert_array_equal(open_source(tmp_path / "a.tif"), upright)


def test_a_map_is_never_turned(tmp_path):
    with Image.open(save_raster(tmp_path / "map.tif", scene())) as image:
        place = {tag: image.tag_v2[tag] for tag in (33550, 33922, 34735, 34737)}
    Image.fromarray(scene()).save(tmp_path / "a.tif", tiffinfo={274: 6, **place})
    assert open_source(tmp_path / "a.tif").crs == "EPSG:32633"
    np.testing.assert_array_equal(whole(open_source(tmp_path / "a.tif")), scene())
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), scene())


def test_the_overview_is_the_picture_shrunk(tmp_path, by_window, monkeypatch):
    monkeypatch.setattr(rasters, "_WINDOW", 50)
    pixels = scene(shape=(210, 300))
    overview = Raster(save_raster(tmp_path / "a.tif", pixels)).overview(100)
    np.testing.assert_allclose(overview, pixels.reshape(70, 3, 100, 3, 3).mean(axis=(1, 3)), atol=0.51)


def test_stored_overviews_serve_drawings_and_not_windows(tmp_path, by_window, monkeypatch):
    monkeypatch.setattr(rasters, "_OVERVIEW_ROWS", 10)
    pixels = scene()
    pixels[:, 96:] = 0
    with rasterio.open(save_raster(tmp_path / "a.tif", pixels, nodata=0, tiled=True), "r+") as file:
        file.build_overviews([2], rasterio.enums.Resampling.average)
    with rasterio.open(file.name, "r+") as file:
        file.write(np.full((3, 96, 128), 7, np.uint8))
    view = Raster(file.name).view(32, 16, 96, 64)
    np.testing.assert_allclose(view.overview(48), pixels[16:80, 32:].reshape(32, 2, 48, 2, 3).mean((1, 3)), atol=0.51)
    assert view.valid_mask(48).mean(axis=0).tolist() == [1] * 32 + [0] * 16
    assert (view.read(0, 0, 64, 96, (32, 48)) == 7).all()


@pytest.mark.parametrize("name", ["a#b?c.tif", "zip+file:a!b.tif", "照片 1.TIF"])
def test_any_file_name_is_only_a_name(tmp_path, monkeypatch, name):
    save_raster(tmp_path / "plain.tif", scene()).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(whole(open_source(name)), scene())


def test_a_raster_opens_no_other_file(tmp_path, server):
    virtual = (
        '<VRTDataset rasterXSize="128" rasterYSize="96"><Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        '<VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>/vsicurl/http://{server.address}/other.tif</SourceFilename>"
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    path = save_raster(tmp_path / "a.tif", scene())
    with rasterio.open(path, "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"/vsicurl/http://{server.address}/overview.tif")
    Image.fromarray(scene()[..., 0].astype(np.uint16)).save(tmp_path / "turned.tif", tiffinfo={274: 3})
    for name in ("a.tif.ovr", "virtual.tif"):
        (tmp_path / name).write_text(virtual)
    assert open_source(tmp_path / "turned.tif").shape == (96, 128, 3)
    np.testing.assert_array_equal(whole(Raster(path)), scene())
    assert Raster(path).overview(32).shape == (24, 32, 3)
    for opener in (Raster, open_source):
        with pytest.raises(UserError, match=r"virtual\.tif"):
            opener(tmp_path / "virtual.tif")
    (tmp_path / "a.tif.msk").write_text(virtual)
    with pytest.raises(UserError, match=r"a\.tif\.msk: is not a TIFF mask"):
        whole(Raster(path))
    assert server.requests == []


def test_rasters_that_cannot_be_read_are_refused(tmp_path):
    with pytest.raises(UserError, match="complex numbers"):
        Raster(save_raster(tmp_path / "complex.tif", np.ones((4, 4), np.complex64)))
    with rasterio.open(tmp_path / "wide.tif", "w", "GTiff", 3_000_000, 512, 1, dtype="uint8", sparse_ok=True):
        pass
    with pytest.raises(UserError, match="3,000,000 px"):
        Raster(tmp_path / "wide.tif")
    path = save_raster(tmp_path / "cut.tif", scene(), compress="deflate")
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(UserError, match=r"cut\.tif: is cut short"):
        whole(Raster(path))


def test_real_rasters(real_data):
    for name in ("grey_uint16_epsg32616.tif", "rgb_jpeg_epsg3395.tif"):
        path = real_data / "imagery" / name
        np.testing.assert_array_equal(whole(open_source(path)), read_image(path))
