"""What a detector finds in one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """N objects in one image. Detectors list them best first.

    Attributes:
        boxes: float `(N, 4)`, xyxy, in pixels of the upright image.
        scores: float `(N,)`, from 0 to 1.
        labels: int64 `(N,)`, indices into `classes`.
        classes: every class name that the detector knows.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]

    @classmethod
    def empty(cls, classes: tuple[str, ...]) -> Detections:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), classes)

    @property
    def names(self) -> list[str]:
        """The class name of each object."""
        return [self.classes[label] for label in self.labels.tolist()]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, keep: np.ndarray | slice) -> Detections:
        """The objects picked by a mask, an index array or a slice."""
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep])


def best_first(detections: Detections) -> Detections:
    return detections[np.argsort(-detections.scores, kind="stable")]


def concatenate(parts: Sequence[Detections], classes: tuple[str, ...]) -> Detections:
    parts = [Detections.empty(classes), *parts]
    boxes, scores, labels = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("boxes", "scores", "labels")
    )
    return Detections(boxes, scores, labels, classes)
