"""Reading a TIFF with GDAL, and nothing beside it. A whole image and a window of one both get their pixels here."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, Interleaving, MaskFlags
from rasterio.errors import NotGeoreferencedWarning
from rasterio.windows import Window

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_BANDS, MAX_BLOCK_BYTES, MAX_BLOCKS, MAX_PIXELS, in_units
from sora_det.geometry.resize import PAD_VALUE

SAVE_IN_TILES = "Save it in tiles: gdal_translate -of COG IN.tif OUT.tif"

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


@contextmanager
def open_tiff(path: str | Path) -> Iterator[rasterio.DatasetReader]:
    """Side files are left alone, because they can name any other file or address."""
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
    path = Path(path).resolve(strict=True)
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED="NO"), ExitStack() as files:
        file = files.enter_context(rasterio.open(path, driver="GTiff"))
        # Unless asked for raw bands, GDAL converts CMYK itself and, in doing so, applies half of the orientation.
        if file.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") == "CMYK":
            file = files.enter_context(rasterio.open(f"GTIFF_RAW:{path}", driver="GTiff"))
        yield file


class BandReader:
    """The bands of a TIFF that are shown, and what their values mean.

    Args:
        path: names the file in messages.
        chosen: one band or red, green and blue, counted from 1. By default those that the file calls red, green and
            blue, else the first three, else the first.

    Attributes:
        deep: whether `read` gives anything but uint8, which then needs scaling.
    """

    def __init__(self, path: str | Path, file: rasterio.DatasetReader, chosen: Sequence[int] | None = None) -> None:
        _check_storage(path, file)
        meanings = file.colorinterp
        if chosen is not None and (len(chosen) not in (1, 3) or not all(1 <= band <= file.count for band in chosen)):
            raise UserError(
                f"{path}: has bands 1 to {file.count}, and --bands is {','.join(map(str, chosen))}. "
                "Name one of its bands, or three for red, green and blue."
            )
        self._bands = _usual_bands(meanings) if chosen is None else list(chosen)
        self._dtype = np.dtype(file.dtypes[0])
        self._palette = _palette(file) if meanings[self._bands[0] - 1] == ColorInterp.palette else None
        inks = meanings[0] == ColorInterp.cyan
        self._cmyk = inks and file.count >= 4 and chosen is None and self._dtype.kind == "u"
        self._white_is_zero = "MINISWHITE" in file.tags(ns="IMAGE_STRUCTURE") and self._dtype.kind == "u"
        self._most = 2 ** int(file.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * self._dtype.itemsize)) - 1
        self.deep = self._dtype != np.uint8 and self._palette is None and not self._cmyk
        alphas = [band for band, meaning in enumerate(meanings, 1) if meaning == ColorInterp.alpha]
        self._alpha = next((band for band in alphas if band not in self._bands), None)
        # Asked for the masks of a raw file, GDAL would look for a side file after all.
        flags = () if inks else file.mask_flag_enums[self._bands[0] - 1]
        self._has_nodata = MaskFlags.nodata in flags
        self._has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags

    def read(self, file: rasterio.DatasetReader, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """`(H, W, 1 or 3)` values that rise with brightness, and where there is data: `(H, W)`, or None for all."""
        height, width = file.shape if window is None else (window.height, window.width)
        values = np.empty((height, width, len(self._bands)), self._dtype)
        file.read(self._bands, window=window, out=values.transpose(2, 0, 1))
        masks = []
        if self._alpha:
            masks.append(file.read(self._alpha, window=window) > 0)
        if self._has_mask or self._has_nodata:
            bands = self._bands[:1] if self._has_mask else self._bands
            masks.append(file.read_masks(bands, window=window).any(axis=0))
        if values.dtype.kind == "f":
            masks.append(np.isfinite(values).any(axis=2))
        valid = np.logical_and.reduce(masks) if masks else None
        if self._palette is not None:
            values = self._palette.take(values[..., 0], axis=0, mode="clip")
        elif self._cmyk:
            black = file.read(4, window=window)[..., None]
            values = np.rint((1 - values / self._most) * (1 - black / self._most) * 255).astype(np.uint8)
        else:
            if self._white_is_zero:
                values = self._most - values
            if self._most < 255:
                values = np.rint(values * np.float32(255 / self._most)).astype(np.uint8)
        return values, None if valid is None or valid.all() else valid

    def hide(self, image: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """Paint over what lies under a mask, which may be anything. Nodata stays: if it is white, so are some cars."""
        if valid is not None and (self._alpha or self._has_mask):
            image[~valid] = PAD_VALUE
        return image


def _check_storage(path: str | Path, file: rasterio.DatasetReader) -> None:
    """A block is decoded whole, however little of it is asked for or lies within the picture."""
    if file.count > MAX_BANDS:
        raise UserError(f"{path}: has {file.count:,} bands, over {MAX_BANDS:,}. Keep a few with `gdal_translate -b`.")
    if file.dtypes[0].startswith("complex"):
        raise UserError(f"{path}: holds complex numbers. Save their amplitude as a raster, and give that.")
    rows, columns = file.block_shapes[0]
    pixel_bytes = np.dtype(file.dtypes[0]).itemsize * (1 if file.interleaving == Interleaving.band else file.count)
    if rows * columns > MAX_PIXELS or rows * columns * pixel_bytes > MAX_BLOCK_BYTES:
        raise UserError(
            f"{path}: is stored in pieces of over {MAX_PIXELS:,} pixels or {in_units(MAX_BLOCK_BYTES)}. {SAVE_IN_TILES}"
        )
    if math.ceil(file.height / rows) * math.ceil(file.width / columns) > MAX_BLOCKS:
        raise UserError(f"{path}: is stored in over {MAX_BLOCKS:,} pieces. {SAVE_IN_TILES}")


def _usual_bands(meanings: Sequence[ColorInterp]) -> list[int]:
    if set(_RGB) <= set(meanings):
        return [meanings.index(colour) + 1 for colour in _RGB]
    return [1, 2, 3] if len(meanings) >= 3 else [1]


def _palette(file: rasterio.DatasetReader) -> np.ndarray:
    colours = file.colormap(1)
    return np.array([colours[value][:3] for value in range(len(colours))], np.uint8)
