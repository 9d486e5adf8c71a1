"""Feature maps in 8 bits, which pass through a network's own `forward` in place of tensors.

Joining, slicing, pooling, enlarging and adding stay in 8 bits. Any other operation gets the map as a float32 tensor,
so every network computes what it did before, however little of it is quantised.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

LEVELS = 255
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"swish": F.silu, "relu": F.relu, "hardswish": F.hardswish}
"""Those that a convolution's kernel can apply, under oneDNN's names."""


class Grid(NamedTuple):
    """A code from 0 to 255 stands for `(code - zero) * step`."""

    step: float
    zero: float

    @classmethod
    def over(cls, low: float, high: float) -> Grid:
        """The finest grid that spans these values and has a code for 0, which padding needs."""
        low, high = min(low, 0), max(high, 0)
        step = max(high - low, 1e-6) / LEVELS
        return cls(step, round(-low / step))


class Part(NamedTuple):
    """Some channels of a map: uint8 `(B, H, W, C)` codes, which may be a view, and their grid."""

    codes: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, values: Tensor, grid: Grid) -> Part:
        codes = (values.permute(0, 2, 3, 1) / grid.step).add_(grid.zero + 0.5).clamp_(0, LEVELS)
        return cls(codes.to(torch.uint8).numpy(), grid)


class Grids(Protocol):
    def grid(self, name: str, values: Callable[[], Tensor]) -> Grid | None:
        """The grid of the map of this name; None leaves it in float. Only calibration looks at the values."""


class Int8Map:
    """Stands for a float32 `(B, C, H, W)` tensor. Its parts lie side by side, so joining and slicing copy nothing.

    Attributes:
        origin: the name of the layer that made it, or its first part. A sum is named after those of its terms.
    """

    dtype, device, ndim, is_cpu, is_cuda, requires_grad = torch.float32, torch.device("cpu"), 4, True, False, False

    def __init__(self, parts: Sequence[Part], origin: str, grids: Grids) -> None:
        self._parts: Sequence[Part] | None = parts
        self.origin, self.grids = origin, grids
        batch, height, width, _ = parts[0].codes.shape
        self.shape = torch.Size((batch, sum(part.codes.shape[3] for part in parts), height, width))

    def parts(self) -> Sequence[Part] | None:
        """None for a map without a grid."""
        return self._parts

    def float(self) -> Tensor:
        return _values(self._parts or ()).permute(0, 3, 1, 2)

    def contiguous(self, memory_format: object = None) -> Int8Map:
        return self

    def chunk(self, chunks: int, dim: int = 0) -> Sequence[Any]:
        if dim != 1 or self.parts() is None:
            return self.float().chunk(chunks, dim)
        width = -(-self.shape[1] // chunks)
        return [self[:, start : start + width] for start in range(0, self.shape[1], width)]

    def __getitem__(self, index: Any) -> Any:
        slices = (
            (*index, *[slice(None)] * (4 - len(index))) if isinstance(index, tuple) else (index, *[slice(None)] * 3)
        )
        if len(slices) == 4 and all(isinstance(each, slice) for each in slices) and (parts := self.parts()):
            batch, channels, rows, columns = slices
            start, stop, step = channels.indices(self.shape[1])
            if step == 1 and start < stop:
                return self.like([Part(codes[batch, rows, columns], grid) for codes, grid in _cut(parts, start, stop)])
        return self.float()[index]

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Int8Map) and other.shape == self.shape:
            return Deferred(partial(_add, self, other), self.shape, f"{self.origin}+{other.origin}", self)
        return self.float() + other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.float(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (own := _OPERATIONS.get(function)) and (result := own(*args, **(kwargs or {}))) is not None:
            return result
        args, kwargs = tree_map_only(Int8Map, lambda x: x.float(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def like(self, parts: Sequence[Part]) -> Int8Map:
        return Int8Map(parts, self.origin, self.grids)


def _in_float(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.float(), name)(*others)


for _name in ("radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "neg", "lt", "le", "gt", "ge"):
    setattr(Int8Map, f"__{_name}__", _in_float(f"__{_name}__"))

Evaluate = Callable[[str, Grid | None], np.ndarray | Tensor]
"""From an activation and the output's grid to uint8 `(B, H, W, C)` codes, or to a float32 `(B, C, H, W)` tensor."""


class Deferred(Int8Map):
    """The output of a convolution or a sum, computed when it is first read.

    By then the activation that follows is known, and whether codes or floats are wanted, so one kernel does it all.
    """

    def __init__(self, evaluate: Evaluate, shape: torch.Size, name: str, source: Any, activation: str = "none") -> None:
        """`source` gives the `origin` and the `grids`."""
        self._evaluate: Evaluate | None = evaluate
        self._parts = None
        self._values: Tensor | None = None
        self._name, self._activation = name, activation
        self.shape, self.origin, self.grids = shape, source.origin, source.grids

    def activated(self, activation: str, in_place: bool) -> Deferred | None:
        """None if it is too late for that."""
        if self._evaluate is None or self._activation != "none":
            return None
        result = self if in_place else copy.copy(self)
        result._activation = activation
        return result

    def parts(self) -> Sequence[Part] | None:
        if self._parts is None and (grid := self.grids.grid(f"{self._name}.{self._activation}", self.float)):
            result = self._take(grid) if self._values is None else self._values
            self._parts = [Part(result, grid) if isinstance(result, np.ndarray) else Part.of(result, grid)]
        return self._parts

    def float(self) -> Tensor:
        if self._evaluate is not None:
            self._values = self._take(None)
        return super().float() if self._values is None else self._values

    def _take(self, grid: Grid | None) -> Any:
        """Evaluating once lets the inputs go."""
        assert self._evaluate is not None
        evaluate, self._evaluate = self._evaluate, None
        return evaluate(self._activation, grid)


def parts_of(x: object) -> Sequence[Part] | None:
    return x.parts() if isinstance(x, Int8Map) else None


def joined_codes(parts: Sequence[Part], padding: Sequence[int] = (0, 0), fill: Any = 0) -> np.ndarray:
    """The parts as one contiguous array, with so many rows and columns of `fill` on each side."""
    if len(parts) == 1 and not any(padding):
        return np.ascontiguousarray(parts[0].codes)
    (batch, height, width, _), (top, left) = parts[0].codes.shape, padding
    channels = sum([codes.shape[3] for codes, _ in parts])
    joined, start = np.empty((batch, height + 2 * top, width + 2 * left, channels), np.uint8), 0
    if top or left:
        joined[:, :top] = joined[:, top + height :] = joined[:, :, :left] = joined[:, :, left + width :] = fill
    for codes, _ in parts:
        joined[:, top : top + height, left : left + width, start : start + codes.shape[3]] = codes
        start += codes.shape[3]
    return joined


def _values(parts: Sequence[Part]) -> Tensor:
    values = [torch.from_numpy(codes).float().sub_(grid.zero).mul_(grid.step) for codes, grid in parts]
    return values[0] if len(values) == 1 else torch.cat(values, -1)


def _spans(parts: Sequence[Part]) -> Iterator[tuple[int, int]]:
    return pairwise(accumulate((part.codes.shape[3] for part in parts), initial=0))


def _cut(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """The channels from `start` to `stop`."""
    return [
        Part(codes[..., max(start - first, 0) : stop - first], grid)
        for (codes, grid), (first, last) in zip(parts, _spans(parts), strict=True)
        if first < stop and start < last
    ]


def _add(a: Int8Map, b: Int8Map, activation: str, grid: Grid | None) -> np.ndarray | Tensor:
    first, second = a.parts(), b.parts()
    # On a grid that starts at 0, clipping the codes is the ReLU.
    if not (first and second and grid and (activation == "none" or (activation == "relu" and grid.zero == 0))):
        total = a.float() + b.float()
        return total if activation == "none" else ACTIVATIONS[activation](total, inplace=True)
    if len(first) + len(second) > 2:
        spans = list(pairwise(sorted({0, *(stop for parts in (first, second) for _, stop in _spans(parts))})))
        first, second = ([_cut(parts, *span)[0] for span in spans] for parts in (first, second))
    sums = []
    for x, y in zip(first, second, strict=True):
        gains = x.grid.step / grid.step, y.grid.step / grid.step
        offset = grid.zero - gains[0] * x.grid.zero - gains[1] * y.grid.zero
        rows = cv2.addWeighted(x.codes.reshape(1, -1), gains[0], y.codes.reshape(1, -1), gains[1], offset)
        sums.append(Part(rows.reshape(x.codes.shape), grid))
    return joined_codes(sums)


def _activate(activation: str, x: Int8Map, inplace: bool = False) -> Int8Map | None:
    return x.activated(activation, inplace) if isinstance(x, Deferred) else None


def _concatenate(maps: Sequence[Any], dim: int = 0, **others: Any) -> Int8Map | None:
    alike = len({(x.shape[0], *x.shape[2:]) for x in maps}) == 1
    if others or dim != 1 or not alike or not all(map(parts_of, maps)):
        return None
    return maps[0].like([part for x in maps for part in x.parts()])


def _interpolate(x: Int8Map, scale_factor: Any = None, mode: str = "nearest", **others: Any) -> Int8Map | None:
    whole = isinstance(scale_factor, int | float) and scale_factor >= 1 and scale_factor % 1 == 0
    if not whole or mode != "nearest" or any(others.values()) or not (parts := x.parts()):
        return None
    return x.like(
        [Part(codes.repeat(int(scale_factor), 2).repeat(int(scale_factor), 1), grid) for codes, grid in parts]
    )


def _max_pool(
    x: Int8Map, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **others: Any
) -> Int8Map | None:
    settings = kernel_size, stride or kernel_size, padding
    if not all(isinstance(each, int) for each in settings) or dilation != 1 or any(others.values()):
        return None
    if not (parts := x.parts()):
        return None
    side, step, _ = settings
    pooled = []
    for part in parts:  # no code is below the padding's 0
        codes = joined_codes([part], (padding, padding))
        height, width = (length - side + 1 for length in codes.shape[1:3])
        codes = reduce(np.maximum, (codes[:, top : top + height : step] for top in range(side)))
        codes = reduce(np.maximum, (codes[:, :, left : left + width : step] for left in range(side)))
        pooled.append(Part(codes, part.grid))
    return x.like(pooled)


def _blur(x: Int8Map, *settings: Any, **others: Any) -> Int8Map | None:
    """The 2 x 2 average at stride 1 of `AConv` and `ADown`."""
    if settings != (2, 1) or others or not (parts := x.parts()):
        return None
    blurred = []
    for codes, grid in parts:
        batch, height, width, channels = codes.shape
        rows, out = codes.reshape(batch, height, -1), np.empty((batch, height - 1, (width - 1) * channels), np.uint8)
        for image, result in zip(rows, out, strict=True):
            sums = cv2.add(image[:-1], image[1:], dtype=cv2.CV_16U)
            cv2.addWeighted(sums[:, :-channels], 0.25, sums[:, channels:], 0.25, 0, result, cv2.CV_8U)
        blurred.append(Part(out.reshape(batch, height - 1, width - 1, channels), grid))
    return x.like(blurred)


_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **{function: partial(_activate, name) for name, function in ACTIVATIONS.items()},
    torch.cat: _concatenate,
    F.interpolate: _interpolate,
    F.max_pool2d: _max_pool,
    F.avg_pool2d: _blur,
}
