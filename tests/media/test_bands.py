import cv2
import numpy as np
import pytest
import rasterio

from helpers.predict_cases import save_photo, save_raster
from sora_det import UserError
from sora_det.inference.inputs import as_reader
from sora_det.inference.sources import open_source
from sora_det.media.bands import RGB, bands_for, name_bands
from sora_det.media.pixels import describe, open_pixels

VALUES = np.random.default_rng(0).integers(1, 255, (40, 50, 16), np.uint8)
RGBN = (*RGB, "nir")


@pytest.mark.parametrize(
    ("descriptions", "colours", "names"),
    [
        ("Blue,Green,Red,Near-Infrared", "red,green,blue,undefined", "blue,green,red,nir"),
        ("B02,B03,B04,B08", "gray,,,", "blue,green,red,nir"),
        ("Coastal Blue,Blue,Green,Red Edge,Red (668 nm)", ",,,,", "coastal,blue,green,red edge,red"),
        ("Band_1,Band_2,Band_3,Band_4", "gray,,,", "red,green,blue,nir"),
        (",,,,", "red,green,blue,,alpha", "red,green,blue,nir,alpha"),
        (",,,,", "gray,,,,", "red,green,blue,band 4,band 5"),
        ("NIR,Red,Green", "red,green,blue", "nir,red,green"),
        ("red,green,blue,nir,nir", ",,,,", "red,green,blue,nir,band 5"),
        (",", "gray,alpha", "grey,alpha"),
    ],
)
def test_names(descriptions, colours, names):
    assert ",".join(name_bands(descriptions.split(","), colours.split(","))) == names


def test_descriptions_choose_the_bands(tmp_path):
    with rasterio.open(save_raster(tmp_path / "a.tif", VALUES[..., :4]), "r+") as file:
        file.descriptions = "blue", "green", "red", "nir"
    np.testing.assert_array_equal(open_pixels(file.name).whole(), VALUES[..., [2, 1, 0]])
    np.testing.assert_array_equal(open_pixels(file.name, ["NIR", 1]).whole(), VALUES[..., [3, 0]])


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_fourth_band_is_infrared_unless_it_looks_like_alpha(tmp_path, suffix):
    def save(pixels):
        if suffix == "tif":
            return save_raster(tmp_path / "a.tif", pixels, meanings=[*RGB, "alpha"])
        cv2.imwrite(str(tmp_path / "a.png"), pixels[..., [2, 1, 0, 3]])
        return tmp_path / "a.png"

    pixels = VALUES[..., :4].copy()
    pixels[:30, :, 3] = 0  # water
    np.testing.assert_array_equal(open_pixels(save(pixels), RGBN).whole(), pixels)
    np.testing.assert_array_equal(open_pixels(save(pixels)).whole(), pixels[..., :3])
    pixels[32:, :, 3] = 255  # an alpha band with a soft edge
    assert describe(save(pixels)).bands == RGB
    with pytest.raises(UserError, match="no nir"):
        open_pixels(save(pixels), RGBN)


@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (2, "int16"), (5, "uint16"), (16, "float64"), (16, "u1")])
def test_any_number_of_bands_of_any_type(tmp_path, count, dtype):
    values = VALUES[..., :count]
    path = save_raster(tmp_path / "a.tif", values.astype(dtype))
    names = describe(path).bands
    for source in (path, path.read_bytes(), values.astype(dtype), open_source(path)):
        reader = as_reader(source, names, (0, 255))
        np.testing.assert_array_equal(reader.read(0, 0, 40, 50), values)
    shrunk = reader.read(0, 0, 40, 50, (20, 25))
    np.testing.assert_allclose(shrunk, values.reshape(20, 2, 25, 2, count).mean((1, 3)), atol=0.51)


def test_a_source_without_the_bands_is_refused_and_grey_serves_colour(tmp_path):
    grey, photo = save_raster(tmp_path / "grey.tif", VALUES[..., 0]), save_photo(tmp_path / "a.png", VALUES[..., :3])
    for source in (grey, photo, photo.read_bytes(), VALUES[..., :3], open_source(grey)):
        with pytest.raises(UserError, match="Needed are red, green, blue, nir"):
            as_reader(source, RGBN)
    np.testing.assert_array_equal(open_pixels(grey).whole(), VALUES[..., [0, 0, 0]])
    np.testing.assert_array_equal(open_pixels(grey, ["thermal"]).whole(), VALUES[..., :1])
    expected = cv2.cvtColor(VALUES[..., :3].copy(), cv2.COLOR_RGB2GRAY)
    np.testing.assert_allclose(open_pixels(photo, ["grey"]).whole()[..., 0], expected, atol=1)


def test_chosen_bands_must_suit_the_weights():
    assert bands_for(RGB, [5]) == (5, 5, 5) and bands_for(RGBN, None) == RGBN
    with pytest.raises(UserError, match="the weights take 4"):
        bands_for(RGBN, [1, 2, 3])


def test_real_cases(real_data):
    scene = open_pixels(real_data.parent / "cases/band-names/scene.tif").whole()
    assert (np.diff(scene.mean((0, 1))) < 0).all()  # the picture is reddish, and stored with blue first
    assert {describe(path).bands for path in (real_data / "gis/naip/images").iterdir()} == {RGBN}
    assert describe(real_data / "imagery/rgba_epsg32615.tif").bands == RGB
