"""What the runtimes of exported models share.

Our graphs run from raw images to final boxes, for programs that have nothing else. These runtimes run only the
network in the middle: OpenCV resizes several times as fast, a threshold on the host spares nearly all of the top-k
and the decoding, and the graph's fixed number of boxes does not apply.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np
import psutil

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GEOMETRIES
from sora_det.geometry.resize import Shape, to_canvas
from sora_det.inference.runtimes.candidates import as_detections, select_candidates
from sora_det.inference.runtimes.letterbox import Letterbox
from sora_det.weights.exports import Export

MAX_STREAMS = 4


class GraphRuntime(ABC):
    """A `Runtime`. A lone image gets all the cores; with several streams, each has a pass of its own in flight.

    Attributes:
        foreign: whether the graph is Ultralytics'.
        fixed_input: the only height and width that it takes, which tiles must fit; None if they are free.
        name, precision: as `Execution` reports them.
    """

    name: str

    def __init__(self, export: Export) -> None:
        self.spec, self.device, self.foreign = export.spec, "cpu", export.ultralytics is not None
        self._path, self._details, self._remedy = export.path, export.details, export.remedy
        self.fixed_input = export.ultralytics.frame if export.ultralytics else None
        self._letterbox = Letterbox(export) if self.foreign else None
        self.precision = "int8" if export.details.int8 else "float32"
        self._threads = usable_cores()
        self.streams = min(self._threads, MAX_STREAMS)
        self._lock, self._local = threading.Lock(), threading.local()

    def enter_stream(self) -> None:
        self._local.in_stream = self.streams > 1

    def batch_size(self, shape: Shape) -> int:
        return (self._details.batch or 1) if self.foreign else 1

    def candidates(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        run = partial(self._run, in_stream=getattr(self._local, "in_stream", False))
        try:
            if self._letterbox:
                results = self._letterbox.candidates(run, images, shape, min_score, limit)
            else:
                outputs = run(to_canvas(images, shape))
                read = from_logits if self._details.one_stage else _from_candidates
                results = [read(outputs, image, min_score, limit, self.spec.classes) for image in range(len(images))]
            if any(each.boxes.shape[1] != GEOMETRIES[self.spec.geometry].columns for each in results):
                raise ValueError(f"its boxes are not of the geometry that it names, {self.spec.geometry!r}")
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a damaged graph raises nearly any kind
            raise self._cannot_run(error) from error
        if not all(np.isfinite(each.scores).all() and np.isfinite(each.boxes).all() for each in results):
            raise UserError(f"{self._path}: its output is not a number. Try --precision float32.")
        return [detections[detections.scores > min_score] for detections in results]

    @abstractmethod
    def _run(self, canvas: np.ndarray, in_stream: bool) -> Sequence[np.ndarray]:
        """The outputs for a uint8 `(B, H, W, bands)` canvas. This thread's next call may overwrite them."""

    def _cannot_run(self, error: Exception) -> UserError:
        return UserError(f"{self._path}: its graph cannot be run ({last_line(error)}). {self._remedy}")


def from_logits(
    outputs: Sequence[np.ndarray], image: int, min_score: float, limit: int | None, classes: tuple[str, ...]
) -> Detections:
    """One image's candidates from a batch's `LOGITS`."""
    box_logits, class_logits, anchors = outputs
    return select_candidates(
        class_logits[image], lambda indices: (box_logits[image, indices], anchors[indices]), min_score, limit, classes
    )


def from_rows(columns: Sequence[np.ndarray], classes: tuple[str, ...]) -> Detections:
    """One image's boxes, scores and labels from a graph, without the spare rows."""
    boxes, scores, labels = columns
    if boxes.shape[:-1] != scores.shape or not 0 <= labels.min() <= labels.max() < len(classes):
        raise ValueError(f"its output is not boxes of {len(classes)} classes")
    return as_detections(boxes, scores, labels, classes)[scores != 0]


def last_line(error: Exception) -> str:
    """The runtimes' messages are long, and end with the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]


def usable_cores() -> int:
    """As PyTorch counts them: `OMP_NUM_THREADS`, else the physical cores that this process may use."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


def _from_candidates(
    outputs: Sequence[np.ndarray], image: int, _min_score: float, limit: int | None, classes: tuple[str, ...]
) -> Detections:
    return from_rows([column[image, :limit] for column in outputs], classes)
