"""Decoded rows of a raster that is stored in strips, kept in a temporary file.

A strip spans the raster's width, so without them each window of a row would decode the same strips again. They are
kept out of memory because, for the tallest windows, they take a gigabyte at a width of 40,000 px.
"""

from __future__ import annotations

import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from typing import IO

import numpy as np

from sora_det.common.errors import UserError

Pixels = tuple[np.ndarray, np.ndarray | None]
"""`(H, W, bands)` values, and bool `(H, W)` for where there is data; None if that is everywhere."""
Decode = Callable[[int, int, int, int], Pixels]

KEPT_ROWS = 8192


class RowCache:
    """Windows cut from slabs of `rows` rows."""

    def __init__(self, shape: tuple[int, int], rows: int) -> None:
        self._height, self._width = shape
        self._rows = rows
        self._slabs: OrderedDict[int, tuple[int, bool]] = OrderedDict()  # place in the file, and whether masked

    def read(self, top: int, left: int, height: int, width: int, decode: Decode) -> Pixels:
        """`decode(top, left, height, width)` gives a slab that is not kept, as uint8 RGB."""
        image, valid = np.empty((height, width, 3), np.uint8), np.ones((height, width), bool)
        for first in range(top - top % self._rows, top + height, self._rows):
            rows = min(self._rows, self._height - first)
            offset, masked = self._slabs.get(first) or self._store(first, *decode(first, 0, rows, self._width))
            self._slabs.move_to_end(first)
            start, stop = max(top, first), min(top + height, first + rows)
            part = np.s_[start - first : stop - first, left : left + width]
            colours = np.memmap(self._file, np.uint8, "r", offset, (rows, self._width, 3))
            image[start - top : stop - top] = colours[part]
            if masked:
                mask = np.memmap(self._file, bool, "r", offset + colours.size, (rows, self._width))
                valid[start - top : stop - top] = mask[part]
        return image, valid

    def _store(self, first: int, image: np.ndarray, valid: np.ndarray | None) -> tuple[int, bool]:
        full = len(self._slabs) * self._rows > KEPT_ROWS
        offset = self._slabs.popitem(last=False)[1][0] if full else len(self._slabs) * self._rows * self._width * 4
        try:
            self._file.seek(offset)
            self._file.writelines(plane.data for plane in (image, valid) if plane is not None)
            self._file.flush()
        except OSError as error:
            self._slabs.clear()
            raise UserError(
                f"A raster's rows cannot be kept in the temporary folder ({error.strerror}). Free some space there, "
                "set TMPDIR, or save the raster in tiles: gdal_translate -of COG IN.tif OUT.tif"
            ) from error
        self._slabs[first] = offset, valid is not None
        return self._slabs[first]

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
