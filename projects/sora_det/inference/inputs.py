"""Whatever a `Detector` is given, as a `WindowReader` of the bands that it needs."""

from __future__ import annotations

import io
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.pipeline import ordered_map
from sora_det.inference.sources import still_location
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.arrays import ArrayReader
from sora_det.media.bands import RGB
from sora_det.media.image_headers import read_header
from sora_det.media.pixels import open_pixels
from sora_det.media.radiometry import ValueRange
from sora_det.media.reader import MAX_READ_PIXELS, PixelReader, read_resized

if TYPE_CHECKING:
    from PIL.Image import Image

ImageInput: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray | Image | WindowReader"

_BYTES = "The given bytes"


def as_reader(source: ImageInput, bands: Sequence[str] = RGB, value_range: ValueRange | None = None) -> WindowReader:
    """`bands` and `value_range` are `open_pixels`'s. A reader of the caller's own is taken as it is."""
    if isinstance(source, str | os.PathLike):
        return open_pixels(still_location(source), bands, value_range, one_pass=True).load()
    if isinstance(source, bytes | bytearray | memoryview):
        return _open_bytes(bytes(source), bands, value_range)
    # Another thread may be halfway through importing Pillow.
    if isinstance(source, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        source = _upright_pixels(cast("Image", source), bands)
    if isinstance(source, np.ndarray):
        return ArrayReader(source, bands, value_range).load()
    if isinstance(source, PixelReader):
        return _refitted(source, bands, value_range).load()
    if isinstance(source, WindowReader):
        return source
    raise UserError(
        f"A {type(source).__name__} is not an image. Give a path, an image file's bytes, an RGB NumPy array, "
        "a PIL image or a list of them."
    )


def as_readers(
    sources: Iterable[ImageInput], decoders: int, bands: Sequence[str] = RGB, value_range: ValueRange | None = None
) -> Iterator[WindowReader]:
    """Files are decoded ahead. Anything else is drawn only when asked for, since drawing may close the one before."""
    open_one = partial(as_reader, bands=bands, value_range=value_range)
    for are_files, run in groupby(sources, _is_file):
        yield from ordered_map(open_one, run, decoders) if are_files else map(open_one, run)  # noqa: B031


def read_window(reader: WindowReader, window: Window, bands: int | None = None) -> np.ndarray | None:
    """A window's pixels, or None for nodata. A very large one is read in pieces and comes already shrunk.

    `bands` is how many the reader must give.
    """
    read = partial(_read, reader, bands or len(reader.bands if isinstance(reader, PixelReader) else RGB))
    if window.height * window.width <= MAX_READ_PIXELS or window.scale >= 1:
        return read(*window[:4])
    return read_resized(read, *window[:4], window.shape)


def _is_file(source: ImageInput) -> bool:
    return isinstance(source, str | os.PathLike | bytes | PixelReader) and not isinstance(source, ArrayReader)


def _read(reader: WindowReader, bands: int, top: int, left: int, height: int, width: int) -> np.ndarray | None:
    pixels, shape = reader.read(top, left, height, width), (height, width, bands)
    if pixels is not None and (pixels.shape != shape or pixels.dtype != np.uint8):
        raise UserError(f"{type(reader).__name__}.read gave {pixels.dtype} {pixels.shape}. It must give uint8 {shape}.")
    return pixels


def _refitted(reader: PixelReader, bands: Sequence[str], value_range: ValueRange | None) -> PixelReader:
    """A reader that was opened with the defaults gets the weights' bands and range; what was chosen for it stays."""
    if reader.bands == RGB != tuple(bands):
        reader = reader.with_bands(bands)
    if len(reader.bands) != len(bands):
        raise UserError(
            f"{reader.name}: was opened with {len(reader.bands)} band(s), and the weights take {', '.join(bands)}. "
            "Give its path, or name a band for each."
        )
    return reader.with_default_range(value_range)


def _open_bytes(data: bytes, bands: Sequence[str], value_range: ValueRange | None) -> PixelReader:
    """Through a file in a folder of its own, so that bytes give just what their file would, with its GSD."""
    try:
        if read_header(io.BytesIO(data)).format == "VRT":
            raise ValueError("is a VRT, which names other files")
    except ValueError as error:
        raise UserError(f"{_BYTES} are not an image: their content {error}. Give an image file's bytes.") from error
    path = Path(tempfile.mkdtemp(prefix="sora-det-"), "image")
    remove = partial(shutil.rmtree, path.parent, ignore_errors=True)
    try:
        write_file(path, data)
        reader = open_pixels(path, bands, value_range, one_pass=True)
        reader.name = _BYTES
        reader = reader.load()
    except BaseException as error:
        remove()
        if isinstance(error, UserError):
            raise UserError(str(error).replace(str(path), _BYTES)) from None
        raise
    weakref.finalize(reader, remove)
    return reader


def _upright_pixels(image: Image, bands: Sequence[str]) -> np.ndarray:
    from PIL.ImageOps import exif_transpose

    try:
        upright = exif_transpose(image)
        plain = upright.mode[0] in "IF" or upright.mode == "RGB" or (upright.mode == "RGBA" and len(bands) > 3)
        return np.asarray(upright if plain else upright.convert("RGB"))
    except (OSError, ValueError) as error:
        name = getattr(image, "filename", "") or "A PIL image"
        raise UserError(f"{name}: cannot be decoded ({error}). Give an image that is whole and still open.") from error
