"""Rasters of any size, read a window at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.transform import Affine
from rasterio.windows import Window

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_PIXELS
from sora_det.geometry.resize import PAD_VALUE
from sora_det.media.bands import RGB, Bands
from sora_det.media.block_cache import BlockCache
from sora_det.media.georeference import Georeference, make_georeference
from sora_det.media.photos import check_pixels, turn_upright
from sora_det.media.radiometry import ValueRange, sample_values
from sora_det.media.raster_files import SAVE_IN_TILES, RasterFile, open_raster_file
from sora_det.media.reader import Masked, PixelReader, Shape
from sora_det.media.side_files import find_georeference

_SMALL_PIXELS = 4096 * 4096
_STRIP_ROWS, _CELL_SIDE = 64, 1024
_CACHED_WIDTH = 1024
_SAMPLE_BLOCKS, _SAMPLES_PER_BLOCK = 256, 4096
_WINDOW = 2048
_OVERVIEW_ROWS = 512

_own_ranges: dict[Hashable, ValueRange] = {}


class Raster(PixelReader):
    """A TIFF, JPEG 2000 or VRT file, or a TIFF at an address. The arguments are `open_pixels`'s.

    Overviews serve only `overview` and `valid_mask`: most are made by dropping pixels, and small objects with them.
    """

    def __init__(
        self, path: str | Path, bands: Bands = RGB, value_range: ValueRange | None = None, *, one_pass: bool = True
    ) -> None:
        self._file = file = open_raster_file(str(path))
        shape = (file.shape[1], file.shape[0]) if file.orientation > 4 else file.shape
        super().__init__(path if file.remote else Path(path), shape, file.names, file.dtype, bands, value_range)
        self._only_whole = file.orientation != 1
        self.small = self._only_whole or math.prod(shape) <= _SMALL_PIXELS
        if self._only_whole:
            check_pixels(path, file.shape)
        if max(file.block[0], min(_WINDOW, shape[0])) * file.block[1] > MAX_PIXELS:
            raise UserError(f"{self.name}: is stored in pieces too large to read by window. {SAVE_IN_TILES}")
        self._one_pass, self._cell = one_pass, _cell(file)
        if self._cell and not one_pass:
            self._cache()  # now, so that workers forked later share it

    @property
    def crs(self) -> CRS | None:
        return self.georeference and self.georeference.crs

    @property
    def transform(self) -> Affine:
        return self.georeference.transform if self.georeference else Affine.identity()

    def with_bands(self, bands: Bands) -> Raster:
        return self._same_view(Raster(self.path, bands, self._asked_range, one_pass=self._one_pass))

    def samples(self, count: int) -> np.ndarray:
        if math.prod(self._file.shape) <= _SMALL_PIXELS:
            return sample_values(*self._file.read(self._places, self._all), count)
        samples: list[np.ndarray] = []
        blocks = min(_SAMPLE_BLOCKS, count // 64 + 1, (1 << 26) // math.prod(self._file.block) + 16)
        plain = [np.empty((0, len(self._places)), self.dtype)]
        for window in self._file.scattered_windows():
            values, valid = self._file.read(self._places, window)
            if valid is None or valid.any():
                flat = values.min() == values.max()  # fill, or a ground that says nothing of the range
                (plain if flat else samples).append(sample_values(values, valid, 1 if flat else _SAMPLES_PER_BLOCK))
            if len(samples) == blocks:
                break
        return sample_values(np.concatenate(samples or plain)[None], None, count)

    def _read_whole(self) -> Masked:
        check_pixels(self.name, self._file.shape)
        values, valid = self._file.read(self._places, self._all)
        samples = (lambda: sample_values(values, valid)) if math.prod(self._file.shape) <= _SMALL_PIXELS else None
        image = self._hide(self._to_uint8(values, samples), valid)
        if valid is not None:
            valid = turn_upright(valid.view(np.uint8)[..., None], self._file.orientation)[..., 0].view(bool)
        return turn_upright(image, self._file.orientation), valid

    def _read_part(self, top: int, left: int, height: int, width: int) -> Masked:
        if (height, width) == self._file_shape:
            return self._read_whole()
        if self._cell:
            return self._cache().read(top, left, height, width, self._decode)
        return self._decode(top, left, height, width)

    def _decode(self, top: int, left: int, height: int, width: int) -> Masked:
        values, valid = self._file.read(self._places, Window(left, top, width, height))
        return self._hide(self._to_uint8(values), valid), valid

    def _stored_overview(self, shape: Shape) -> Masked | None:
        if self.small or shape == self.shape or not self._file.has_overviews():
            return None
        image, valid = np.empty((*shape, len(self.bands)), np.uint8), np.ones(shape, bool)
        for first in range(0, shape[0], _OVERVIEW_ROWS):
            rows = slice(first, min(first + _OVERVIEW_ROWS, shape[0]))
            top, bottom = (self._origin[0] + row * self.shape[0] // shape[0] for row in (rows.start, rows.stop))
            window = Window(self._origin[1], top, self.shape[1], bottom - top)
            values, mask = self._file.read(self._places, window, (rows.stop - first, shape[1]))
            image[rows], valid[rows] = self._hide(self._to_uint8(values), mask), True if mask is None else mask
        return image, valid

    def _hide(self, image: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """Paint over what lies under a mask. Nodata stays: if it is white, so are some cars."""
        if valid is not None and self._file.hides:
            image[~valid] = PAD_VALUE
        return image

    def _find_range(self) -> ValueRange:
        """Kept, since each view of a large raster would sample it again."""
        if self.small:
            return super()._find_range()
        if self._version not in _own_ranges:
            _own_ranges[self._version] = super()._find_range()
        return _own_ranges[self._version]

    def _may_lack_data(self) -> bool:
        return self._file.hides or self.dtype.kind == "f" or any(value is not None for value in self._file.nodata)

    def _find_georeference(self) -> Georeference | None:
        with self._file.open(Window(0, 0, 0, 0), georeferenced=True) as file:
            crs, transform = file.crs, file.transform
        if self._file.remote:
            return make_georeference(crs, transform, self._file_shape)
        return find_georeference(
            self.path, self._file_shape, crs, None if transform.is_identity else transform.to_gdal()
        )

    def _cache(self) -> BlockCache:
        assert self._cell is not None
        if not self._one_pass:
            return _shared_cache((self._version, self._range), self._file_shape, self._cell, len(self.bands))
        if self._range not in self._own_caches:
            self._own_caches[self._range] = BlockCache(self._file_shape, self._cell, len(self.bands), one_pass=True)
        return self._own_caches[self._range]

    @cached_property
    def _own_caches(self) -> dict[Hashable, BlockCache]:
        return {}

    @property
    def _all(self) -> Window:
        return Window(0, 0, self._file.shape[1], self._file.shape[0])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own_caches"}


@lru_cache(128)
def _shared_cache(key: Hashable, shape: Shape, cell: Shape, bands: int) -> BlockCache:
    return BlockCache(shape, cell, bands, one_pass=False)


def _cell(file: RasterFile) -> Shape | None:
    """The shape of the parts that are decoded at once and kept; None if windows are cheap as they are."""
    (rows, columns), width = file.block, file.shape[1]
    if not file.costly or file.orientation != 1 or (width <= _CACHED_WIDTH and rows <= _CELL_SIDE):
        return None
    if columns >= width:
        return math.ceil(_STRIP_ROWS / rows) * rows, width
    return math.ceil(_CELL_SIDE / rows) * rows, math.ceil(_CELL_SIDE / columns) * columns
