"""Sharing one raster between processes. Each saves its tiles' detections unmerged, and the last merges them all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sora_det.common.array_files import load_arrays, save_arrays
from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.inference.sources import Source, still_location
from sora_det.inference.tiling.grid import MAX_TILE, Window
from sora_det.media.locations import is_address
from sora_det.media.pixels import describe, mosaic_members
from sora_det.outputs.journal import digest
from sora_det.outputs.results import SourceResult, is_raster

_MIN_PIXELS = MAX_TILE**2
"""A smaller raster is seldom more than one tile."""


@dataclass(frozen=True)
class SavedTiles:
    """A file for each tile, in a folder named after the journal, and so after all that the detections depend on."""

    result: SourceResult

    @property
    def folder(self) -> Path:
        return self.result.journal.path.with_suffix(".tiles")

    def get(self, window: Window) -> Detections | None:
        if (arrays := load_arrays(self._path(window))) is None:
            return None
        boxes, scores, labels, skipped = arrays
        return Detections(boxes, scores, labels, self.result.classes, self.result.geometry, skipped=float(skipped))

    def put(self, window: Window, detections: Detections) -> None:
        save_arrays(self._path(window), detections.boxes, detections.scores, detections.labels, detections.skipped)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, window: Window) -> Path:
        return self.folder / f"{digest(window)}.npz"


def rasters_to_split(sources: Sequence[Source], processes: int) -> set[Source]:
    """The large rasters that are over half of one process's share, by the bytes of the sources.

    Others are better done whole, since the process that merges a raster also draws it alone.
    """
    if processes == 1:
        return set()
    sizes = [_size(source) for source in sources]
    least = sum(size or 0 for size in sizes) / processes / 2
    few = len(sources) < 2 * processes
    heavy = (source for source, size in zip(sources, sizes, strict=True) if (few if size is None else size > least))
    return set(filter(_is_large_raster, heavy))


def _size(source: Source) -> int | None:
    """None for an address."""
    if is_address(source.location):
        return None
    members = mosaic_members(source.location) if source.location.lower().endswith(".vrt") else ()
    with suppress(OSError):
        return sum(map(os.path.getsize, [source.location, *members]))
    return 0


def _is_large_raster(source: Source) -> bool:
    with suppress(UserError):  # the process that gets it reports that
        if is_raster(source):
            height, width = describe(still_location(source.location)).shape
            return height * width > _MIN_PIXELS
    return False
