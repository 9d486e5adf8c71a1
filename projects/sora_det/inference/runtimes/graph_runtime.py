"""What the runtimes of exported models share.

A graph runs from raw images to final boxes, for programs that have nothing else. Our runtimes run only its middle:
OpenCV resizes several times as fast, and a threshold on the host spares nearly all of the top-k and the decoding.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import Shape, to_canvas
from sora_det.inference.runtimes.candidates import pick
from sora_det.weights.exports import EXPORT_AGAIN, Export

MAX_STREAMS = 4


class GraphRuntime(ABC):
    """A `Runtime`. A lone image gets all the cores; in a stream, each stream has a pass of its own in flight."""

    def __init__(self, export: Export) -> None:
        self.spec, self.device = export.spec, "cpu"
        self._path, self._details = export.path, export.details
        self._threads = usable_cores()
        self.streams = min(self._threads, MAX_STREAMS)
        self._lock, self._local = threading.Lock(), threading.local()

    def enter_stream(self) -> None:
        self._local.in_stream = self.streams > 1

    def batch_size(self, shape: Shape) -> int:
        return 1

    def candidates(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        canvas = to_canvas(images, shape)
        try:
            outputs = self._run(canvas, getattr(self._local, "in_stream", False))
            results = [
                from_logits(outputs[0][image], outputs[1][image], outputs[2], min_score, limit, self.spec.classes)
                if self._details.one_stage
                else from_rows([each[image, :limit] for each in outputs], self.spec.classes)
                for image in range(len(images))
            ]
        except UserError:
            raise
        except Exception as error:  # a damaged graph raises nearly any kind
            raise self._cannot_run(error) from error
        if not all(
            np.isfinite(detections.scores).all() and np.isfinite(detections.boxes).all() for detections in results
        ):
            raise UserError(f"{self._path}: its output is not a number. Try --precision float32.")
        return [detections[detections.scores > min_score] for detections in results]

    @abstractmethod
    def _run(self, canvas: np.ndarray, in_stream: bool) -> Sequence[Any]:
        """`Details.inner` for a uint8 `(B, H, W, bands)` canvas. The arrays may be reused by this thread's next call.

        Of each image's box logits only indexing by anchors is asked, so they may be computed then.
        """

    def _cannot_run(self, error: Exception) -> UserError:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
        return UserError(f"{self._path}: its graph cannot be run ({reason}). {EXPORT_AGAIN}")


def from_logits(
    box_logits: np.ndarray,
    class_logits: np.ndarray,
    anchors: np.ndarray,
    min_score: float,
    limit: int | None,
    classes: tuple[str, ...],
) -> Detections:
    """`models.heads.decode.top_candidates` for one image, without torch."""
    if class_logits.shape != (len(anchors), len(classes)):
        raise ValueError(f"it scores {class_logits.shape[-1]} classes and names {len(classes)}")
    picked, labels, logits = pick(class_logits, min_score, limit)
    cells, places = np.unique(picked, return_inverse=True)
    rows = box_logits[cells]
    # With the bins first, each reduction is over whole rows.
    bins = rows.reshape(-1, rows.shape[1] // 4).T.copy()
    shares = np.exp(bins - bins.max(0))
    steps = (shares * np.arange(len(bins), dtype=np.float32)[:, None]).sum(0) / shares.sum(0)
    centres, sides = anchors[cells, :2], steps.reshape(-1, 4) * anchors[cells, 2:]
    boxes = np.hstack([centres - sides[:, :2], centres + sides[:, 2:]])
    return Detections(boxes[places], np.exp(-np.logaddexp(0, -logits)), labels, classes)


def from_rows(columns: Sequence[np.ndarray], classes: tuple[str, ...]) -> Detections:
    """One image's boxes, scores and labels from a graph, without the spare rows."""
    boxes, scores, labels = columns
    if boxes.shape != (len(scores), 4) or not 0 <= labels.min() <= labels.max() < len(classes):
        raise ValueError(f"its output is not boxes of {len(classes)} classes")
    return Detections(boxes, scores, labels.astype(np.int64), classes)[scores != 0]


def usable_cores() -> int:
    """As PyTorch counts them: `OMP_NUM_THREADS`, else the physical cores that this process may use."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores
