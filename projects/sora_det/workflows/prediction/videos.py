"""Taking a video or stream through the detector and the tracker, into its journal and an annotated copy."""

from __future__ import annotations

import logging
import math
from collections import deque
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from sora_det.common.background import in_background, until_error
from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.inference.video import Frame, detect_frames
from sora_det.media.video import Video, VideoWriter
from sora_det.outputs.journal import Begin, Part
from sora_det.outputs.results import SourceResult
from sora_det.visualization.drawing import draw_detections
from sora_det.workflows.prediction.source_files import SourceFiles, drawing_name

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector

_log = logging.getLogger("sora_det")


def search_video(detector: Detector, result: SourceResult, files: SourceFiles, *, track: bool, every: int) -> None:
    """Search the frames that the journal lacks, and write the video's files. Ctrl-C is raised again after that."""
    journal, errors = result.journal, list[UserError]()
    stop, drawn = None, False
    if not (journal.end and journal.end.complete) or files.needs_drawing(result):
        try:
            video = Video(result.source.location)
        except UserError as error:
            return files.end(result, False, error)
        with video:
            stop, drawn = _search_frames(detector, result, files, video, errors, track, every), files.drawings
    unplaced = files.write(result) if journal.count else None
    files.end(result, not (errors or stop), errors[0] if errors else unplaced, drawn=drawn)
    if stop:
        raise stop


def _search_frames(
    detector: Detector,
    result: SourceResult,
    files: SourceFiles,
    video: Video,
    errors: list[UserError],
    track: bool,
    every: int,
) -> KeyboardInterrupt | None:
    """Frames that the journal has are decoded again for the tracker and the drawing, but not searched again.

    A stop is returned, not raised, once the annotated video is closed: it is how every live stream ends.
    """
    journal, name = result.journal, result.source.file_name
    stack, writer = ExitStack(), None

    def write(frame: Frame) -> None:
        nonlocal writer
        shape = frame.image.shape[0], frame.image.shape[1]
        if journal.begin is None:
            journal.add(Begin(*shape))
        if frame.number >= journal.count * every:
            part = Part.of(frame.found)
            part.frame, part.time, part.shape = frame.number, frame.time, shape
            part.track_ids = None if frame.track_ids is None else frame.track_ids.tolist()
            part.scale = None if journal.count else part.scale
            journal.add(part)
        if files.drawings:
            if writer is None:
                # Under a fixed name, what a killed job leaves is replaced by the next run, and does not pile up.
                unfinished = journal.path.with_suffix(".mp4")
                stack.callback(unfinished.replace, stack.enter_context(files.folder.writing(drawing_name(result))))
                writer = stack.enter_context(VideoWriter(unfinished, video.rate / every, shape))
            writer.write(draw_detections(frame.image, frame.found, frame.track_ids, steady=True), frame.time)

    if journal.count:
        _log.info("%s: %d frame(s) were done by an earlier run.", name, journal.count)
    known = (frame.detections for frame in result.frames())
    frames = detect_frames(detector, video, track=track, every=every, known=known)
    total = video.length and math.ceil(video.length / every)
    with stack, closing(frames), closing(in_background(write, until_error(frames, errors))) as done:
        try:
            deque(progress(done, name, total=total, unit="frame"), 0)
        except KeyboardInterrupt as stop:
            return stop
    return None
