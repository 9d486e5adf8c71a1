"""One source's results, as read from its journal."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections, best_first, concatenate
from sora_det.geometry.kinds import GeometryName
from sora_det.inference.sources import Source
from sora_det.media.locations import is_address
from sora_det.media.photos import header_of
from sora_det.outputs.journal import Journal


class FrameResult(NamedTuple):
    """The objects of a video's frame.

    Attributes:
        number: the frame's place in the video, from 0.
        time: seconds since the first frame.
        track_ids: int64 `(N,)` if tracking: each object's id from 1, or -1 while it has none.
    """

    number: int
    time: float
    detections: Detections
    track_ids: np.ndarray | None
    shape: tuple[int, int]


@dataclass(frozen=True)
class SourceResult:
    """What has been found in a source so far. It holds no detections: each call reads them from the journal."""

    source: Source
    journal: Journal
    classes: tuple[str, ...]
    geometry: GeometryName = "box"

    @property
    def error(self) -> str | None:
        return self.journal.end.error if self.journal.end else None

    @property
    def searched(self) -> bool:
        """Whether all of a photo or raster has been searched. Never true of a video."""
        return not self.source.is_video and self.journal.count == self.journal.bands

    @property
    def shape(self) -> tuple[int, int]:
        """The upright picture's height and width, once it has been opened."""
        assert self.journal.begin is not None
        return self.journal.begin.height, self.journal.begin.width

    def detections(self) -> Detections:
        """The objects of a photo or raster, best first."""
        parts = [part.detections(self.classes, self.geometry) for part in self.journal.parts()]
        return best_first(concatenate(parts, self.classes, self.geometry))

    def frames(self) -> Iterator[FrameResult]:
        for part in self.journal.parts():
            assert part.frame is not None and part.time is not None and part.shape is not None
            detections = part.detections(self.classes, self.geometry)
            track_ids = None if part.track_ids is None else np.array(part.track_ids, np.int64)
            yield FrameResult(part.frame, part.time, detections, track_ids, part.shape)

    def track_labels(self) -> dict[int, int]:
        """Each track's class: the one that scored most over its frames."""
        votes: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
        for part in self.journal.parts():
            for track, label, score in zip(part.track_ids or (), part.labels, part.scores, strict=False):
                if track > 0:
                    votes[track][label] += score
        return {track: max(scores, key=scores.__getitem__) for track, scores in votes.items()}


def is_raster(source: Source) -> bool:
    """Whether a source is in a raster's format, such as TIFF. False if it cannot be read."""
    try:
        return not source.is_video and (is_address(source.location) or header_of(source.location).is_raster)
    except UserError:
        return False


def as_written(detections: Detections) -> Detections:
    """In files, a point is a box of no size at the centre of the network's box."""
    if detections.geometry != "point":
        return detections
    return replace(detections, boxes=np.tile(detections.points, 2))


@dataclass(frozen=True)
class ImageFolder:
    """The innermost folder that holds all photos and rasters of a job. Labels name images by their paths below it."""

    root: Path

    @classmethod
    def of(cls, sources: Sequence[Source], patterns: Iterable[str | Path]) -> ImageFolder:
        """`patterns` are what the user named: a folder counts even if all its images are in one subfolder."""
        files = [each.location for each in sources if not (each.is_video or is_address(each.location))]
        folders = {os.path.dirname(os.path.abspath(file)) for file in files}
        named = (os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns)
        folders |= {path for path in named if os.path.isdir(path)}
        try:
            return cls(Path(os.path.commonpath(list(folders))))
        except ValueError:  # no files, or files on several drives
            return cls(Path.cwd())

    def path_of(self, source: Source) -> str:
        """With forward slashes."""
        path = Path(os.path.abspath(source.location))
        inside = not is_address(source.location) and path.is_relative_to(self.root)
        return path.relative_to(self.root).as_posix() if inside else source.file_name
