"""The detections of a source so far, kept on disk so that a stopped job can go on.

A journal is a file of JSON lines that only grows. Its name is a hash of all that the results depend on, so results
of other weights, other options or a changed file are never found under it. Each line ends with a checksum of
the journal so far, and a damaged journal counts up to the line before the damage.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GeometryName
from sora_det.inference.sources import Source
from sora_det.media.camera import Position, read_camera
from sora_det.media.locations import identity, is_address
from sora_det.media.pixels import content_stamp

Stamp = tuple[int, int, int]


class Begin(msgspec.Struct, tag=True):
    """The size of the upright picture, and where it was taken."""

    height: int
    width: int
    gps: Position | None = None

    @classmethod
    def of(cls, source: Source, shape: tuple[int, int]) -> Begin:
        camera = None if is_address(source.location) else read_camera(source.location)
        return cls(*shape, camera.position if camera else None)


class StoredScale(msgspec.Struct, frozen=True):
    """A `SourceScale`, in the form that journals and summaries store."""

    zoom: float
    gsd: float | None
    reason: str


class Part(msgspec.Struct, tag=True, omit_defaults=True):
    """The objects of a photo, of a video's `frame`, or of one of a raster's `bands`.

    Attributes:
        boxes, angles: xyxy and None; for oriented boxes, the first four columns of their rows and the fifth.
        skipped: the share of the network's input that was skipped as empty.
    """

    boxes: list[tuple[float, float, float, float]]
    scores: list[float]
    labels: list[int]
    track_ids: list[int] | None = None
    frame: int | None = None
    time: float | None = None
    shape: tuple[int, int] | None = None
    bands: int = 1
    scale: StoredScale | None = None
    angles: list[float] | None = None
    skipped: float = 0.0

    @classmethod
    def of(cls, detections: Detections) -> Part:
        part = cls(detections.boxes[:, :4].tolist(), detections.scores.tolist(), detections.labels.tolist())
        if detections.geometry == "oriented":
            part.angles = detections.boxes[:, 4].tolist()
        if detections.skipped:
            part.skipped = round(float(detections.skipped), 4)
        if scale := detections.scale:
            part.scale = StoredScale(round(float(scale.zoom), 6), scale.gsd and float(scale.gsd), scale.reason)
        return part

    def detections(self, classes: tuple[str, ...], geometry: GeometryName = "box") -> Detections:
        boxes = np.array(self.boxes, np.float64).reshape(-1, 4)
        boxes = boxes if self.angles is None else np.column_stack([boxes, self.angles])
        return Detections(boxes, np.array(self.scores, np.float64), np.array(self.labels, np.int64), classes, geometry)


class End(msgspec.Struct, tag=True):
    """How a run left the source: whether all of it was searched, what went wrong, and which drawing it made."""

    complete: bool
    error: str | None = None
    drawing: Stamp | None = None


_DECODER = msgspec.json.Decoder(Begin | Part | End)
_ENDING = b',"crc":"%08x"}\n'
_ENDING_BYTES = len(_ENDING % 0)


class Journal:
    """One source's journal. The attributes sum it up, as of `load` and the entries added since.

    Attributes:
        begin: None until the source has been opened.
        count: its number of parts.
        bands: how many parts a picture has when it is finished.
        scale: that of the first part. The first release stored none.
        end: None unless a run ended after the latest part.
    """

    def __init__(self, folder: Path, source: Source, settings: str) -> None:
        location = source.location
        file = None if is_address(location) else (os.path.realpath(location), stamp(location))
        content = None if source.is_video else content_stamp(location)
        self.path = folder / f"{digest(settings, identity(location), file, content)}.jsonl"
        self._forget()

    def load(self) -> Journal:
        self._forget()
        for entry, line in self._entries():
            self._note(entry, line)
        return self

    def add(self, *entries: Begin | Part | End) -> None:
        """Append, after cutting off any line that a killed job left unfinished."""
        lines, crc = [], self._crc
        for entry in entries:
            start = msgspec.json.encode(entry)[:-1]
            lines.append(start + _ENDING % zlib.crc32(start, crc))
            crc = zlib.crc32(lines[-1], crc)
        try:
            with self.path.open("ab") as file:
                file.truncate(self._size)
                file.writelines(lines)
        except OSError as error:
            raise UserError(f"{self.path}: cannot be written ({error.strerror}). Free some space.") from error
        for entry, line in zip(entries, lines, strict=True):
            self._note(entry, line)

    def start_again(self) -> None:
        self.path.unlink(missing_ok=True)
        self._forget()

    def parts(self) -> Iterator[Part]:
        return (entry for entry, _ in self._entries() if isinstance(entry, Part))

    def _entries(self) -> Iterator[tuple[Begin | Part | End, bytes]]:
        """The first release wrote no checksums, so lines may lack one until a line has one."""
        crc, checked = 0, False
        with (
            suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError, RecursionError),
            self.path.open("rb") as file,
        ):
            for line in file:
                start, ending = line[:-_ENDING_BYTES], line[-_ENDING_BYTES:]
                checked |= b'"crc":' in ending
                if not (ending == _ENDING % zlib.crc32(start, crc) if checked else line.endswith(b"\n")):
                    return
                yield _DECODER.decode(line), line
                crc = zlib.crc32(line, crc)

    def _forget(self) -> None:
        self.begin: Begin | None = None
        self.end: End | None = None
        self.count = self._size = self._crc = 0
        self.bands: int | None = None
        self.scale: StoredScale | None = None

    def _note(self, entry: Begin | Part | End, line: bytes) -> None:
        self._size, self._crc = self._size + len(line), zlib.crc32(line, self._crc)
        if isinstance(entry, Begin):
            self.begin = entry
        elif isinstance(entry, Part):
            self.count, self.bands, self.end = self.count + 1, entry.bands, None
            self.scale = self.scale or entry.scale
        else:
            self.end = entry


def stamp(path: str | Path) -> Stamp | None:
    """Changes whenever the file does; the time of its last change of status cannot be set back as the other can."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
