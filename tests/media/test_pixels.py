import multiprocessing
import os
import pickle
import tempfile

import cv2
import numpy as np
import pytest
import rasterio.shutil
from PIL import Image

from helpers.predict_cases import save_photo, save_raster, scene
from sora_det import Detector, UserError
from sora_det.media import rasters
from sora_det.media import reader as readers
from sora_det.media.images import image_shape, read_image, read_preview
from sora_det.media.pixels import open_pixels

PIXELS = np.random.default_rng(0).integers(0, 256, (150, 1100, 3), np.uint8)


def save(path, kind):
    if kind == "png":
        return save_photo(path.with_suffix(".png"), PIXELS)
    options = {"packed strips": {"compress": "deflate"}, "tiles": {"tiled": True}}.get(kind, {})
    save_raster(path, PIXELS, **options)
    if kind == "jp2":
        options = {"reversible": True, "quality": 100, "blockxsize": 512}
        rasterio.shutil.copy(path, path := path.with_suffix(".jp2"), driver="JP2OpenJPEG", **options)
    return path


@pytest.mark.parametrize("kind", ["png", "strips", "packed strips", "tiles", "jp2"])
def test_a_view_is_that_part_also_when_pickled(tmp_path, kind):
    path, random = save(tmp_path / "a.tif", kind), np.random.default_rng(1)
    view = open_pixels(path, window=(30, 20, 1060, 120))
    assert view.shape == (120, 1060) and image_shape(path) == (150, 1100)
    for _ in range(6):
        (top, bottom), (left, right) = (np.sort(random.choice(side + 1, 2, replace=False)) for side in view.shape)
        window = view.read(top, left, bottom - top, right - left)
        np.testing.assert_array_equal(window, PIXELS[20:, 30:][top:bottom, left:right])
        view = pickle.loads(packed := pickle.dumps(view))
    assert len(packed) < 5000 and (kind == "png" or view.georeference.transform.c == 500001.5)
    with pytest.raises(UserError, match="no window"):
        open_pixels(path, window=(1000, 0, 101, 10))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_decode_strips_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("sora_det.media.block_cache._SPARE_BYTES", 0)
    reader = open_pixels(save(tmp_path / "a.tif", "packed strips"))
    worker = multiprocessing.get_context("fork").Process(target=reader.read, args=(0, 0, 150, 10))
    worker.start()
    worker.join()
    monkeypatch.delattr(rasters.RasterFile, "read")
    np.testing.assert_array_equal(reader.read(50, 900, 90, 100), PIXELS[50:140, 900:1000])


def test_a_spawned_worker_reads_without_posix_calls(tmp_path, monkeypatch):
    reader = open_pixels(save(tmp_path / "a.tif", "packed strips"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(reader.read, (60, 5, 20, 30)), PIXELS[60:80, 5:35])
    monkeypatch.delattr(os, "pwrite", raising=False)
    for _ in range(2):
        np.testing.assert_array_equal(reader.read(60, 5, 20, 30), PIXELS[60:80, 5:35])


def test_wide_strips_that_are_cut_short_are_an_error(tmp_path):
    path = save(tmp_path / "a.tif", "strips")
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(UserError, match="cut short"):
        open_pixels(path).read(140, 1000, 10, 100)


def test_many_photos_readers_hold_few_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_KEPT_BYTES", 2 * scene().nbytes)
    held = [open_pixels(save_photo(tmp_path / f"{n}.png", scene() // (n + 1))) for n in range(5)]
    for n, reader in enumerate(held):
        np.testing.assert_array_equal(reader.read(0, 0, 9, 9), scene()[:9, :9] // (n + 1))
    assert len(readers._recent) == 2


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_a_preview_is_the_upright_picture_shrunk(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(scene((), (240, 320))).save(path := tmp_path / f"a.{suffix}", exif=exif)
    expected = cv2.resize(read_image(path), (60, 80), interpolation=cv2.INTER_AREA)
    np.testing.assert_allclose(read_preview(path, 80), expected, atol=4)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_give_what_their_file_does_and_leave_nothing(tmp_path, finder, monkeypatch, kind):
    paths = [save_photo(tmp_path / "a.jpg"), save_raster(tmp_path / "a.tif", scene())]
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for given, expected in zip(Detector()([kind(path.read_bytes()) for path in paths]), Detector()(paths), strict=True):
        assert len(given) == 1 and np.array_equal(given.boxes, expected.boxes) and given.scale == expected.scale
    with pytest.raises(UserError, match=r"^The given bytes: is cut short"):
        Detector()(paths[0].read_bytes()[:-500])
    assert not os.listdir(tempfile.tempdir)


@pytest.mark.parametrize("tags", [{50706: b"\1\4\0\0"}, {254: 1, 330: 8}])
def test_a_raw_photo_is_not_searched_as_its_preview(tmp_path, tags):
    Image.fromarray(scene()).save(tmp_path / "a.dng", "TIFF", tiffinfo=tags)
    with pytest.raises(UserError, match="raw photo"):
        open_pixels(tmp_path / "a.dng")
