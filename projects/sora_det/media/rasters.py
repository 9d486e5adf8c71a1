"""TIFFs and GeoTIFFs of any size, read a window at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError, RasterioError
from rasterio.windows import Window

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_PIXELS, MAX_RASTER_PIXELS, MAX_RASTER_SIDE
from sora_det.common.reading import open_file
from sora_det.geometry.resize import PAD_VALUE, resize
from sora_det.media.images import is_fill, to_rgb8, value_range
from sora_det.media.row_cache import Pixels, RowCache
from sora_det.media.tiff import SAVE_IN_TILES, BandReader, open_tiff

_SMALL_PIXELS = 4096 * 4096
_SLAB_ROWS = 256
_SAMPLE_BLOCKS, _SAMPLES_PER_BLOCK = 256, 4096
_WINDOW = 2048


class Raster:
    """A `WindowReader` that shows one or three bands of a TIFF as RGB, with one scaling for all windows.

    Only the file itself is read. Side files and overviews are left alone, because they can name any other file or
    address. Nothing stays open between reads, so GDAL's block cache, which may take 5% of the machine's memory,
    never holds more than one window.

    Args:
        bands: one band or red, green and blue, counted from 1. By default those that the file calls red, green and
            blue, else the first three, else the first.

    Attributes:
        shape: height and width.
        crs, transform: where it lies, as rasterio gives them.
        small: whether it is read whole and kept, like a photo.
    """

    def __init__(self, path: str | Path, bands: Sequence[int] | None = None) -> None:
        self.path = Path(path)
        open_file(path).close()  # GDAL would wait at a pipe
        with self._open() as file:
            self.shape: tuple[int, int] = file.shape
            self._check_size()
            self.crs, self.transform = file.crs, file.transform
            self._band_reader = BandReader(self.path, file, bands)
            self._block = _block_shape(file)
        if max(self._block[0], min(_WINDOW, self.shape[0])) * self._block[1] > MAX_PIXELS:
            raise UserError(f"{self.path}: is stored in pieces too large to read by window. {SAVE_IN_TILES}")
        self.small = math.prod(self.shape) <= _SMALL_PIXELS
        self._rows = RowCache(self.shape, math.ceil(_SLAB_ROWS / self._block[0]) * self._block[0])

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray | None:
        """uint8 `(height, width, 3)`, RGB; None if the window holds no data."""
        if self.small:
            (image, valid), part = self._whole, np.s_[top : top + height, left : left + width]
            image, valid = image[part].copy(), None if valid is None else valid[part]
        elif self._block[1] >= self.shape[1]:
            image, valid = self._rows.read(top, left, height, width, self._read_rgb)
        else:
            image, valid = self._read_rgb(top, left, height, width)
        return image if valid is None or valid.any() else None

    def overview(self, max_side: int) -> np.ndarray:
        """The whole raster, shrunk by the least whole factor that fits it in `max_side`."""
        factor = math.ceil(max(self.shape) / max_side)
        height, width = self.shape
        image = np.full((math.ceil(height / factor), math.ceil(width / factor), 3), PAD_VALUE, np.uint8)
        step = math.ceil(_WINDOW / factor) * factor
        for top in range(0, height, step):
            for left in range(0, width, step):
                window = self.read(top, left, min(step, height - top), min(step, width - left))
                if window is not None:
                    part = image[top // factor : (top + step) // factor, left // factor : (left + step) // factor]
                    part[:] = resize(window, (part.shape[0], part.shape[1]))
        return image

    @cached_property
    def _whole(self) -> Pixels:
        return self._read_rgb(0, 0, *self.shape)

    def _read_rgb(self, top: int, left: int, height: int, width: int) -> Pixels:
        values, valid = self._read_values(top, left, height, width)
        image = to_rgb8(values, value_range(values, valid) if self.small else self._value_range)
        return self._band_reader.hide(image, valid), valid

    def _read_values(self, top: int, left: int, height: int, width: int) -> Pixels:
        with self._open() as file:
            return self._band_reader.read(file, Window(left, top, width, height))

    @cached_property
    def _value_range(self) -> tuple[float, float]:
        """The scaling of a large raster, from blocks with data all over it; the same ones on every run."""
        if not self._band_reader.deep:
            return 0, 255
        samples = []
        (height, width), (rows, columns) = self.shape, self._block
        across = math.ceil(width / columns)
        random = np.random.default_rng(0)
        for index in random.permutation(math.ceil(height / rows) * across):
            top, left = index // across * rows, index % across * columns
            values, valid = self._read_values(top, left, min(rows, height - top), min(columns, width - left))
            values = values.reshape(-1, values.shape[2]) if valid is None else values[valid]
            if not is_fill(values).all():
                samples.append(values[random.integers(len(values), size=_SAMPLES_PER_BLOCK)])
            if len(samples) == _SAMPLE_BLOCKS:
                break
        return value_range(np.concatenate(samples)[None] if samples else np.empty((0, 0)))

    def _check_size(self) -> None:
        if max(self.shape) > MAX_RASTER_SIDE:
            fault = f"a side of {max(self.shape):,} px, over {MAX_RASTER_SIDE:,}"
        elif math.prod(self.shape) > MAX_RASTER_PIXELS:
            fault = f"{math.prod(self.shape):,} pixels, over {MAX_RASTER_PIXELS:,}"
        else:
            return
        raise UserError(f"{self.path}: has {fault}. Cut it into parts.")

    @contextmanager
    def _open(self) -> Iterator[rasterio.DatasetReader]:
        try:
            with open_tiff(self.path) as file:
                yield file
        except UnicodeError as error:
            raise UserError(f"{self.path}: has a name or metadata that is not UTF-8. Rename or resave it.") from error
        except (RasterioError, CPLE_BaseError, CRSError, OSError) as error:
            cause = "is cut short, damaged or not a TIFF" if self.path.exists() else "is missing"
            raise UserError(f"{self.path}: {cause}. Replace or remove the file.") from error


def _block_shape(file: rasterio.DatasetReader) -> tuple[int, int]:
    """The pieces that are decoded at once. GDAL shows one compressed strip as rows, each decoded from the top."""
    rows, columns = file.block_shapes[0]
    stored = int(file.get_tag_item("BLOCK_SIZE_0_0", "TIFF", bidx=1) or 0)
    one_strip = rows == 1 and file.dtypes[0] == "uint8" and stored > 2 * columns * file.count + 4096
    return file.height if one_strip else rows, columns
