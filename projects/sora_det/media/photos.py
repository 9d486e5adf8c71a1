"""JPEG, PNG, WebP and BMP files, which are decoded whole."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_IMAGE_BYTES, MAX_JPEG_SCANS, MAX_PIXELS
from sora_det.common.reading import open_file, read_file, unreadable
from sora_det.media.bands import ALPHA, RGB, Bands, is_alpha, name_bands
from sora_det.media.image_headers import Header, read_header
from sora_det.media.radiometry import ValueRange, sample_values
from sora_det.media.reader import Masked, PixelReader
from sora_det.media.side_files import find_georeference, is_placed, read_aux

if TYPE_CHECKING:
    from sora_det.media.georeference import Georeference

_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_PROGRESSIVE = re.compile(rb"\xff[\xc2\xca]")
# What libjpeg says when it fills in for missing data. Its other warnings leave the picture whole.
_JPEG_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class Photo(PixelReader):
    """A photo, turned upright. Its bands are red, green and blue, and infrared where a PNG's alpha band holds that."""

    small = _only_whole = True

    def __init__(self, path: str | Path, header: Header, bands: Bands, value_range: ValueRange | None) -> None:
        check_pixels(path, (header.height, header.width))
        self._header, self._aux = header, read_aux(path)
        colours: list[str | None] = [*RGB]
        if header.has_alpha and not set(bands) <= set(RGB):  # only the pixels tell what the fourth band is
            fourth = decode_photo(path)[..., 3:]
            colours.append(ALPHA if is_alpha(fourth) else None)
        names = name_bands([self._aux.descriptions.get(place) for place in range(len(colours))], colours)
        if not set(RGB) <= set(names):  # a grey photo's one description says nothing of its three equal bands
            names = name_bands([None] * len(colours), colours)
        super().__init__(path, header.upright_shape, names, np.dtype(f"uint{header.bits}"), bands, value_range)

    def with_bands(self, bands: Bands) -> Photo:
        return self._same_view(Photo(self.path, self._header, bands, self._asked_range))

    def samples(self, count: int) -> np.ndarray:
        return sample_values(*self._values(), count)

    def _read_whole(self) -> Masked:
        values, valid = self._values()
        return self._to_uint8(values, lambda: sample_values(values, valid)), valid

    def _may_lack_data(self) -> bool:
        return bool(self._aux.nodata) or (self._header.has_alpha and self.dtype != np.uint8)

    def _find_georeference(self) -> Georeference | None:
        return find_georeference(self.path, self._file_shape)

    def _values(self) -> Masked:
        stored = turn_upright(decode_photo(self.path), self._header.orientation)
        if (stored.shape[:2], stored.dtype) != (self._file_shape, self.dtype):
            raise UserError(f"{self.path}: is damaged, or has changed since it was opened. Replace or remove the file.")
        values = stored if self._places == [*range(stored.shape[2])] else stored.take(self._places, axis=2)
        valid = None
        if self._aux.nodata:
            nodata = self._aux.nodata
            valid = (values != [nodata.get(place, nodata.get(0, np.nan)) for place in self._places]).any(axis=2)
        elif stored.shape[2] == 4 and self.dtype != np.uint8 and is_alpha(stored[..., 3]):
            valid = stored[..., 3] > 0
        return values, valid


def header_of(path: str | Path) -> Header:
    """A file's header, without the orientation if side files place it on a map."""
    with naming_errors(path), open_file(path) as file:
        header = read_header(file)
    return header._replace(orientation=1) if header.orientation != 1 and is_placed(path) else header


def decode_photo(path: str | Path, *, shrink: int = 1) -> np.ndarray:
    """uint8 or uint16 `(H, W, 3 or 4)`, RGB and any alpha, as stored. A JPEG may come up to `shrink` times smaller."""
    data = read_file(path, MAX_IMAGE_BYTES)
    with naming_errors(path):
        file = io.BytesIO(data)
        header = read_header(file)
        check_pixels(path, (header.height, header.width))
        return _decode_jpeg(data, file.tell(), header, shrink) if header.format == "JPEG" else _decode_with_opencv(data)


def check_pixels(path: str | Path, shape: tuple[int, int]) -> None:
    """Refuse to decode too much at once."""
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(
            f"{path}: has {shape[1]} x {shape[0]} pixels, and at most {MAX_PIXELS:,} are decoded at once. "
            "Save it as an upright TIFF, which is read by window: gdal_translate -of COG IN OUT.tif"
        )


@contextmanager
def naming_errors(path: str | Path) -> Iterator[None]:
    """Turn what is wrong with a file into a `UserError` that names it."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        fix = "" if str(error).endswith(".") else ". Replace or remove the file."
        raise UserError(f"{path}: {error}{fix}") from error


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to `(H, W, bands)` pixels."""
    if orientation == 1:
        return pixels
    import cv2

    bands = pixels.shape[2]
    if orientation > 4:
        pixels = cv2.transpose(pixels) if bands <= 4 else np.ascontiguousarray(pixels.swapaxes(0, 1))
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return np.atleast_3d(pixels if flip is None else cv2.flip(pixels, flip))


def _decode_jpeg(data: bytes, scan_start: int, header: Header, shrink: int) -> np.ndarray:
    """OpenCV and Pillow paint lost data grey and report success; simplejpeg passes libjpeg's warning on."""
    import simplejpeg

    if _JPEG_PROGRESSIVE.search(data, 0, scan_start) and data.count(_JPEG_SCAN, scan_start) >= MAX_JPEG_SCANS:
        raise ValueError(f"is a JPEG of over {MAX_JPEG_SCANS} scans")
    try:
        if shrink > 1:
            factor = 2 ** min(shrink.bit_length() - 1, 3)
            return simplejpeg.decode_jpeg(
                data, min_height=-(-header.height // factor), min_width=-(-header.width // factor)
            )
        return simplejpeg.decode_jpeg(data)
    except ValueError as error:
        if any(loss in str(error).lower() for loss in _JPEG_LOSSES):
            raise ValueError(f"is cut short or damaged ({error})") from error
    # A harmless warning, or an unusual chroma layout, both of which Pillow takes. Since libjpeg tells only its first
    # warning, the data may still end early; if so, filler before the end marker changes the picture.
    from sora_det.media.pillow_files import open_with_pillow

    end = data.find(_JPEG_END, scan_start)
    try:
        pixels, filled = (
            np.array(open_with_pillow(io.BytesIO(data[:end] + filler + _JPEG_END), "JPEG").convert("RGB"))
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
    order = {(): cv2.COLOR_GRAY2RGB, (3,): cv2.COLOR_BGR2RGB, (4,): cv2.COLOR_BGRA2RGBA}
    return cv2.cvtColor(pixels, order[pixels.shape[2:]])
