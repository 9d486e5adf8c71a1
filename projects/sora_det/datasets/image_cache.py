"""Decoded training images, held once per machine."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Sequence
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.memory import available_memory
from sora_det.datasets.annotations import Split
from sora_det.datasets.resolution import RASTER_SUFFIXES
from sora_det.datasets.scale import MAX_CHIP
from sora_det.geometry.resize import PAD_VALUE
from sora_det.media.pixels import RGB, PixelReader

MEMORY_SHARE = 0.5
"""Of the memory that is free when training starts. The rest is for the network and the loaders."""
MAX_RASTER_PIXELS = 100_000_000
"""If a split's large rasters have more than this, they are read by window and not cached."""


class Address(NamedTuple):
    """How another process of this machine finds a cache's memory, and how many bytes of images it holds."""

    name: str
    budget: int


class ImageCache:
    """A split's images, each shrunk by its factor and decoded when it is first asked for.

    All loader workers and ranks map the same memory. On Linux it goes when the last of them ends, even if they are
    killed. Images beyond the budget are decoded at every use, and give the same pixels.

    Args:
        factors: `(I,)`, at most 1.
        budget: bytes; by default a share of the free memory.
        join: the `address` of the cache that another process made with the same arguments.
    """

    def __init__(
        self,
        split: Split,
        factors: np.ndarray,
        bands: Sequence[str] = RGB,
        value_range: tuple[float, float] | None = None,
        budget: int | None = None,
        join: Address | None = None,
    ) -> None:
        self._split, self._factors, self._bands, self._value_range = split, factors, tuple(bands), value_range
        self._shapes = np.maximum(1, np.round(split.shapes * factors[:, None])).astype(np.int64)
        large = (split.shapes.max(1) > MAX_CHIP) | (split.windows is not None)
        large &= np.array([path.lower().endswith(RASTER_SUFFIXES) for path in split.paths], bool)
        self._by_window = large & (split.shapes[large].prod(1).sum() > MAX_RASTER_PIXELS)
        # Opened before the workers fork, which then share what has been decoded of compressed strips.
        self._readers = {index: self._open(index) for index in np.flatnonzero(self._by_window).tolist()}
        # One flag per image says that its pixels are complete; the pixels follow.
        self._starts = np.cumsum([len(split), *(len(bands) * self._shapes.prod(1) * ~self._by_window)])
        self.needed = int(self._starts[-1]) - len(split)
        self._owned: Any = None
        if join is None:
            budget = int(MEMORY_SHARE * available_memory()) if budget is None else budget
            join = Address(self._allocate(len(split) + min(budget, self.needed)), budget)
        self.address = join
        self.held = int(np.searchsorted(self._starts[1:], len(split) + join.budget, side="right"))
        self._map()

    def read(self, index: int, region: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """uint8 `(H, W, bands)` that shows at least `region`, and the region that it shows. Do not write to it.

        A region's rows are its two corners, in the image's own pixels.
        """
        sides = self._split.shapes[index, ::-1]
        if region is None:
            return self[index], np.array([[0, 0], sides])
        if self._by_window[index]:
            covered = _whole_pixels(region, sides)
            shape = np.maximum(1, np.round((covered[1] - covered[0])[::-1] * self._factors[index]))
            return self._decode(self._readers[index], covered, shape), covered
        factors = self._shapes[index, ::-1] / sides
        (left, top), (right, bottom) = covered = _whole_pixels(region * factors, self._shapes[index, ::-1])
        return self[index][top:bottom, left:right], covered / factors

    def __getitem__(self, index: int) -> np.ndarray:
        """A whole image."""
        shape, whole = self._shapes[index], np.array([[0, 0], self._split.shapes[index, ::-1]])
        if index >= self.held or self._by_window[index]:
            return self._decode(self._open(index), whole, shape)
        memory = np.frombuffer(getattr(self._memory, "buf", self._memory), np.uint8)
        pixels = memory[self._starts[index] : self._starts[index + 1]].reshape(*shape, -1)
        if not memory[index]:
            # Two processes may do this at once, and then write the same bytes.
            pixels[...] = self._decode(self._open(index), whole, shape)
            memory[index] = 1
        return pixels

    def _open(self, index: int) -> PixelReader:
        reader = self._split.source(index, self._bands, self._value_range)
        if list(reader.shape) != self._split.shapes[index].tolist():
            path = self._split.paths[index]
            raise UserError(f"{path}: has changed size since its annotations were read. Restore it and resume.")
        return reader

    def _decode(self, reader: PixelReader, region: np.ndarray, shape: np.ndarray) -> np.ndarray:
        ((left, top), (right, bottom)), (height, width) = region.tolist(), map(int, shape)
        if reader.small and (bottom - top, right - left) == reader.shape:
            reader = reader.load()
        image = reader.read(top, left, bottom - top, right - left, (height, width))
        return np.full((height, width, len(self._bands)), PAD_VALUE, np.uint8) if image is None else image

    def _allocate(self, size: int) -> str:
        """Memory full of zeros, and its name. On Linux it is outside /dev/shm, which containers keep tiny."""
        if hasattr(os, "memfd_create"):
            self._owned = os.fdopen(os.memfd_create("sora-det-images"), "r+b")
            self._owned.truncate(size)
            return f"/proc/{os.getpid()}/fd/{self._owned.fileno()}"
        self._owned = SharedMemory(create=True, size=size)
        weakref.finalize(self, self._owned.unlink)
        return self._owned.name

    def _map(self) -> None:
        self._memory: Any
        if self.address.name.startswith("/proc/"):
            with open(self.address.name, "r+b") as file:
                self._memory = mmap.mmap(file.fileno(), 0)
        else:
            self._memory = SharedMemory(self.address.name)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the memory again instead of copying it."""
        return {**vars(self), "_memory": None, "_owned": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()


def _whole_pixels(region: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The pixels of an image that a region touches, and at least one."""
    first = np.clip(np.floor(region[0]), 0, sides - 1)
    return np.array([first, np.clip(np.ceil(region[1]), first + 1, sides)], np.int64)
