from itertools import islice

import numpy as np
import pytest
import rasterio

from helpers.predict_cases import UTM, records, save_raster, scene
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.media import rasters
from sora_det.media.images import read_image
from sora_det.media.pixels import common_range, open_pixels
from sora_det.media.radiometry import given_range, robust_range, to_uint8
from sora_det.media.raster_files import RasterFile

SPOILERS = {
    "glint": lambda random, count: np.full(count, 4095),
    "fire": lambda random, count: random.uniform(5000, 30000, count),
    "fire without a gap": lambda random, count: random.uniform(1500, 30000, count),
    "fill": lambda random, count: np.full(count, -32767),
    "odd fill": lambda random, count: np.full(count, -77),
    "fill and fire": lambda random, count: random.choice([-9999, 20000], count),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("share", [0.002, 0.02, 0.1])
@pytest.mark.parametrize("kind", SPOILERS)
def test_outliers_leave_the_range_of_the_rest(kind, share, bands):
    random = np.random.default_rng(0)
    values = random.normal(1200, 100, (20_000, bands))
    expected = np.percentile(values, [0.5, 99.5])
    count = int(share * len(values))
    values[:count] = SPOILERS[kind](random, count)[:, None]
    np.testing.assert_allclose(robust_range(values.astype(np.int16)), expected, atol=0.1 * np.ptp(expected))


@pytest.mark.parametrize("share", [0.3, 0.9, 0.99])
@pytest.mark.parametrize("fill", [-32767, -3.4e38, 65535, np.nan])
def test_fill_may_be_most_of_a_raster(fill, share):
    values = np.full((50_000, 1), fill, np.float32)
    rest = values[int(share * len(values)) :, 0]
    rest[:] = np.linspace(280, 300, len(rest))
    np.testing.assert_allclose(robust_range(values), (280, 300), atol=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_a_clean_scene_keeps_its_percentiles(seed):
    random = np.random.default_rng(seed)
    water = random.normal(200, 10, random.integers(1000, 30_000))
    values = np.concatenate([water, random.gamma(6, 200, 8000)]) * 10 ** random.uniform(-4, 1)
    expected = np.percentile(values, [0.5, 99.5])
    np.testing.assert_allclose(robust_range(values[:, None]), expected, atol=0.15 * np.ptp(expected))


def test_one_bright_band_among_sixteen_is_no_outlier():
    values = np.random.default_rng(0).normal([*[500] * 15, 4000], 50, (2000, 16))
    assert robust_range(values)[1] > 4000


def test_flat_and_empty_scenes():
    flat = np.full((1600, 1), 7, np.uint16)
    assert robust_range(flat) == (7, 8) and robust_range(flat[:0]) == (0, 1)
    flat[0] = 900
    assert robust_range(flat) == (7, 900)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16", "uint32", "int64", "float16", "float32", "float64"])
def test_the_mapping_is_linear_in_every_type(dtype):
    values = np.tile(np.array([0, 10, 14, 30, 99], dtype), 60_000)
    assert to_uint8(values, (10, 30))[-5:].tolist() == [0, 0, 51, 255, 255]
    assert to_uint8(np.float32([np.nan, np.inf, -np.inf, 3.4e38]), (0, 0.1)).tolist() == [0, 255, 0, 255]


@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize(("dtype", "value"), [("float32", 5e4), ("uint16", 40_000), ("int16", -32767)])
def test_a_tenth_of_outliers_costs_no_object_elsewhere(tmp_path, finder, monkeypatch, dtype, value, small):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", small << 24)
    pixels = (scene([(16 + 40 * n, 40 + 20 * n, n % 2) for n in range(6)], (200, 300)) * 8.0 + 300).astype(dtype)
    pixels[:20] = value
    found = Detector()(save_raster(tmp_path / "a.tif", pixels))
    assert sorted(found.boxes[:, 0].round()) == [16 + 40 * n for n in range(6)]


@pytest.mark.parametrize("seed", range(10))
def test_a_large_rasters_sample_holds_a_fire_in_its_true_share(tmp_path, seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(5000, 200_000, 2).tolist()
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", width, height, 1, dtype="uint16", tiled=True, sparse_ok=True, **UTM
    ):
        pass
    windows = islice(RasterFile(str(tmp_path / "a.tif")).scattered_windows(), 256)
    places = np.array([(each.row_off / height, each.col_off / width) for each in windows]) - random.uniform(0, 0.65, 2)
    assert 0.06 < ((places >= 0) & (places < 0.1**0.5)).all(axis=1).mean() < 0.14


def test_chips_with_the_common_range_equal_their_mosaic(tmp_path):
    mosaic = (np.linspace(200, 3000, 256)[:, None] + np.random.default_rng(0).normal(0, 30, (64, 256, 3))).astype("u2")
    chips = [save_raster(tmp_path / f"{x}.tif", mosaic[:, x : x + 64]) for x in range(0, 256, 64)]
    shared = common_range([*chips, save_raster(tmp_path / "8.tif", scene())])
    np.testing.assert_allclose(shared, np.percentile(mosaic, [0.5, 99.5]), atol=15)
    whole = open_pixels(save_raster(tmp_path / "all.tif", mosaic), value_range=shared).load().whole()
    np.testing.assert_array_equal(np.hstack([open_pixels(c, value_range=shared).load().whole() for c in chips]), whole)
    assert common_range([tmp_path / "8.tif"]) is None


def test_a_stored_range_gives_way_to_other_units_and_a_given_one_never(tmp_path, caplog):
    bytes_, shares = (
        save_raster(tmp_path / "a.tif", scene()),
        save_raster(tmp_path / "b.tif", scene() / np.float32(255)),
    )
    np.testing.assert_array_equal(open_pixels(bytes_, value_range=(0, 3000)).load().whole(), scene())
    assert not caplog.messages
    np.testing.assert_array_equal(open_pixels(shares, value_range=(0, 3000)).load().whole(), read_image(shares))
    assert "unlike those of training" in caplog.text
    np.testing.assert_allclose(open_pixels(bytes_, value_range=given_range("0,510")).whole(), scene() / 2, atol=0.5)
    assert not open_pixels(shares, value_range=given_range((0, 3000))).load().whole().any()


@pytest.mark.parametrize(
    ("low", "high", "stretched"), [(2800, 2810, False), (0, 0, False), (2600, 2700, True), (10, 30, True)]
)
def test_a_dull_chip_keeps_the_stored_range_and_a_colder_scene_does_not(tmp_path, low, high, stretched):
    path = save_raster(tmp_path / "a.tif", np.linspace(low, high, 400, dtype=np.float32).reshape(20, 20))
    assert (open_pixels(path, value_range=(2750, 3900)).load().value_range != (2750, 3900)) == stretched


def test_the_command_takes_a_range_below_zero(tmp_path, finder):
    path = save_raster(tmp_path / "a.tif", scene() / np.float32(255) * 60 - 20)
    for value, count in (("-20,40", 1), ("-20,400", 0)):
        assert main(["predict", str(path), "--range", value, "--out", str(tmp_path / value), "--no-drawings"]) == 0
        assert len(records(tmp_path / value)) == count


@pytest.mark.parametrize("text", ["5", "5,5", "9,1", "a,b", "0,inf", "nan,1", "1,2,3"])
def test_what_is_no_range_is_refused(text):
    with pytest.raises(UserError, match="not a range"):
        given_range(text)
