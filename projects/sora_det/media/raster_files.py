"""Opening a raster with GDAL so that it reads nothing else, and reading its values and masks."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, Interleaving, MaskFlags
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from sora_det.common.errors import UserError
from sora_det.common.limits import (
    MAX_BANDS,
    MAX_BLOCK_BYTES,
    MAX_BLOCKS,
    MAX_PIXELS,
    MAX_RASTER_PIXELS,
    MAX_RASTER_SIDE,
    in_units,
)
from sora_det.media.bands import ALPHA, RGB, is_alpha, known_name, name_bands
from sora_det.media.locations import is_address, public_name
from sora_det.media.photos import header_of
from sora_det.media.reader import Masked
from sora_det.media.side_files import AuxFile, file_stamps, mask_file, read_aux

SAVE_IN_TILES = "Save it in tiles: gdal_translate -of COG IN.tif OUT.tif"
DRIVERS = {"TIFF": "GTiff", "JPEG 2000": "JP2OpenJPEG", "VRT": "VRT", "PNG": "PNG", "JPEG": "JPEG"}

# Side files can name any other file or address, so GDAL is kept from them; `side_files` reads them instead.
_SETTINGS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO"}
_DIRECT_WIDTH = 1024
_MOST_WINDOWS = 10_000
_R2_STEPS = (0.7548776662, 0.5698402910)  # of Roberts' low-discrepancy sequence
_KEPT_FILES, _KEPT_FROM_PIXELS = 256, 4096 * 4096
_kept: dict[tuple[str, ...], RasterFile] = {}
_ALPHA_TRIES, _ALPHA_BLOCKS = 256, 8


@contextmanager
def open_with_gdal(name: str, driver: str, settings: dict[str, Any] | None = None, **options: str) -> Iterator[Any]:
    """`name` is an absolute path, or one of GDAL's own that the caller has built."""
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
    with rasterio.Env(**_SETTINGS | (settings or {})), rasterio.open(name, driver=driver, **options) as file:
        yield file


def open_raster_file(location: str) -> RasterFile:
    """What is learnt of a large file is kept while it is unchanged: its views are opened one by one."""
    if is_address(location):
        return RasterFile(location)
    key = location, os.path.abspath(location), *file_stamps(location)
    file = _kept.get(key) or RasterFile(location)
    if math.prod(file.shape) > _KEPT_FROM_PIXELS:
        if len(_kept) >= _KEPT_FILES:
            _kept.clear()
        _kept[key] = file
    return file


class RasterFile:
    """A TIFF, JPEG 2000 or VRT file, or a TIFF at an address. Nothing stays open between reads.

    So GDAL's block cache, which may take 5% of the machine's memory, never holds more than one window.

    Attributes:
        shape: height and width, as stored.
        names: each band's. A palette and CMYK count as red, green and blue.
        dtype: of what `read` gives.
        mosaic: what a VRT is made of.
        nodata: each stored band's value, or None.
        block: the shape of the pieces that are decoded at once.
        costly: whether reading a part of a block costs far more than copying it.
        hides: whether it has an alpha band or a mask, under which may lie anything.
    """

    def __init__(self, location: str) -> None:
        self.location, self.remote = location, is_address(location)
        self.orientation, self._format, self.mosaic = 1, "TIFF", None
        self._settings: dict[str, Any] = {}
        aux, self._mask_file = AuxFile(), None
        if self.remote:
            from sora_det.media.remote import gdal_address

            self._name, self._settings = gdal_address(location)
        else:
            header = header_of(location)
            if not header.is_raster:
                raise UserError(f"{location}: is a {header.format} photo, not a raster. Open it with `open_pixels`.")
            self.orientation, self._format, self._name = (
                header.orientation,
                header.format,
                str(Path(location).resolve()),
            )
            if header.format == "VRT":
                from sora_det.media.mosaics import Mosaic

                self.mosaic = Mosaic(Path(location))
            else:
                aux, self._mask_file = read_aux(location), mask_file(location)
        with self.open(Window(0, 0, 0, 0)) as file:
            # Unless asked for raw bands, GDAL converts CMYK itself and, in doing so, applies half of the orientation.
            converts = file.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") == "CMYK"
            if not converts:
                self._inspect(file, aux)
        if converts:
            self._name = f"GTIFF_RAW:{self._name}"
            with self.open() as file:
                self._inspect(file, aux)
        if self._format == "TIFF" and not self.remote and self.shape != (header.height, header.width):
            raise UserError(f"{location}: is damaged. Replace or remove the file.")
        self._name_bands()

    @contextmanager
    def open(
        self, window: Window | None = None, *, georeferenced: bool = False, overviews: bool = False
    ) -> Iterator[Any]:
        """The data set, of which only `window` will be read. Looking up the CRS is most of the time of opening."""
        options = {} if georeferenced or self.mosaic else {"GEOREF_SOURCES": "NONE"}
        if self.remote and not overviews:
            # This has GDAL fetch the file's other directories while it opens it. Later, it would hold the GIL for that.
            options["OVERVIEW_LEVEL"] = "NONE"
        try:
            name = self.mosaic.document(window) if self.mosaic else self._name
            with open_with_gdal(name, DRIVERS[self._format], self._settings, **options) as file:
                yield file
        except UnicodeError as error:
            raise self._error("has a name or metadata that is not UTF-8. Rename or resave it.") from error
        except (RasterioError, CPLE_BaseError, CRSError, OSError) as error:
            if self.remote:  # the error holds the whole address, with any key
                raise self._error("is damaged, or the server stopped sending it. Try again, or download it.") from None
            cause = "is cut short or damaged" if Path(self.location).exists() else "is missing"
            cause = "is damaged, or one of its rasters is" if self.mosaic else cause
            raise self._error(f"{cause}. Replace or remove the file.") from error

    def read(self, places: Sequence[int], window: Window, shape: tuple[int, int] | None = None) -> Masked:
        """The bands at `places` of `names`, as values that rise with brightness, and where there is data.

        A `shape` has them shrunk, and may be given only if the file `has_overviews`.
        """
        shrunk, shape = shape is not None, shape or (window.height, window.width)
        if self._palette is not None or self._inks:
            stored = [0, 1, 2, 3] if self._inks else [0]
        else:
            stored = list(dict.fromkeys(places))
        masks = []
        with self.open(window, overviews=shrunk) as file:
            values = np.empty((*shape, len(stored)), self._stored_type)
            file.read([place + 1 for place in stored], window=window, out=values.transpose(2, 0, 1))
            if self._alpha is not None and self._alpha not in stored:
                masks.append(file.read(self._alpha + 1, window=window, out_shape=shape) > 0)
            if self._has_mask:
                masks.append(file.read_masks(1, window=window, out_shape=shape) > 0)
        if self._mask_file:
            masks.append(self._read_mask_file(window))
        masks += self._data_masks(values, stored)
        valid = np.logical_and.reduce(masks) if masks else None
        values = self._brightness(values)
        order = list(places) if self._palette is not None or self._inks else [stored.index(each) for each in places]
        values = values if order == [*range(values.shape[2])] else values.take(order, axis=2)
        return values, None if valid is None or valid.all() else valid

    def has_overviews(self) -> bool:
        """Within the file. One that names another file for them is not asked, since GDAL would open that."""
        if self.mosaic or self._mask_file or self._inks:
            return False
        with self.open(overviews=True) as file:
            return not file.tags(ns="OVERVIEWS") and bool(file.overviews(1))

    def scattered_windows(self) -> Iterator[Window]:
        """Blocks in an order whose every start is spread evenly over the raster; all of them, unless they are many."""
        (height, width), (rows, columns) = self.shape, self.block
        rows *= max(1, (1 << 16) // (rows * columns))
        down, across = math.ceil(height / rows), math.ceil(width / columns)
        count = min(down * across, _MOST_WINDOWS)
        y, x = ((0.5 + np.arange(count)[:, None] * _R2_STEPS) % 1 * (down, across)).astype(np.int64).T
        order = np.concatenate([y * across + x, np.arange(count)])
        for index in order[np.sort(np.unique(order, return_index=True)[1])]:
            top, left = int(index) // across * rows, int(index) % across * columns
            yield Window(left, top, min(columns, width - left), min(rows, height - top))

    def _inspect(self, file: Any, aux: AuxFile) -> None:
        self.shape: tuple[int, int] = file.shape
        check_storage(file, public_name(self.location))
        structure, meanings = file.tags(ns="IMAGE_STRUCTURE"), file.colorinterp
        self._stored_type = np.result_type(*set(file.dtypes))
        unsigned = self._stored_type.kind == "u"
        self._palette = _palette(file) if meanings[0] == ColorInterp.palette and unsigned else None
        self._inks = meanings[0] == ColorInterp.cyan and file.count >= 4 and unsigned
        self._white_is_zero = "MINISWHITE" in structure and unsigned
        self._most = 2 ** int(file.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * self._stored_type.itemsize)) - 1
        self.dtype = np.dtype(np.uint8) if self._palette is not None or self._inks else self._stored_type
        self._colours = [aux.colours.get(place, meaning.name) for place, meaning in enumerate(meanings)]
        self._descriptions = [aux.descriptions.get(place, text) for place, text in enumerate(file.descriptions)]
        self.nodata = [aux.nodata.get(place, value) for place, value in enumerate(file.nodatavals)]
        # Asked for the masks of a raw file, GDAL would look for a side file after all.
        flags = () if meanings[0] == ColorInterp.cyan else file.mask_flag_enums[0]
        self._has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
        self._mask_file = None if self._has_mask else self._mask_file
        self.block = (512, 512) if self.mosaic else _block_shape(file)
        packed = "COMPRESSION" in structure or self._has_mask or self._most < 255 or self._inks
        if self._format == "TIFF" and not (self.remote or packed) and self.block[1] >= self.shape[1] > _DIRECT_WIDTH:
            # GDAL can read a window's bytes alone out of plain strips, but then does not notice where the file ends.
            packed = not _has_all_strips(file, Path(self.location).stat().st_size)
            self._settings = {"GTIFF_DIRECT_IO": "NO" if packed else "YES"}
        self.costly = self.remote or self._format == "JPEG 2000" or (packed and self.block[1] >= self.shape[1])

    def _name_bands(self) -> None:
        colours: list[str | None] = list(self._colours)
        for place, colour in enumerate(self._colours):
            marked = colour.lower() == ALPHA and known_name(self._descriptions[place]) is None
            if marked and place == 3 and not self._holds_alpha(place):
                colours[place] = None
        names = name_bands(self._descriptions, colours)
        self._alpha = names.index(ALPHA) if ALPHA in names else None
        self.names = RGB if self._palette is not None or self._inks else names
        self.hides = self._alpha is not None or self._has_mask or self._mask_file is not None

    def _holds_alpha(self, place: int) -> bool:
        shown = []
        for window, _ in zip(self.scattered_windows(), range(_ALPHA_TRIES), strict=False):
            with self.open(window) as file:
                values = file.read(place + 1, window=window).ravel()
            if (values > 0).any():
                shown.append(values[:: values.size // 65521 + 1])
            if len(shown) == _ALPHA_BLOCKS:
                break
        return not shown or is_alpha(np.concatenate(shown))

    def _data_masks(self, values: np.ndarray, stored: Sequence[int]) -> list[np.ndarray]:
        """A pixel has data if any of its bands has."""
        nodata = [self.nodata[place] for place in stored]
        if None in nodata and values.dtype.kind != "f":
            return []
        valid = np.zeros(values.shape[:2], bool)
        for band, value in zip(np.moveaxis(values, 2, 0), nodata, strict=True):
            if values.dtype.kind != "f":
                valid |= band != (int(value) if float(value).is_integer() else value)
                continue
            with np.errstate(over="ignore"):
                valid |= np.isfinite(band) & (band != band.dtype.type(np.nan if value is None else value))
        return [valid]

    def _read_mask_file(self, window: Window) -> np.ndarray:
        assert self._mask_file is not None
        with ExitStack() as files:
            try:
                file = files.enter_context(open_with_gdal(str(Path(self._mask_file).resolve()), "GTiff"))
                check_storage(file, self._mask_file)
                if file.shape == self.shape:
                    return file.read(1, window=window) > 0
            except (RasterioError, CPLE_BaseError, CRSError, OSError, UnicodeError):
                pass
        raise UserError(f"{self._mask_file}: is not a TIFF mask of its raster's size. Mend or remove the file.")

    def _brightness(self, values: np.ndarray) -> np.ndarray:
        if self._palette is not None:
            return self._palette.take(values[..., 0], axis=0, mode="clip")
        if self._inks:
            light = 1 - values / np.float32(self._most)
            return np.rint(light[..., :3] * light[..., 3:] * 255).astype(np.uint8)
        if self._white_is_zero:
            values = self._most - values
        if self._most < 255 and values.dtype == np.uint8:
            values = np.rint(values * np.float32(255 / self._most)).astype(np.uint8)
        return values

    def _error(self, fault: str) -> UserError:
        return UserError(f"{public_name(self.location)}: {fault}")


def check_storage(file: Any, path: str) -> None:
    """Refuse a data set past the limits. A block is decoded whole, however little of it is asked for."""
    if not file.count:
        raise UserError(f"{path}: has no bands. Replace or remove the file.")
    if max(file.shape) > MAX_RASTER_SIDE:
        raise UserError(f"{path}: has a side of {max(file.shape):,} px, over {MAX_RASTER_SIDE:,}. Cut it into parts.")
    if math.prod(file.shape) > MAX_RASTER_PIXELS:
        raise UserError(f"{path}: has {math.prod(file.shape):,} pixels, over {MAX_RASTER_PIXELS:,}. Cut it into parts.")
    if file.count > MAX_BANDS:
        raise UserError(f"{path}: has {file.count:,} bands, over {MAX_BANDS:,}. Keep a few with `gdal_translate -b`.")
    if any(dtype.startswith("complex") for dtype in file.dtypes):
        raise UserError(f"{path}: holds complex numbers. Save their amplitude as a raster, and give that.")
    rows, columns = file.block_shapes[0]
    pixel_bytes = np.dtype(file.dtypes[0]).itemsize * (1 if file.interleaving == Interleaving.band else file.count)
    if rows * columns > MAX_PIXELS or rows * columns * pixel_bytes > MAX_BLOCK_BYTES:
        limits = f"{MAX_PIXELS:,} pixels or {in_units(MAX_BLOCK_BYTES)}"
        raise UserError(f"{path}: is stored in pieces of over {limits}. {SAVE_IN_TILES}")
    if math.ceil(file.height / rows) * math.ceil(file.width / columns) > MAX_BLOCKS:
        raise UserError(f"{path}: is stored in over {MAX_BLOCKS:,} pieces. {SAVE_IN_TILES}")


def _palette(file: Any) -> np.ndarray:
    colours = file.colormap(1)
    return np.array([colours[value][:3] for value in range(len(colours))], np.uint8)


def _has_all_strips(file: Any, size: int) -> bool:
    rows, pixel_bytes = file.block_shapes[0][0], np.dtype(file.dtypes[0]).itemsize
    last, bands = (file.height - 1) // rows, 1 if file.interleaving == Interleaving.band else file.count
    start = int(file.get_tag_item(f"BLOCK_OFFSET_0_{last}", "TIFF", bidx=file.count) or size)
    end = start + (file.height - last * rows) * file.width * bands * pixel_bytes
    return size >= max(end, file.height * file.width * file.count * pixel_bytes)


def _block_shape(file: Any) -> tuple[int, int]:
    """GDAL shows one compressed strip as rows, each decoded from the top."""
    rows, columns = file.block_shapes[0]
    if rows > 1 or file.dtypes[0] != "uint8" or file.driver != "GTiff":
        return rows, columns
    stored = int(file.get_tag_item("BLOCK_SIZE_0_0", "TIFF", bidx=1) or 0)
    return file.height if stored > 2 * columns * file.count + 4096 else rows, columns
