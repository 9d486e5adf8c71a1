"""Detection in video, frame by frame."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sora_det.common.background import read_ahead, until_error
from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.inference.tracking import Tracker, most_every
from sora_det.media.video import Video

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector

DecodedFrame = tuple[int, float, np.ndarray]


class Frame(NamedTuple):
    """One frame and its objects.

    Attributes:
        number: its place in the video, from 0.
        time: seconds since the first frame.
        image: uint8 `(H, W, 3)`, RGB, upright.
        track_ids: int64 `(N,)` if tracking: each object's id from 1, or -1 while it has none.
    """

    number: int
    time: float
    image: np.ndarray
    found: Detections
    track_ids: np.ndarray | None


def detect_video(detector: Detector, source: str | Path, *, track: bool = False, every: int = 1) -> Iterator[Frame]:
    """The frames of a video file or stream as they are done; every `every`-th one. `track` follows the objects."""
    if every < 1:
        raise UserError(f"every is {every}. Give a whole number above 0.")
    with Video(source) as video:
        yield from detect_frames(detector, video, track=track, every=every)


def detect_frames(
    detector: Detector, video: Video, *, track: bool, every: int, known: Iterable[Detections] = ()
) -> Generator[Frame, None, None]:
    """As `detect_video`, where `known` has the objects of the first frames from an earlier pass."""
    most = most_every(video.rate)
    if track and not most:
        raise UserError(
            f"{video.name}: has {float(1 / video.rate):.2f} s between frames, in which tracking loses objects and "
            "miscounts them. Track a recording at its full frame rate, or run predict without --track."
        )
    if track and every > most:
        raise UserError(
            f"{video.name}: --every {every} leaves {float(every / video.rate):.2f} s between frames, in which tracking "
            f"loses objects and miscounts them. Give --every {most} or less."
        )
    tracker = Tracker(float(video.rate), every) if track else None
    errors: list[UserError] = []
    with (
        closing(read_ahead(until_error(video.frames(every), errors))) as decoded,
        closing(_detect(detector, decoded, known)) as results,
    ):
        for (number, time, image), detections in results:
            yield Frame(number, time, image, detections, tracker.update(detections, image) if tracker else None)
    if errors:
        raise errors[0]


def _detect(
    detector: Detector, decoded: Iterator[DecodedFrame], known: Iterable[Detections]
) -> Generator[tuple[DecodedFrame, Detections], None, None]:
    for detections, frame in zip(known, decoded, strict=False):
        yield frame, detections
    waiting: deque[DecodedFrame] = deque()

    def images() -> Iterator[np.ndarray]:
        for frame in decoded:
            waiting.append(frame)
            yield frame[2]

    for detections in detector.stream(images(), video=True):
        yield waiting.popleft(), detections
