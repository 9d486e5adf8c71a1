"""Taking sources through the detector to their own result files. Decoding, detection and writing overlap."""

from __future__ import annotations

import logging
import math
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sora_det.common.background import in_background, until_error
from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.evaluation.results import visdrone_text
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import fitted_shape, rescale_boxes, resize
from sora_det.inference.gps import gps_position
from sora_det.inference.sources import Source, open_source, tiff_orientation
from sora_det.media.images import DRAWING_MARK, write_jpeg
from sora_det.media.locations import printable, public_name
from sora_det.outputs import writers
from sora_det.outputs.journal import Begin, End, Journal, Part, stamp
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.visualization.drawing import draw_detections

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector
    from sora_det.inference.video import Frame
    from sora_det.media.rasters import Raster
    from sora_det.media.video import Video

MAX_DRAWING_SIDE = 8192
_WORKERS = min(max((os.cpu_count() or 1) // 2, 1), 6)
_log = logging.getLogger("sora_det")


class Task(NamedTuple):
    source: Source
    journal: Journal

    @property
    def drawing(self) -> str:
        return f"{self.source.name}{DRAWING_MARK}.{'mp4' if self.source.is_video else 'jpg'}"


@dataclass(frozen=True)
class Job:
    """A source that cannot be read is noted in its journal, and the rest go on. Failing to write ends the job.

    Attributes:
        announce: whether to log each source's error as it happens.
    """

    detector: Detector
    folder: ResultsFolder
    formats: Sequence[str]
    drawings: bool
    bands: Sequence[int] | None
    track: bool
    every: int
    announce: bool

    def run(self, tasks: Sequence[Task]) -> None:
        """Photos first, in one stream of batches; then large rasters and videos, one at a time."""
        for source, journal in tasks:
            journal.load()
            if source.is_stream:  # what it sends now is new
                if journal.count:
                    self.folder.set_aside(journal.path)
                journal.start_again()
        stills = [task for task in tasks if not task.source.is_video]
        done = [task for task in stills if task.journal.count == task.journal.bands]
        rest = [task for task in stills if task.journal.count != task.journal.bands]
        if done:
            _log.info("%d of %d picture(s) were done by an earlier run.", len(done), len(stills))
        deque(progress(in_background(self._write_still, done, _WORKERS), "writing", total=len(done)), 0)
        large: list[tuple[Task, Raster]] = []
        detections = self._detect_photos(rest, large)
        with (
            closing(detections),
            closing(in_background(lambda each: self._write_still(*each), detections, _WORKERS)) as written,
        ):
            deque(progress(written, "detecting", total=len(rest)), 0)
        while large:
            self._scan(*large.pop(0))
        for task in tasks:
            if task.source.is_video:
                self._detect_video(task)

    def _detect_photos(
        self, tasks: Sequence[Task], large: list[tuple[Task, Raster]]
    ) -> Generator[tuple[Task, np.ndarray | Raster], None, None]:
        """Rasters too large to read at once are put in `large` instead."""
        waiting: deque[tuple[Task, np.ndarray | Raster]] = deque()

        def pictures() -> Iterator[np.ndarray | Raster]:
            for task, picture in zip(tasks, in_background(self._open, tasks, _WORKERS), strict=True):
                if isinstance(picture, np.ndarray) or (picture is not None and picture.small):
                    waiting.append((task, picture))
                    yield picture
                elif picture is not None:
                    large.append((task, picture))

        for detections in self.detector.stream(pictures()):
            waiting[0][0].journal.add(Part.of(detections))
            yield waiting.popleft()

    def _open(self, task: Task) -> np.ndarray | Raster | None:
        try:
            picture = open_source(task.source.location, self.bands)
            if not isinstance(picture, np.ndarray) and picture.small:
                picture.read(0, 0, 1, 1)  # decodes it all, here, where an error ends only this source
        except UserError as error:
            self._end(task, False, error)
            return None
        if task.journal.begin is None:
            task.journal.add(Begin(picture.shape[0], picture.shape[1], gps_position(task.source.location)))
        return picture

    def _scan(self, task: Task, raster: Raster) -> None:
        journal, errors = task.journal, list[UserError]()
        if journal.count:
            _log.info("%s: going on after band %d of %d.", task.source.file_name, journal.count, journal.bands)
        with progress(None, task.source.file_name, unit="band") as bar:
            bar.n = bar.last_print_n = bar.initial = journal.count
            for band in until_error(self.detector.scan(raster, journal.count), errors):
                part = Part.of(band.found)
                part.bands = bar.total = band.total
                journal.add(part)
                bar.update()
        if errors:
            self._end(task, False, errors[0])
        else:
            self._write_still(task, raster)

    def _write_still(self, task: Task, picture: np.ndarray | Raster | None = None) -> None:
        source, journal = task
        assert journal.begin is not None
        detections = writers.whole_picture(journal, self.detector.classes)
        if "yolo" in self.formats:
            shape = journal.begin.height, journal.begin.width
            self.folder.write(f"yolo/{source.name}.txt", [writers.yolo_text(detections, shape)])
        if "visdrone" in self.formats:
            self.folder.write(f"visdrone/{source.name}.txt", [visdrone_text(detections).encode()])
        error = self._write_geojson(source, detections)
        if not self._needs_drawing(task):
            return self._end(task, True, error)
        try:
            drawing = _draw(open_source(source.location, self.bands) if picture is None else picture, detections)
        except UserError as unreadable:
            return self._end(task, True, unreadable)
        with self.folder.writing(task.drawing) as scratch:
            write_jpeg(scratch, drawing)
        self._end(task, True, error, drawn=True)

    def _write_geojson(self, source: Source, detections: Detections) -> UserError | None:
        """The source's error, if it has no place on a map."""
        if "geojson" not in self.formats:
            return None
        try:
            raster = mapped_raster(source)
        except UserError as error:
            return error
        self.folder.write(f"{source.name}.geojson", writers.geojson_text(detections, raster))
        return None

    def _detect_video(self, task: Task) -> None:
        from sora_det.media.video import Video

        source, journal = task
        errors: list[UserError] = []
        stop, drawn = None, False
        if not (journal.end and journal.end.complete) or self._needs_drawing(task):
            try:
                video = Video(source.location)
            except UserError as error:
                return self._end(task, False, error)
            with video:
                stop, drawn = self._detect_frames(task, video, errors), self.drawings
        if "yolo" in self.formats:
            for part in journal.parts():
                assert part.shape is not None
                text = writers.yolo_text(part.detections(self.detector.classes), part.shape)
                self.folder.write(f"yolo/{source.name}/{part.frame:06d}.txt", [text])
        if "visdrone" in self.formats and journal.count:
            rows = writers.visdrone_video_text(journal, self.detector.classes)
            self.folder.write(f"visdrone/{source.name}.txt", rows)
        unmapped = self._write_geojson(source, Detections.empty(self.detector.classes))
        self._end(task, not (errors or stop), errors[0] if errors else unmapped, drawn=drawn)
        if stop:
            raise stop

    def _detect_frames(self, task: Task, video: Video, errors: list[UserError]) -> KeyboardInterrupt | None:
        """Frames that the journal has are decoded again for the tracker and the drawing, but not searched again.

        A stop is returned, not raised, once the annotated video is closed: it is how every live stream ends.
        """
        from sora_det.inference.video import detect_frames
        from sora_det.media.video import VideoWriter

        journal = task.journal
        files, writer = ExitStack(), None

        def write(frame: Frame) -> None:
            nonlocal writer
            shape = frame.image.shape[0], frame.image.shape[1]
            if journal.begin is None:
                journal.add(Begin(*shape))
            if frame.number >= journal.count * self.every:
                part = Part.of(frame.found)
                part.frame, part.time, part.shape = frame.number, frame.time, shape
                part.track_ids = None if frame.track_ids is None else frame.track_ids.tolist()
                journal.add(part)
            if self.drawings:
                if writer is None:
                    # Under a fixed name, what a killed job leaves is replaced by the next run, and does not pile up.
                    unfinished = journal.path.with_suffix(".mp4")
                    files.callback(unfinished.replace, files.enter_context(self.folder.writing(task.drawing)))
                    writer = files.enter_context(VideoWriter(unfinished, video.rate / self.every, shape))
                writer.write(draw_detections(frame.image, frame.found, frame.track_ids, steady=True), frame.time)

        if journal.count:
            _log.info("%s: %d frame(s) were done by an earlier run.", task.source.file_name, journal.count)
        known = (part.detections(self.detector.classes) for part in journal.parts())
        frames = detect_frames(self.detector, video, track=self.track, every=self.every, known=known)
        total = video.length and math.ceil(video.length / self.every)
        with files, closing(frames), closing(in_background(write, until_error(frames, errors))) as done:
            try:
                deque(progress(done, task.source.file_name, total=total, unit="frame"), 0)
            except KeyboardInterrupt as stop:
                return stop
        return None

    def _needs_drawing(self, task: Task) -> bool:
        """The file of that name may since have been removed, or replaced by a run with other options."""
        made = task.journal.end and task.journal.end.drawing
        return self.drawings and not (made and made == stamp(self.folder.path / task.drawing))

    def _end(self, task: Task, complete: bool, error: UserError | None, *, drawn: bool = False) -> None:
        before = task.journal.end
        drawing = stamp(self.folder.path / task.drawing) if drawn else before.drawing if before else None
        end = End(complete, printable(str(error)) if error else None, drawing)
        if end != before:
            task.journal.add(end)
        if end.error and self.announce:
            _log.error("%s", end.error)


def mapped_raster(source: Source) -> Raster:
    """The source as a raster that GeoJSON can be written for."""
    if source.is_video or tiff_orientation(source.location) is None:
        raise UserError(
            f"{public_name(source.location)}: is not a GeoTIFF, so its boxes have no place on a map. "
            "Leave out --format geojson; a photo's GPS position is in its other results."
        )
    from sora_det.inference.geo import check_georeference
    from sora_det.media.rasters import Raster

    raster = Raster(source.location)
    check_georeference(raster)
    return raster


def _draw(picture: np.ndarray | Raster, detections: Detections) -> np.ndarray:
    shape = picture.shape[0], picture.shape[1]
    if isinstance(picture, np.ndarray):
        image = resize(picture, fitted_shape(shape, min(max(shape), MAX_DRAWING_SIDE)))
    else:
        image = picture.overview(MAX_DRAWING_SIDE)
    boxes = rescale_boxes(detections.boxes, shape, (image.shape[0], image.shape[1]))
    return draw_detections(image, replace(detections, boxes=boxes))
