"""What every reader of pixels does, whatever the format: windows, views, shrinking and the mapping to 8 bits."""

from __future__ import annotations

import copy
import logging
import math
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from sora_det.common.errors import UserError
from sora_det.media.bands import ALPHA, Bands, choose_bands
from sora_det.media.locations import public_name
from sora_det.media.radiometry import MAX_SAMPLES, GivenRange, ValueRange, robust_range, shows_nothing, to_uint8
from sora_det.media.side_files import file_stamps

if TYPE_CHECKING:
    from sora_det.media.georeference import Georeference

Shape = tuple[int, int]
Masked = tuple[np.ndarray, np.ndarray | None]
"""`(H, W, bands)` values, and bool `(H, W)` for where there is data; None if that is everywhere."""
Reader = TypeVar("Reader", bound="PixelReader")

MAX_READ_PIXELS = 25_000_000
_PIECE = 2048
_KEPT_BYTES = 256 << 20
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_recent: OrderedDict[Hashable, Masked] = OrderedDict()
_log = logging.getLogger("sora_det")


class SourceInfo(NamedTuple):
    """A photo or raster, as far as its header tells.

    Attributes:
        shape: upright height and width.
        bands: the names of all but alpha: "red", "nir", "grey", "band 5" and so on.
        dtype: of the values before they are mapped to 8 bits.
        gsd: metres per pixel.
    """

    shape: Shape
    bands: tuple[str, ...]
    dtype: np.dtype
    gsd: float | None
    georeference: Georeference | None


class PixelReader(ABC):
    """A `WindowReader` of a file. It holds nothing open, so it can be pickled, forked and shared between threads.

    Attributes:
        path: the file or address.
        name: the same for messages, without an address's secrets.
        shape: height and width, of the view if it is one.
        bands: the bands that `read` gives, as they were asked for.
        dtype: the type of the file's values.
        small: whether `load` decodes it whole.
    """

    small: bool
    _only_whole: bool

    def __init__(
        self,
        path: str | Path,
        shape: Shape,
        names: tuple[str, ...],
        dtype: np.dtype,
        bands: Bands,
        value_range: ValueRange | None,
    ) -> None:
        self.path, self.shape, self.dtype, self.bands = path, shape, dtype, tuple(bands)
        self._names, self._file_shape, self._origin = names, shape, (0, 0)
        self.name = public_name(path)
        self._places = choose_bands(self.name, names, self.bands)
        self._set_range(value_range)

    @property
    def georeference(self) -> Georeference | None:
        whole = self._georeference
        if whole is None or self.shape == self._file_shape:
            return whole
        return whole.window(self._origin[1], self._origin[0], self.shape[1], self.shape[0])

    @property
    def gsd(self) -> float | None:
        """Metres per pixel, from the georeference or from a photo's height and focal length."""
        return self._gsd[0]

    @property
    def gsd_reason(self) -> str | None:
        """A phrase that says where `gsd` comes from."""
        return self._gsd[1]

    @property
    def info(self) -> SourceInfo:
        names = tuple(name for name in self._names if name != ALPHA)
        return SourceInfo(self.shape, names, self.dtype, self.gsd, self.georeference)

    @property
    def value_range(self) -> ValueRange | None:
        """The values that `read` shows as 0 and 255; None for 8 bits that are used as they are."""
        return self._range or (None if self.dtype == np.uint8 else self._own_range)

    def read(self, top: int, left: int, height: int, width: int, shape: Shape | None = None) -> np.ndarray | None:
        """uint8 `(height, width, bands)`, or resized to `shape` in bounded memory. None if all is nodata."""
        if shape is not None and shape != (height, width):
            return read_resized(self.read, top, left, height, width, shape)
        image, valid = self._read_masked(top, left, height, width)
        return image if valid is None or valid.any() else None

    def whole(self) -> np.ndarray:
        """uint8 `(H, W, bands)`: all of it, nodata too."""
        if self._loaded is None and self.shape == self._file_shape:
            return self._read_whole()[0]
        return self._read_masked(0, 0, *self.shape)[0]

    def overview(self, max_side: int) -> np.ndarray:
        """All of it, shrunk by the least whole factor that fits it in `max_side`."""
        from sora_det.geometry.resize import PAD_VALUE

        shape = self._overview_shape(max_side)
        stored = self._stored_overview(shape)
        image = stored[0] if stored else self.read(0, 0, *self.shape, shape)
        return np.full((*shape, len(self.bands)), PAD_VALUE, np.uint8) if image is None else image

    def valid_mask(self, max_side: int) -> np.ndarray:
        """bool, of `overview`'s height and width: where there is mostly data."""

        def read(top: int, left: int, height: int, width: int) -> np.ndarray:
            valid = self._read_masked(top, left, height, width)[1]
            return np.full((height, width, 1), 255, np.uint8) if valid is None else valid[..., None] * np.uint8(255)

        shape = self._overview_shape(max_side)
        if not self._may_lack_data():
            return np.ones(shape, bool)
        if stored := self._stored_overview(shape):
            return np.ones(shape, bool) if stored[1] is None else stored[1]
        shares = read_resized(read, 0, 0, *self.shape, shape)
        return np.ones(shape, bool) if shares is None else shares[..., 0] > 127

    @abstractmethod
    def with_bands(self, bands: Bands) -> PixelReader:
        """The same source and view in other bands."""

    def with_default_range(self: Reader, value_range: ValueRange | None) -> Reader:
        """A reader with that range, unless this one was opened with one."""
        if self._asked_range or not value_range:
            return self
        other = copy.copy(self)
        other._set_range(value_range)
        return other

    def view(self: Reader, left: int, top: int, width: int, height: int) -> Reader:
        """A reader of a part, which maps values as the whole does."""
        left, top, width, height = map(int, (left, top, width, height))
        if not (0 <= left < left + width <= self.shape[1] and 0 <= top < top + height <= self.shape[0]):
            raise UserError(
                f"{self.name}: has {self.shape[1]} x {self.shape[0]} pixels, and no window of "
                f"{width} x {height} at ({left}, {top}). Check that it is the right file."
            )
        view = copy.copy(self)
        view.shape, view._origin = (height, width), (self._origin[0] + top, self._origin[1] + left)
        return view

    def load(self: Reader) -> Reader:
        """A reader that is ready for detection: decoded if `small`, so that errors and waiting come here.

        A stored range that would leave the source blank, since it is in other units, gives way to the source's own.
        """
        if self._ready:
            return self
        ready = copy.copy(self)
        ready._ready = True
        if (
            self._range
            and not isinstance(self._asked_range, GivenRange)
            and shows_nothing(self._range, self._own_range)
        ):
            message = "%s: its values (%.4g to %.4g) are unlike those of training (%.4g to %.4g), so it is stretched."
            _log.warning(message, self.name, *self._own_range, *self._range)
            ready._range = None
        if self.small and (self._only_whole or self.shape == self._file_shape):
            ready._loaded = ready._read_whole() if self.shape == self._file_shape else ready._recent_whole()
        return ready

    @abstractmethod
    def samples(self, count: int) -> np.ndarray:
        """`(N, bands)`: about `count` values from all over the file, before they are mapped."""

    @abstractmethod
    def _read_whole(self) -> Masked: ...

    def _read_part(self, top: int, left: int, height: int, width: int) -> Masked:
        raise NotImplementedError("only readers that are not `_only_whole` need this")

    def _find_georeference(self) -> Georeference | None:
        return None

    def _find_range(self) -> ValueRange:
        return robust_range(self.samples(MAX_SAMPLES))

    def _stored_overview(self, shape: Shape) -> Masked | None:
        return None

    def _may_lack_data(self) -> bool:
        return False

    def _set_range(self, value_range: ValueRange | None) -> None:
        applies = self.dtype != np.uint8 or isinstance(value_range, GivenRange)
        self._asked_range, self._ready = value_range, False
        self._range = (float(value_range[0]), float(value_range[1])) if value_range and applies else None
        self._loaded: Masked | None = None

    def _read_masked(self, top: int, left: int, height: int, width: int) -> Masked:
        top, left = top + self._origin[0], left + self._origin[1]
        if not (self._loaded or self._only_whole):
            return self._read_part(top, left, height, width)
        (image, valid), part = self._loaded or self._recent_whole(), np.s_[top : top + height, left : left + width]
        return image[part].copy(), None if valid is None else valid[part]

    def _overview_shape(self, max_side: int) -> Shape:
        factor = math.ceil(max(self.shape) / max_side)
        return math.ceil(self.shape[0] / factor), math.ceil(self.shape[1] / factor)

    def _same_view(self, whole: Reader) -> Reader:
        return whole.view(self._origin[1], self._origin[0], self.shape[1], self.shape[0])

    def _to_uint8(self, values: np.ndarray, samples: Callable[[], np.ndarray] | None = None) -> np.ndarray:
        """`samples` spares a second decoding to a caller that holds the whole file's values."""
        if samples and self._range is None and self.dtype != np.uint8 and "_own_range" not in vars(self):
            self._own_range = robust_range(samples())
        image = to_uint8(values, self.value_range)
        if image.shape[2] != len(self.bands):
            image = np.rint(image @ _LUMA).astype(np.uint8)[..., None]
        return image

    @cached_property
    def _own_range(self) -> ValueRange:
        return self._find_range()

    @cached_property
    def _georeference(self) -> Georeference | None:
        return self._find_georeference()

    @cached_property
    def _gsd(self) -> tuple[float | None, str | None]:
        if self._georeference:
            gsd, reason = self._georeference.gsd, "from its georeference"
        else:
            gsd, reason = self._camera_gsd(), "from its height and focal length"
        return gsd, reason if gsd else None

    def _camera_gsd(self) -> float | None:
        from sora_det.media.camera import read_camera

        camera = read_camera(self.path) if os.path.isfile(self.path) else None
        return camera.gsd if camera else None

    @cached_property
    def _version(self) -> Hashable:
        """Tells this file, in its present state, and these bands of it from any other."""
        stamps = file_stamps(self.path)
        return (os.path.abspath(self.path), *stamps, *self._places, len(self.bands)) if stamps else object()

    def _recent_whole(self) -> Masked:
        """Files that decode only whole are kept for a while, for all their readers, so that holding many is cheap."""
        key = self._version, self._range
        _recent[key] = pixels = _recent.pop(key, None) or self._read_whole()
        kept = list(_recent.copy().items())
        size = sum(image.nbytes for _, (image, _) in kept)
        for old, (image, _) in kept[:-1]:
            if size <= _KEPT_BYTES:
                break
            size -= image.nbytes
            _recent.pop(old, None)
        return pixels


def read_resized(
    read: Callable[[int, int, int, int], np.ndarray | None], top: int, left: int, height: int, width: int, shape: Shape
) -> np.ndarray | None:
    """A window resized to `shape`, or None if all is nodata. A very large one is read and shrunk in pieces."""
    from sora_det.geometry.resize import PAD_VALUE, resize

    if height * width <= MAX_READ_PIXELS or shape[0] > height or shape[1] > width:
        image = read(top, left, height, width)
        return None if image is None else resize(image, shape)
    shrunk = None
    for (y, rows, down), (x, columns, across) in product(
        _pieces(top, height, shape[0]), _pieces(left, width, shape[1])
    ):
        if (piece := read(y, x, rows, columns)) is not None:
            shrunk = np.full((*shape, piece.shape[2]), PAD_VALUE, np.uint8) if shrunk is None else shrunk
            part = shrunk[down, across]
            part[:] = resize(piece, (part.shape[0], part.shape[1]))
    return shrunk


def _pieces(start: int, length: int, outputs: int) -> list[tuple[int, int, slice]]:
    """Along one axis: each piece's start and length, and the outputs that it fills."""
    cuts = [*range(0, outputs, max(1, _PIECE * outputs // length)), outputs]
    edges = [round(cut * length / outputs) for cut in cuts]
    return [(start + a, b - a, slice(*pair)) for (a, b), pair in zip(pairwise(edges), pairwise(cuts), strict=True)]
