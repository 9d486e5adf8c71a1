"""Ids that follow objects through a video: BoT-SORT, from the `trackers` package, set up for a moving camera."""

from __future__ import annotations

import math
from fractions import Fraction
from importlib.util import find_spec

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GEOMETRIES

NO_TRACK = -1
_SAME_OBJECT_IOU = 0.5
_MEMORY_SECONDS = 2
_MOTION_SIDE = 480
_CONFIRMING_FRAMES = 3
MAX_GAP_SECONDS = 0.1
"""Between the frames that a tracker is given. At twice this, a fast pan already loses a sixth of its objects."""


def most_every(rate: float | Fraction) -> int:
    """The largest step between frames at which a video of `rate` frames per second can be tracked; 0 if at none."""
    return round(float(rate) * MAX_GAP_SECONDS)


def check_tracker() -> None:
    """Raise unless the tracker is installed."""
    if find_spec("trackers") is None:
        raise UserError("Tracking needs the `trackers` package. Install it with: pip install 'trackers>=2.6,<3'")


class Tracker:
    """Give it every `every`-th frame of a video of `rate` frames per second, in turn."""

    def __init__(self, rate: float, every: int = 1) -> None:
        check_tracker()
        from trackers import BoTSORTTracker

        from sora_det.inference.track_similarity import TrackSimilarity

        self._similarity = TrackSimilarity()
        self._tracker = BoTSORTTracker(
            lost_track_buffer=_MEMORY_SECONDS * 30,
            frame_rate=rate / every,
            # Small objects score low. The detector's threshold has already decided what counts.
            track_activation_threshold=0,
            high_conf_det_threshold=0,
            minimum_consecutive_frames=math.ceil(_CONFIRMING_FRAMES / every),
            iou=self._similarity,
        )

    def update(self, detections: Detections, image: np.ndarray) -> np.ndarray:
        """int64 `(N,)`: each object's id from 1, or `NO_TRACK`.

        A new object gets its id in its third frame (its second if frames are skipped), or at once in the video's first.
        Classes play no part, so an object keeps its id when its class wavers; of two boxes on one object, only the
        better gets the id.
        """
        from supervision import Detections as Observations

        is_oriented = detections.geometry == "oriented"
        kind, boxes = GEOMETRIES["oriented" if is_oriented else "box"], detections.boxes.astype(np.float64)
        rows = kind.nms(boxes, np.zeros(len(detections), np.int64), _SAME_OBJECT_IOU)
        rows = rows[kind.areas(boxes[rows]) > 0]
        bounds = kind.bounds(boxes[rows])
        if is_oriented:
            self._similarity.set_oriented(bounds, boxes[rows])
        # The tracker multiplies overlap by confidence, which would keep faint objects from ever matching.
        confidence = (1 + detections.scores[rows].astype(np.float64)) / 2
        observed = Observations(bounds, confidence=confidence, data={"row": rows})
        assert self._tracker.cmc is not None
        self._tracker.cmc.downscale = max(1, max(image.shape[:2]) // _MOTION_SIDE)
        tracked = self._tracker.update(observed, image)
        ids = np.full(len(detections), NO_TRACK)
        if len(tracked) and tracked.tracker_id is not None:
            ids[np.asarray(tracked.data["row"], int)] = np.where(
                tracked.tracker_id < 0, NO_TRACK, tracked.tracker_id + 1
            )
        return ids
