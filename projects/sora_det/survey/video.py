"""A video as a flight of photos: enough of its frames to cover the ground, and to show every track."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sora_det.common.progress import progress
from sora_det.inference.sources import Source
from sora_det.media.camera import MIN_HEIGHT, Camera
from sora_det.media.images import write_jpeg
from sora_det.media.placing import StandIns, why_unplaced
from sora_det.media.telemetry import Telemetry
from sora_det.media.terrain import LocalFrame
from sora_det.media.video import Video
from sora_det.outputs.journal import digest, stamp
from sora_det.survey.flight import View
from sora_det.survey.results import SourceBoxes

MAX_INTERVAL = 2.0
"""Seconds between the frames that are kept. Most telemetry does not tell when the camera turns."""

_STRIDE = 0.2
"""A frame is kept once the view has moved by this share of its short side."""
_TURN = 15.0


def video_views(
    source: Source, boxes: SourceBoxes, telemetry: Telemetry | None, stand_ins: StandIns, every: int, folder: Path
) -> Iterator[View]:
    """The frames that are kept, each saved under `folder`. Only every `every`-th frame has been searched.

    Where there are tracks, a box that belongs to none is a flicker or a track's first moment, and is left out.
    A video that breaks off gives the frames that it has, and then raises.
    """
    tracked = bool((boxes.tracks > 0).any())
    boxes = boxes[boxes.tracks > 0] if tracked else boxes
    boxes = boxes[np.argsort(boxes.frames, kind="stable")]
    due = _middle_frames(boxes) if tracked else {}
    shown: set[int] = set()
    last: tuple[float, Camera | None] | None = None
    folder = folder / f"{source.name}-{digest(stamp(source.location))[:6]}"
    with Video(source.location) as video:
        total = video.length and math.ceil(video.length / every)
        for number, time, image in progress(video.frames(every), source.file_name, total=total, unit="frame"):
            shape = image.shape[0], image.shape[1]
            camera = telemetry.camera_at(time, shape) if telemetry else None
            filled = camera and stand_ins.fill(camera)
            here = boxes[np.arange(*np.searchsorted(boxes.frames, [number, number + 1]))]
            placeable = not why_unplaced(filled, stand_ins, needs_heading=False)
            covers = (placeable or (len(here.frames) > 0 and not tracked)) and (
                last is None or time - last[0] >= MAX_INTERVAL or (placeable and _has_moved(last[1], filled))
            )
            if covers or not shown.issuperset(due.get(number, ())):
                last = time, filled
                shown.update(here.tracks.tolist())
                if not (path := folder / f"{number:06d}.jpg").exists():
                    write_jpeg(path, image)
                yield View(source.file_name, path, shape, camera, here.detections, number, here.tracks)


def _middle_frames(boxes: SourceBoxes) -> dict[int, list[int]]:
    """The tracks that are half over in each frame. That frame is kept unless an earlier one shows them."""
    order = np.argsort(boxes.tracks, kind="stable")
    tracks, starts, counts = np.unique(boxes.tracks[order], return_index=True, return_counts=True)
    due: dict[int, list[int]] = {}
    for track, frame in zip(tracks.tolist(), boxes.frames[order[starts + counts // 2]].tolist(), strict=True):
        due.setdefault(frame, []).append(track)
    return due


def _has_moved(before: Camera | None, now: Camera | None) -> bool:
    if not (before and before.position and now and now.position and now.focal_length):
        return True
    frame = LocalFrame(before.position.longitude, before.position.latitude)
    distance = np.hypot(*frame.to_metres(np.array([now.position.longitude, now.position.latitude])))
    span = max(now.height or 0, 10 * MIN_HEIGHT) * min(now.shape) / now.focal_length
    turns = ((a or 0) - (b or 0) for a, b in ((before.yaw, now.yaw), (before.pitch, now.pitch)))
    return distance > _STRIDE * span or any(abs((turn + 180) % 360 - 180) > _TURN for turn in turns)
