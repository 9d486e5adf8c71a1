"""Decoded parts of a raster that is costly to decode, kept in a temporary file.

A compressed strip spans the raster's width, so each window of a row would decode the same strips again; so would
JPEG 2000's large tiles, and a remote file would be fetched again. The cells are kept out of memory because a row of
the tallest windows takes a gigabyte at a width of 40,000 px.
"""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from itertools import product

import numpy as np

from sora_det.common.errors import UserError
from sora_det.media.reader import Masked, Shape

Decode = Callable[[int, int, int, int], Masked]

KEPT_ROWS = 8192
_SPARE_BYTES = 2 << 30
_ABSENT, _PLAIN, _MASKED = range(3)


class BlockCache:
    """Windows cut from cells of shape `cell`.

    With `one_pass` only the latest rows of cells are kept. Otherwise each cell has its own place in a sparse file,
    as long as the disk has room, and forked workers fill that file for each other.
    """

    def __init__(self, shape: Shape, cell: Shape, bands: int, *, one_pass: bool) -> None:
        self._shape, self._cell, self._bands, self._one_pass = shape, cell, bands, one_pass
        self._across = math.ceil(shape[1] / cell[1])
        self._slots = self._across * (KEPT_ROWS // cell[0] + 1 if one_pass else math.ceil(shape[0] / cell[0]))
        pages = math.ceil(math.prod(cell) * (bands + 1) / mmap.ALLOCATIONGRANULARITY)
        self._slot_bytes = pages * mmap.ALLOCATIONGRANULARITY
        self._states = mmap.mmap(-1, self._slots)  # shared with forked workers
        self._latest: OrderedDict[int, int] = OrderedDict()
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        _caches.add(self)

    def read(self, top: int, left: int, height: int, width: int, decode: Decode) -> Masked:
        """`decode(top, left, height, width)` gives a cell that is not kept, as uint8."""
        image, valid = np.empty((height, width, self._bands), np.uint8), np.ones((height, width), bool)
        rows, columns = self._cell
        tops, lefts = range(top - top % rows, top + height, rows), range(left - left % columns, left + width, columns)
        for y, x in product(tops, lefts):
            y0, y1, x0, x1 = max(top, y), min(top + height, y + rows), max(left, x), min(left + width, x + columns)
            part, place = np.s_[y0 - y : y1 - y, x0 - x : x1 - x], np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
            with self._lock:
                values, mask = self._fetch(y, x, decode)
                image[place] = values[part]
                if mask is not None:
                    valid[place] = mask[part]
        return image, valid

    def _fetch(self, top: int, left: int, decode: Decode) -> Masked:
        shape = min(self._cell[0], self._shape[0] - top), min(self._cell[1], self._shape[1] - left)
        slot = self._slot(top // self._cell[0] * self._across + left // self._cell[1])
        if self._states[slot] == _ABSENT:
            pixels = decode(top, left, *shape)
            self._store(slot, *pixels)
            return pixels
        area, masked = math.prod(shape), self._states[slot] == _MASKED
        size, offset = area * (self._bands + masked), slot * self._slot_bytes
        data = np.frombuffer(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset), np.uint8)
        values, mask = np.split(data, [area * self._bands])
        return values.reshape(*shape, -1), mask.view(bool).reshape(shape) if masked else None

    def _slot(self, cell: int) -> int:
        if not self._one_pass:
            return cell
        if cell not in self._latest:
            full = len(self._latest) == self._slots
            self._latest[cell] = self._latest.popitem(last=False)[1] if full else len(self._latest)
            self._states[self._latest[cell]] = _ABSENT
        self._latest.move_to_end(cell)
        return self._latest[cell]

    def _store(self, slot: int, image: np.ndarray, valid: np.ndarray | None) -> None:
        if not self._one_pass and shutil.disk_usage(tempfile.gettempdir()).free < _SPARE_BYTES:
            return
        try:
            self._write(image, slot * self._slot_bytes)
            if valid is not None:
                self._write(valid, slot * self._slot_bytes + image.size)
        except OSError as error:
            raise UserError(
                f"A raster's rows cannot be kept in the temporary folder ({error.strerror}). Free some space there, "
                "set TMPDIR, or save the raster in tiles: gdal_translate -of COG IN.tif OUT.tif"
            ) from error
        self._states[slot] = _PLAIN if valid is None else _MASKED

    def _write(self, plane: np.ndarray, offset: int) -> None:
        data = np.ascontiguousarray(plane).data.cast("B")
        while data:
            if hasattr(os, "pwrite"):  # forked workers share the file's position
                written = os.pwrite(self._file.fileno(), data, offset)
            else:
                self._file.seek(offset)
                written = self._file.write(data)
            data, offset = data[written:], offset + written

    def _after_fork(self) -> None:
        if self._one_pass:  # its slots change hands, so the child needs a file of its own
            BlockCache.__init__(self, self._shape, self._cell, self._bands, one_pass=True)
        self._lock = threading.Lock()


def _after_fork() -> None:
    for cache in list(_caches):
        cache._after_fork()


_caches: weakref.WeakSet[BlockCache] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
