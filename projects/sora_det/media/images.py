"""Reading an image. Training, scoring and prediction all see the upright RGB picture that this gives."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.limits import MAX_IMAGE_BYTES, MAX_JPEG_SCANS, MAX_PIXELS
from sora_det.common.reading import open_file, read_file, unreadable
from sora_det.media.image_headers import Header, read_header

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"})
DRAWING_MARK = ".detections"
"""Ends the stem of every drawing. Such files are never sources or data, so a drawing cannot replace one or be one."""

_PERCENTILES = (0.5, 99.5)
_MAX_SAMPLES = 1 << 20
_BORDER_SHARES = (0.005, 0.95)
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_PROGRESSIVE = re.compile(rb"\xff[\xc2\xca]")
# What libjpeg says when it fills in for missing data. Its other warnings leave the picture whole.
_JPEG_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


def read_image(path: str | Path) -> np.ndarray:
    """uint8 `(H, W, 3)`, RGB, turned upright as its EXIF orientation says.

    Alpha is dropped, but what a TIFF masks is grey. Data of more than 8 bits is scaled by its own `value_range`.
    """
    with _naming(path):
        return _decode(path)[1]


def image_shape(path: str | Path) -> tuple[int, int]:
    """The height and width that `read_image` gives, from the header alone."""
    with _naming(path), open_file(path) as file:
        return read_header(file).upright_shape


def verify_image(path: str | Path) -> tuple[int, int]:
    """Raise what `read_image` would raise, at less cost; else return the image's height and width."""
    with _naming(path):
        return _decode(path, thumbnail=True)[0].upright_shape


def value_range(pixels: np.ndarray, valid_mask: np.ndarray | None = None) -> tuple[float, float]:
    """The values that `to_rgb8` should show as black and white; one pair for all bands, so that colours stay.

    uint8 data keeps its range. Anything else gets the 0.5th and 99.5th percentiles, which hot pixels do not move.
    Nor does a border of `is_fill` pixels, unless nearly all is fill: that is a few objects on a plain ground.

    Args:
        pixels: `(H, W)` or `(H, W, bands)`, of any real type.
        valid_mask: `(H, W)`, zero where there is no data. NaN and infinities never count.
    """
    if pixels.dtype == np.uint8:
        return 0.0, 255.0
    shown = _shown_bands(pixels)
    values = shown.reshape(-1, shown.shape[2]) if valid_mask is None else shown[valid_mask != 0]
    values = values[:: len(values) // _MAX_SAMPLES + 1]
    scene = values[~is_fill(values)]
    bordered = _BORDER_SHARES[0] <= 1 - len(scene) / max(len(values), 1) <= _BORDER_SHARES[1]
    values, scene = (each[np.isfinite(each)].astype(np.float64) for each in (values, scene))
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(scene if bordered and scene.size and np.ptp(scene) else values, _PERCENTILES)
    if low == high:  # a flat scene: the few pixels that differ are the picture
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + 1)


def is_fill(values: np.ndarray) -> np.ndarray:
    """Which of `(N, bands)` pixels hold, in every band, a value that borders are filled with, often undeclared."""
    ends = np.finfo(values.dtype) if values.dtype.kind == "f" else np.iinfo(values.dtype)
    first = values[:, 0]
    fill = (first == 0) | (first == np.float64(-9999)) | (first == ends.min) | (first == ends.max)
    for band in values.T[1:]:
        fill &= band == first
    return fill


def to_rgb8(pixels: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """uint8 `(H, W, 3)` from `(H, W)` or `(H, W, bands)`: the first three bands, else the first as grey.

    `value_range` is mapped linearly to 0..255. NaN is black.
    """
    shown = _shown_bands(pixels)
    low, high = value_range
    if shown.dtype != np.uint8 or (low, high) != (0, 255):
        scaled = shown.astype(np.promote_types(shown.dtype, np.float32))
        np.clip(scaled, low, high, out=scaled)
        scaled -= low
        scaled *= 255 / (high - low)
        shown = np.rint(np.nan_to_num(scaled, copy=False), out=scaled).astype(np.uint8)
    return np.repeat(shown, 3, axis=2) if shown.shape[2] == 1 else np.ascontiguousarray(shown)


def _shown_bands(pixels: np.ndarray) -> np.ndarray:
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        raise UserError(f"{path}: {error}. Replace or remove the file.") from error


def _decode(path: str | Path, *, thumbnail: bool = False) -> tuple[Header, np.ndarray]:
    with open_file(path) as file:
        header = read_header(file)
        if header.height * header.width > MAX_PIXELS:
            raise UserError(
                f"{path}: has {header.width} x {header.height} pixels, and at most {MAX_PIXELS:,} are decoded at "
                "once. Cut it into tiles. Only `predict` takes larger images, and only as TIFF."
            )
        if header.format == "TIFF":
            return header, _decode_tiff(path, header)
        header_end = file.tell()
    data = read_file(path, MAX_IMAGE_BYTES)
    pixels = _decode_jpeg(data, header_end, thumbnail) if header.format == "JPEG" else _decode_with_opencv(data)
    return header, turn_upright(pixels, header.orientation)


def _decode_jpeg(data: bytes, scan_start: int, thumbnail: bool) -> np.ndarray:
    """OpenCV and Pillow paint lost data grey and report success; simplejpeg passes libjpeg's warning on."""
    import simplejpeg

    if _JPEG_PROGRESSIVE.search(data, 0, scan_start) and data.count(_JPEG_SCAN, scan_start) >= MAX_JPEG_SCANS:
        raise ValueError(f"is a JPEG of over {MAX_JPEG_SCANS} scans")
    try:
        if thumbnail:
            return simplejpeg.decode_jpeg(data, min_height=1, min_width=1, min_factor=8)
        return simplejpeg.decode_jpeg(data)
    except ValueError as error:
        if any(loss in str(error).lower() for loss in _JPEG_LOSSES):
            raise ValueError(f"is cut short or damaged ({error})") from error
    # A harmless warning, or an unusual chroma layout, both of which Pillow takes. Since libjpeg tells only its first
    # warning, the data may still end early; if so, filler before the end marker changes the picture.
    from PIL.JpegImagePlugin import JpegImageFile

    end = data.find(_JPEG_END, scan_start)
    try:
        pixels, filled = (
            np.array(JpegImageFile(io.BytesIO(data[:end] + filler + _JPEG_END)).convert("RGB"))
            for filler in (b"", b"\xaa" * 256)
        )
    except (OSError, SyntaxError) as error:
        raise ValueError(f"is cut short or damaged ({error})") from error
    if end < 0 or not np.array_equal(pixels, filled):
        raise ValueError("is cut short or damaged")
    return pixels


def _decode_with_opencv(data: bytes) -> np.ndarray:
    import cv2

    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise ValueError("is cut short or damaged")
    alpha = pixels[..., 3] if pixels.shape[2:] == (4,) else None
    pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB)
    return to_rgb8(pixels, value_range(pixels, alpha))


def _decode_tiff(path: str | Path, header: Header) -> np.ndarray:
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import CRSError, RasterioError

    from sora_det.media.tiff import BandReader, open_tiff

    try:
        with open_tiff(path) as file:
            if file.shape != (header.height, header.width):
                raise ValueError("is damaged")
            picture = BandReader(path, file)
            values, valid = picture.read(file)
    except (RasterioError, CPLE_BaseError, CRSError) as error:
        raise ValueError("is cut short or damaged") from error
    return turn_upright(picture.hide(to_rgb8(values, value_range(values, valid)), valid), header.orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return pixels
    import cv2

    if orientation > 4:
        pixels = cv2.transpose(pixels)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip is None else cv2.flip(pixels, flip)


def write_jpeg(path: str | Path, image: np.ndarray) -> None:
    """Write uint8 RGB atomically, with full colour resolution so that thin coloured lines stay sharp."""
    import simplejpeg

    write_file(path, simplejpeg.encode_jpeg(np.ascontiguousarray(image), 90, colorsubsampling="444", fastdct=True))
