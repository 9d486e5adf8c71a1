"""Choosing the windows through which an image is seen."""

from __future__ import annotations

import math
from itertools import product
from typing import NamedTuple

from sora_det.geometry.resize import PAD_MULTIPLE, Shape, fitted_shape

MAX_TILE = 1536
"""The longest side of an automatic tile. Overlap is wasted work, so tiles are as large as modest memory allows."""
OVERLAP = 64
"""The least overlap of neighbouring tiles, in pixels of the network's input. Larger objects are stitched."""
MAX_REDUCTION = 4
"""How much coarser than the tiles the overview is, at most."""
MIN_TILE = 128


class Window(NamedTuple):
    """A part of an image, and the size at which the network sees it.

    Attributes:
        shape: its height and width as the network's input, before padding.
        overview: whether it belongs to the coarse pass that goes with the tiles.
        overlaps: how far the neighbouring window reaches in from the left, top, right and bottom; 0 without one.
    """

    top: int
    left: int
    height: int
    width: int
    shape: Shape
    overview: bool = False
    overlaps: tuple[int, int, int, int] = (0, 0, 0, 0)

    @property
    def scale(self) -> float:
        return max(self.shape) / max(self.height, self.width)


def plan_windows(
    shape: Shape, size: int, tile: str | int, tile_input: int | None = None, auto_scale: float = 1
) -> list[Window]:
    """The windows of one image, from the top down: the whole of it, or tiles and an overview for large objects.

    Args:
        size: the long side at which a whole image is seen.
        tile: "off", "auto" for tiles as large as fit, or the side of a tile in pixels of the image.
        tile_input: what such a side is resized to. By default tiles keep their resolution.
        auto_scale: what automatic tiles are resized by.
    """
    if tile == "off":
        return [Window(0, 0, *shape, fitted_shape(shape, size))]
    if isinstance(tile, int):
        side = tile_input or tile
        tiles = _grid(shape, side / tile, side, exact=True)
    else:
        side = MAX_TILE
        tiles = windows_at(shape, auto_scale, size)
    return tiles if len(tiles) == 1 else with_overview(tiles, shape, size, side)


def with_overview(tiles: list[Window], shape: Shape, size: int, side: int = MAX_TILE) -> list[Window]:
    """`tiles`, and windows of at most `side` that show the image at a long side of about `size`, if that is coarser."""
    scale = max(size / max(shape), tiles[0].scale / MAX_REDUCTION)
    if scale >= tiles[0].scale:
        return tiles
    overview = [window._replace(overview=True) for window in _grid(shape, scale, max(side, size), exact=False)]
    return sorted(tiles + overview, key=lambda window: window.top)


def windows_at(shape: Shape, zoom: float, size: int, fixed_input: Shape | None = None) -> list[Window]:
    """The windows that show an image at one zoom: the whole of it if that fits a tile or `size`, else tiles."""
    if fixed_input and round(max(shape) * zoom) > max(fixed_input):
        return _grid(shape, zoom, min(fixed_input), exact=False)
    return _grid(shape, zoom, max(MAX_TILE, size), exact=False)


def _grid(shape: Shape, scale: float, side: int, *, exact: bool) -> list[Window]:
    """Windows of one shape that cover an image. Their input's side is `side` if `exact`, else no more than needed."""
    (height, tops), (width, lefts) = (_spread(length, scale, side, exact) for length in shape)
    seen = max(1, round(height * scale)), max(1, round(width * scale))
    return [
        Window(top, left, height, width, seen, overlaps=(before, above, after, below))
        for (top, above, below), (left, before, after) in product(tops, lefts)
    ]


def _spread(length: int, scale: float, side: int, exact: bool) -> tuple[int, list[tuple[int, int, int]]]:
    """Along one axis: the windows' extent, and each one's start and overlaps with the one before and after."""
    if round(length * scale) <= side:
        return length, [(0, 0, 0)]
    overlap = min(OVERLAP, side // 4)
    count = math.ceil((length * scale - overlap) / (side - overlap))
    if not exact:
        side = min(side, math.ceil((length * scale + (count - 1) * overlap) / count / PAD_MULTIPLE) * PAD_MULTIPLE)
    extent = min(round(side / scale), length)
    starts = [round(index * (length - extent) / (count - 1)) for index in range(count)]
    overlaps = [0, *(starts[index - 1] + extent - starts[index] for index in range(1, count)), 0]
    return extent, list(zip(starts, overlaps, overlaps[1:], strict=False))
