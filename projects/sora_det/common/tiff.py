"""Opening a TIFF with GDAL, and nothing beside it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


@contextmanager
def open_tiff(path: str | Path, *, raw: bool = False) -> Iterator[rasterio.DatasetReader]:
    """Side files are left alone, because they can name any other file or address.

    `raw` gives the bands as stored. Never ask such a file for its masks: GDAL would look for a side file after all.
    """
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
    path = Path(path).resolve(strict=True)
    with (
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_PAM_ENABLED="NO"),
        rasterio.open(f"GTIFF_RAW:{path}" if raw else path, driver="GTiff") as file,
    ):
        yield file


def picture_bands(meanings: Sequence[ColorInterp]) -> list[int]:
    """Counted from 1: the bands called red, green and blue, else the first three, else the first."""
    if set(_RGB) <= set(meanings):
        return [meanings.index(colour) + 1 for colour in _RGB]
    return [1, 2, 3] if len(meanings) >= 3 else [1]
