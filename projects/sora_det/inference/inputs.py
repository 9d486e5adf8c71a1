"""Whatever a `Detector` is given, as a `WindowReader`; and reading a window of any size in bounded memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.pipeline import ordered_map
from sora_det.geometry.resize import resize
from sora_det.inference.sources import open_source
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.images import to_rgb8, value_range

if TYPE_CHECKING:
    from PIL.Image import Image

ImageInput: TypeAlias = "str | os.PathLike[str] | np.ndarray | Image | WindowReader"

MAX_READ_PIXELS = 25_000_000
_PIECE = 2048


class ArrayReader:
    """An array's windows, as copies: its owner may refill it while they wait their turn."""

    def __init__(self, pixels: np.ndarray) -> None:
        bands = pixels.shape[2] if pixels.ndim == 3 else 1
        if pixels.ndim not in (2, 3) or bands > 4 or not pixels.size or pixels.dtype.kind not in "uif":
            raise UserError(
                f"An array of shape {pixels.shape} and type {pixels.dtype} is not an image. Give numbers as (H, W), "
                "(H, W, 3) in RGB order or (H, W, 4), and several images as a list."
            )
        self.shape = pixels.shape[0], pixels.shape[1]
        self._pixels = pixels
        self._range = value_range(pixels, pixels[..., -1] if bands in (2, 4) else None)

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        return to_rgb8(self._pixels[top : top + height, left : left + width].copy(), self._range)


def as_reader(source: ImageInput) -> WindowReader:
    if isinstance(source, str | os.PathLike):
        source = open_source(Path(source))
    if isinstance(source, np.ndarray):
        return ArrayReader(source)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return ArrayReader(_upright_pixels(source))
    if isinstance(source, WindowReader):
        return source
    raise UserError(
        f"A {type(source).__name__} is not an image. Give a path, an RGB NumPy array, a PIL image or a list of them."
    )


def as_readers(sources: Iterable[ImageInput], decoders: int) -> Iterator[WindowReader]:
    """Files are decoded ahead. Anything else is drawn only when asked for, since drawing may close the one before."""
    for are_files, run in groupby(sources, lambda source: isinstance(source, str | os.PathLike)):
        yield from ordered_map(as_reader, run, decoders) if are_files else map(as_reader, run)  # noqa: B031


def read_window(reader: WindowReader, window: Window) -> np.ndarray | None:
    """A window's pixels, or None for nodata. A very large one is read in pieces and comes already shrunk."""
    if window.height * window.width <= MAX_READ_PIXELS or window.scale >= 1:
        return _read(reader, *window[:4])
    shrunk = None
    spans = (_pieces(*axis) for axis in zip(window[:2], window[2:4], window.shape, strict=True))
    for (top, height, rows), (left, width, columns) in product(*spans):
        if (piece := _read(reader, top, left, height, width)) is not None:
            shrunk = np.zeros((*window.shape, 3), np.uint8) if shrunk is None else shrunk
            shrunk[rows, columns] = resize(piece, shrunk[rows, columns].shape[:2])
    return shrunk


def _pieces(start: int, length: int, outputs: int) -> list[tuple[int, int, slice]]:
    """Along one axis: each piece's start and length, and the outputs that it fills."""
    cuts = [*range(0, outputs, max(1, _PIECE * outputs // length)), outputs]
    edges = [round(cut * length / outputs) for cut in cuts]
    return [(start + a, b - a, slice(*pair)) for (a, b), pair in zip(pairwise(edges), pairwise(cuts), strict=True)]


def _read(reader: WindowReader, top: int, left: int, height: int, width: int) -> np.ndarray | None:
    pixels = reader.read(top, left, height, width)
    if pixels is not None and (pixels.shape != (height, width, 3) or pixels.dtype != np.uint8):
        raise UserError(
            f"{type(reader).__name__}.read gave {pixels.dtype} {pixels.shape}. It must give uint8 {(height, width, 3)}."
        )
    return pixels


def _upright_pixels(image: Image) -> np.ndarray:
    from PIL.ImageOps import exif_transpose

    try:
        upright = exif_transpose(image)
        return np.asarray(upright if upright.mode[0] in "IF" or upright.mode == "RGB" else upright.convert("RGB"))
    except (OSError, ValueError) as error:
        name = getattr(image, "filename", "") or "A PIL image"
        raise UserError(f"{name}: cannot be decoded ({error}). Give an image that is whole and still open.") from error
