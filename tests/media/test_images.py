import io
import struct
import warnings

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from sora_det.common.errors import UserError
from sora_det.inference.gps import gps_position
from sora_det.media.images import image_shape, read_image, verify_image

PIXELS = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (64, 48))
PICTURE = Image.fromarray(PIXELS)


def encoded(format, image=PICTURE, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_tiff(path, pixels, **options):
    height, width, count = pixels.shape
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **options) as raster:
            raster.write(np.moveaxis(pixels, -1, 0))
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "mode"), [("jpg", "RGB"), ("png", "RGB"), ("webp", "RGB"), ("tif", "RGB"), ("tif", "CMYK")]
)
def test_every_orientation(tmp_path, suffix, mode, orientation):
    path, exif = tmp_path / f"图 片.{suffix}", Image.Exif()
    exif[274] = orientation
    PICTURE.convert(mode).save(path, exif=exif, lossless=True)
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    found = read_image(path)
    assert found.shape[:2] == image_shape(path) == verify_image(path) == ((64, 48) if orientation > 4 else (48, 64))
    assert found.flags.c_contiguous and found.flags.writeable
    np.testing.assert_allclose(found, expected, atol=1)


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "L"), ("JPEG", "CMYK"), ("WEBP", "RGBA")]
    + [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")]
    + [("BMP", mode) for mode in ("1", "L", "P", "RGB")]
    + [("TIFF", mode) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK")],
)
def test_every_mode_is_read_as_pillow_shows_it(tmp_path, format, mode):
    path = tmp_path / "wrong suffix.jpg"
    path.write_bytes(encoded(format, PICTURE.convert(mode)))
    with Image.open(path) as image:
        np.testing.assert_allclose(read_image(path), np.array(image.convert("RGB")), atol=2)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_jpeg_equals_opencv(tmp_path, options):
    path = tmp_path / "a.jpg"
    path.write_bytes(encoded("JPEG", **options))
    np.testing.assert_array_equal(read_image(path), cv2.imread(str(path), cv2.IMREAD_COLOR_RGB))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_a_truncated_file_is_an_error(tmp_path, format):
    data, path = encoded(format), tmp_path / "cut"
    for length in (0, 3, 14, 30, *range(100, len(data) - 20, len(data) // 7)):
        path.write_bytes(data[:length])
        for read in (read_image, verify_image):
            with pytest.raises(UserError, match="cut: is"):
                read(path)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("stray", [b"", b"\1\2\3"])
def test_a_jpeg_is_never_filled_in_but_may_have_stray_bytes(tmp_path, progressive, stray):
    clean = encoded("JPEG", progressive=progressive)
    data, path = clean.replace(b"\xff\xdb", stray + b"\xff\xdb", 1), tmp_path / "a.jpg"
    path.write_bytes(data + b"a camera's trailer")
    np.testing.assert_array_equal(read_image(path), np.array(Image.open(io.BytesIO(clean))))
    for ending in (b"", b"\xff\xd9", bytes(2000)):
        path.write_bytes(data[:-60] + ending)
        for read in (read_image, verify_image):
            with pytest.raises(UserError, match="cut short"):
                read(path)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_damage_gives_a_message_or_a_picture_of_the_stated_shape(tmp_path, format):
    rng, path = np.random.default_rng(1), tmp_path / "a"
    for _ in range(60):
        data = np.frombuffer(encoded(format), np.uint8).copy()
        data[rng.integers(0, 160)] = rng.choice([0, 1, 255])
        path.write_bytes(data.tobytes())
        try:
            image = read_image(path)
        except UserError as error:
            assert str(error).startswith(f"{path}: ")
        else:
            assert image.shape == (*image_shape(path), 3)


@pytest.mark.parametrize("megapixels", [100, 250])
def test_a_large_photos_tags_are_read_without_a_warning(tmp_path, recwarn, megapixels):
    exif = Image.Exif()
    exif[0x8825] = {1: "N", 2: (48.0, 30.0, 0.0), 3: "W", 4: (9.0, 15.0, 0.0)}
    size = b"\x08" + struct.pack(">HH", 10_000, megapixels * 100)
    (path := tmp_path / "a.jpg").write_bytes(encoded("JPEG", exif=exif).replace(b"\x08\0\x30\0\x40", size))
    assert image_shape(path) == (10_000, megapixels * 100) and gps_position(path).latitude == 48.5
    assert not recwarn.list and Image.MAX_IMAGE_PIXELS


def test_the_pixel_limit_is_checked_before_decoding(tmp_path):
    data, path = encoded("PNG"), tmp_path / "huge.png"
    path.write_bytes(data[:16] + struct.pack(">II", 60_000, 50_000) + data[24:])
    assert image_shape(path) == (50_000, 60_000)
    with pytest.raises(UserError, match="60000 x 50000 pixels, and at most 268,435,456"):
        read_image(path)


@pytest.mark.parametrize("options", [{"compress": "jpeg", "photometric": "ycbcr"}, {"compress": "lzw", "tiled": True}])
def test_compressed_tiffs(tmp_path, options):
    path = write_tiff(tmp_path / "a.tif", PIXELS, **options)
    with rasterio.open(path) as raster:
        np.testing.assert_array_equal(read_image(path), np.moveaxis(raster.read(), 0, -1))


def test_twelve_bit_data_with_a_hot_pixel_fills_the_range(tmp_path):
    deep = PIXELS.astype(np.uint16) * 16
    deep[0, 0] = 65535
    low, high = np.percentile(deep, [0.5, 99.5])
    expected = np.clip((deep - low) / (high - low) * 255, 0, 255)
    cv2.imwrite(str(tmp_path / "a.png"), deep[..., ::-1])
    write_tiff(tmp_path / "a.tif", np.dstack([deep, deep, deep[..., :2]]), BIGTIFF="YES", ENDIANNESS="BIG")
    for name in ("a.png", "a.tif"):
        np.testing.assert_allclose(read_image(tmp_path / name), expected, atol=2)


def test_real_imagery(real_data):
    for path in (real_data / "imagery").iterdir():
        image = read_image(path)
        assert image.shape == (*image_shape(path), 3) and image.std() > 20
