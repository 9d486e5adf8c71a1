"""Opening any photo or raster. Training, scoring and prediction all get their pixels here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.media.bands import RGB, Bands
from sora_det.media.locations import is_address
from sora_det.media.photos import Photo, header_of
from sora_det.media.radiometry import MAX_SAMPLES, ValueRange, robust_range
from sora_det.media.reader import PixelReader, SourceInfo
from sora_det.media.side_files import file_stamps

__all__ = ["RGB", "PixelReader", "SourceInfo", "common_range", "describe", "open_pixels"]


_SAMPLED_FILES = 256


def open_pixels(
    path: str | os.PathLike[str],
    bands: Bands = RGB,
    value_range: ValueRange | None = None,
    window: Sequence[int] | None = None,
    *,
    one_pass: bool = False,
) -> PixelReader:
    """A reader of uint8 windows of a file, or of a raster at an `https` address. Nothing is decoded yet.

    Args:
        bands: what to read, in order. A source without them is refused.
        value_range: the values that become 0 and 255, for data of more than 8 bits; a `GivenRange` holds for 8 bits
            too. By default the file's own `robust_range`.
        window: left, top, width and height of the part to give.
        one_pass: the raster is read once from the top, so only its latest decoded rows are worth keeping.
    """
    location = os.fspath(path)
    header = None if is_address(location) else header_of(location)
    if header is None or header.is_raster:
        from sora_det.media.rasters import Raster

        reader: PixelReader = Raster(location, bands, value_range, one_pass=one_pass)
    else:
        reader = Photo(Path(location), header, bands, value_range)
    return reader if window is None else reader.view(*window)


def describe(path: str | os.PathLike[str]) -> SourceInfo:
    """A source's shape, bands, type and place. Only a band that is marked alpha is looked into."""
    return open_pixels(path, [1]).info


def common_range(paths: Sequence[str | os.PathLike[str]], bands: Bands = RGB) -> ValueRange | None:
    """One robust range for all the files of a training set, from a sample of them. None if they have 8 bits."""
    paths = list(dict.fromkeys(paths))
    chosen = np.random.default_rng(0).permutation(len(paths))[:_SAMPLED_FILES]
    readers = [reader for index in chosen if (reader := open_pixels(paths[index], bands)).dtype != np.uint8]
    if not readers:
        return None
    areas = np.array([reader.shape[0] * reader.shape[1] for reader in readers], np.float64)
    counts = np.ceil(areas / areas.sum() * MAX_SAMPLES * min(len(readers), 4)).astype(int)
    samples = [reader.samples(count) for reader, count in zip(readers, counts.tolist(), strict=True)]
    return robust_range(np.concatenate([each for each in samples if each.shape[1] == samples[0].shape[1]]))


def content_stamp(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Texts that change when a source, its side files or a VRT's rasters do. What cannot be read adds none."""
    if not is_address(location := os.fspath(path)):
        return tuple(file_stamps(location, *sorted(mosaic_members(location))))
    from sora_det.media.remote import remote_stamp

    with suppress(UserError):
        return (remote_stamp(location),)
    return ()


def mosaic_members(path: str | os.PathLike[str], *, whole: bool = False) -> set[str]:
    """The real paths of a VRT's rasters; with `whole`, of those that it does not crop. Any other file has none."""
    with suppress(UserError):
        if header_of(Path(path)).format == "VRT":
            from sora_det.media.raster_files import open_raster_file

            if mosaic := open_raster_file(os.fspath(path)).mosaic:
                return mosaic.whole_files if whole else mosaic.files
    return set()
