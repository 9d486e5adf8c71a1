"""Decoded training images, held once per machine."""

from __future__ import annotations

import mmap
import os
import tempfile
from typing import Any, NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.memory import available_memory
from sora_det.datasets.annotations import Split
from sora_det.geometry.resize import fitted_shape, resize
from sora_det.media.images import read_image

MEMORY_SHARE = 0.5
"""Of the memory that is free when training starts. The rest is for the network and the loaders."""


class Address(NamedTuple):
    """Where another process of this machine finds a cache's memory, and how many bytes of images it holds."""

    path: str
    budget: int


class ImageCache:
    """A split's images, shrunk to a long side of at most `size`, each decoded when it is first asked for.

    The memory is a nameless file that all loader workers and ranks map. It goes when the last of them ends, even
    if they are killed, so no later run can meet stale pixels. Images beyond the budget are decoded at every use,
    and give the same pixels.

    Args:
        budget: bytes; by default a share of the free memory.
        join: the `address` of the cache that another process made for the same split and size.
    """

    def __init__(self, split: Split, size: int, budget: int | None = None, join: Address | None = None) -> None:
        self._split = split
        self._shapes = [fitted_shape(shape, min(size, max(shape))) for shape in split.shapes.tolist()]
        # One flag per image says that its pixels are complete; the pixels follow.
        self._starts = np.cumsum([len(split), *(3 * height * width for height, width in self._shapes)])
        self.needed = int(self._starts[-1]) - len(split)
        if join is None:
            budget = int(MEMORY_SHARE * available_memory()) if budget is None else budget
            self._file, path = _shared_file(len(split) + min(budget, self.needed))
            join = Address(path, budget)
        self.address = join
        self.held = int(np.searchsorted(self._starts[1:], len(split) + join.budget, side="right"))
        self._map()

    def __getitem__(self, index: int) -> np.ndarray:
        """uint8 `(H, W, 3)`, RGB. Do not write to it."""
        if index >= self.held:
            return self._decode(index)
        pixels = self._memory[self._starts[index] : self._starts[index + 1]].reshape(*self._shapes[index], 3)
        if not self._memory[index]:
            # Two processes may do this at once, and then write the same bytes.
            pixels[...] = self._decode(index)
            self._memory[index] = 1
        return pixels

    def _decode(self, index: int) -> np.ndarray:
        path = self._split.paths[index]
        image = read_image(path)
        if list(image.shape[:2]) != self._split.shapes[index].tolist():
            raise UserError(f"{path}: has changed size since its annotations were read. Restore it and resume.")
        return resize(image, self._shapes[index])

    def _map(self) -> None:
        with open(self.address.path, "r+b") as file:
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the memory again instead of copying it."""
        return {name: value for name, value in vars(self).items() if name not in ("_memory", "_file")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._map()


def _shared_file(size: int) -> tuple[Any, str]:
    """An open file of zeros, and a path to it. On Linux it is outside /dev/shm, which containers keep tiny."""
    file: Any
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("sora-det-images"), "r+b")
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
    else:
        file = tempfile.NamedTemporaryFile(prefix="sora-det-images-")  # noqa: SIM115
        path = file.name
    file.truncate(size)
    return file, path
