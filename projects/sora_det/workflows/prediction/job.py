"""Taking sources through the detector into their journals. Decoding, detection and writing overlap."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from sora_det.common.background import in_background, until_error
from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.geometry.detections import Detections
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.windows import WindowReader
from sora_det.media.pixels import PixelReader
from sora_det.outputs.journal import Begin, Part
from sora_det.outputs.results import SourceResult
from sora_det.workflows.prediction.ranks import Share
from sora_det.workflows.prediction.source_files import SourceFiles
from sora_det.workflows.prediction.stills import Stills
from sora_det.workflows.prediction.tiles import SavedTiles

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector
    from sora_det.outputs.regions import AreaReader

_WORKERS = min(max((os.cpu_count() or 1) // 2, 1), 6)
_RUNS_OF_TILES = 4
"""A process takes so many runs of a raster's tiles. More even out its empty parts; fewer decode less of it twice."""
_log = logging.getLogger("sora_det")


class _Opened(NamedTuple):
    result: SourceResult
    reader: PixelReader
    in_area: AreaReader | None

    @property
    def searched(self) -> WindowReader:
        return self.in_area or self.reader

    def part(self, detections: Detections) -> Part:
        return Part.of(self.in_area.keep(detections) if self.in_area else detections)


@dataclass(frozen=True)
class Job:
    """A source that cannot be read is noted in its journal, and the rest go on. Failing to write ends the job.

    Attributes:
        capped: the detector keeps only an image's best boxes, so a large raster cannot be saved band by band.
    """

    detector: Detector
    stills: Stills
    files: SourceFiles
    track: bool
    every: int
    capped: bool

    def run(self, results: Sequence[SourceResult]) -> None:
        """Photos first, in one stream of batches; then large rasters and videos, one at a time."""
        for result in results:
            journal = result.journal.load()
            if result.source.is_stream:  # what it sends now is new
                if journal.count:
                    self.files.folder.set_aside(journal.path)
                journal.start_again()
        stills = [result for result in results if not result.source.is_video]
        done, rest = ([result for result in stills if result.searched == state] for state in (True, False))
        if done:
            _log.info("%d of %d picture(s) were done by an earlier run.", len(done), len(stills))
        deque(progress(in_background(self.files.finish_still, done, _WORKERS), "writing", total=len(done)), 0)
        large: list[_Opened] = []
        with (
            closing(self._detect_small(rest, large)) as detected,
            closing(in_background(self._finish, detected, _WORKERS)) as written,
        ):
            deque(progress(written, "detecting", total=len(rest)), 0)
        while large:
            self._detect_large(large.pop(0))
        for result in results:
            if result.source.is_video:
                from sora_det.workflows.prediction.videos import search_video

                search_video(self.detector, result, self.files, track=self.track, every=self.every)

    def search_tiles(self, result: SourceResult, share: Share) -> None:
        """Save this process's tiles of a raster, for `run` to merge. That also reports what cannot be read."""
        result.journal.load()
        if result.searched:
            return
        tiles, bar = SavedTiles(result), progress(None, result.source.file_name, unit="tile")

        def choose(windows: list[Window]) -> list[Window]:
            missing = [window for window in share.runs_of(windows, _RUNS_OF_TILES) if tiles.get(window) is None]
            bar.total = len(missing)
            return missing

        def searched() -> Iterator[tuple[Window, Detections]]:
            reader = self._opened(result).searched
            yield from self.detector.search_windows(reader, choose, result.journal.count)

        with bar:
            for window, detections in until_error(searched(), []):
                tiles.put(window, detections)
                bar.update()

    def _detect_small(self, results: Sequence[SourceResult], large: list[_Opened]) -> Generator[_Opened, None, None]:
        """Rasters that are too large to read at once, or have saved tiles, are put in `large` instead."""
        waiting: deque[_Opened] = deque()

        def readers() -> Iterator[WindowReader]:
            for opened in filter(None, in_background(self._open, results, _WORKERS)):
                if opened.reader.small and not SavedTiles(opened.result).folder.exists():
                    waiting.append(opened)
                    yield opened.searched
                else:
                    large.append(opened)

        for detections in self.detector.stream(readers()):
            waiting[0].result.journal.add(waiting[0].part(detections))
            yield waiting.popleft()

    def _opened(self, result: SourceResult) -> _Opened:
        reader = self.stills.open(result.source)
        return _Opened(result, reader, self.stills.area.reader(reader) if self.stills.area else None)

    def _open(self, result: SourceResult) -> _Opened | None:
        try:
            opened = self._opened(result)
        except UserError as error:
            self.files.end(result, False, error)
            return None
        if result.journal.begin is None:
            result.journal.add(Begin.of(result.source, opened.reader.shape))
        return opened

    def _detect_large(self, opened: _Opened) -> None:
        errors: list[UserError] = []
        for part in until_error(self._parts(opened), errors):
            opened.result.journal.add(part)
        if errors:
            self.files.end(opened.result, False, errors[0])
        else:
            SavedTiles(opened.result).remove()
            self._finish(opened)

    def _parts(self, opened: _Opened) -> Iterator[Part]:
        journal, name = opened.result.journal, opened.result.source.file_name
        detector = self.detector.with_windows(SavedTiles(opened.result).get)
        if self.capped or opened.reader.small:
            yield opened.part(detector(opened.searched))
            return
        if journal.count:
            _log.info("%s: going on after band %d of %d.", name, journal.count, journal.bands)
        with progress(None, name, unit="band") as bar:
            bar.n = bar.last_print_n = bar.initial = journal.count
            for band in detector.scan(opened.searched, journal.count):
                part = opened.part(band.found)
                part.bands = bar.total = band.total
                yield part
                bar.update()

    def _finish(self, opened: _Opened) -> None:
        self.files.finish_still(opened.result, opened.reader)
