"""Square crops around boxes, packed into JPEG sheets for the review page."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from sora_det.geometry.resize import resize
from sora_det.inference.inputs import read_window
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.windows import WindowReader

SHEET_SIDE = 4
"""In crops. A browser decodes a whole sheet to show one crop, and a JPEG for each would be mostly header."""

_CONTEXT, _MIN_SIDE, _MAX_SIDE = 1.6, 48, 4096
_BACKGROUND = 32


def cell_size(count: int) -> int:
    """The side in pixels of each of `count` crops. It is a multiple of 16, so that JPEG's blocks keep them apart."""
    return 128 if count <= 4000 else 96 if count <= 15_000 else 64


def crop_sides(boxes: np.ndarray) -> np.ndarray:
    """int `(N,)`: the side of the square, centred on each box, that its crop shows."""
    return np.clip((boxes[:, 2:] - boxes[:, :2]).max(axis=1) * _CONTEXT, _MIN_SIDE, _MAX_SIDE).astype(int)


def cut_crops(reader: WindowReader, boxes: np.ndarray, cell: int) -> np.ndarray:
    """uint8 `(N, cell, cell, 3)`. What lies outside the picture is dark."""
    sides = crop_sides(boxes)
    starts = np.rint((boxes[:, :2] + boxes[:, 2:] - sides[:, None]) / 2).astype(int)
    crops = np.empty((len(boxes), cell, cell, 3), np.uint8)
    for row in np.argsort(starts[:, 1]):  # a raster is cheapest to read from top to bottom
        (x, y), side = starts[row].tolist(), int(sides[row])
        top, left = max(y, 0), max(x, 0)
        height, width = min(y + side, reader.shape[0]) - top, min(x + side, reader.shape[1]) - left
        square = np.full((side, side, 3), _BACKGROUND, np.uint8)
        if min(height, width) > 0 and (part := reader.read(top, left, height, width)) is not None:
            square[top - y : top - y + height, left - x : left - x + width] = part
        crops[row] = resize(square, (cell, cell))
    return crops


def shrink(reader: WindowReader, shape: tuple[int, int]) -> np.ndarray | None:
    """A whole picture at `shape`, or None if all of it is nodata."""
    whole = read_window(reader, Window(0, 0, *reader.shape, shape))
    return None if whole is None else resize(whole, shape)


def sheets(crops: Iterator[np.ndarray], cell: int) -> Iterator[np.ndarray]:
    """The crops in rows of `SHEET_SIDE`, on square sheets."""
    while batch := list(islice(crops, SHEET_SIDE**2)):
        sheet = np.zeros((SHEET_SIDE**2, cell, cell, 3), np.uint8)
        sheet[: len(batch)] = batch
        yield sheet.reshape(SHEET_SIDE, SHEET_SIDE, cell, cell, 3).swapaxes(1, 2).reshape(-1, SHEET_SIDE * cell, 3)


def encode_jpeg(image: np.ndarray) -> bytes:
    import simplejpeg

    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), 80, colorsubsampling="420", fastdct=True)
