"""What a detector finds in one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.kinds import GEOMETRIES, Geometry, GeometryName

if TYPE_CHECKING:
    import supervision


class SourceScale(NamedTuple):
    """The scale at which a source was searched.

    Attributes:
        zoom: pixels of the network's input per pixel of the source.
        gsd: the source's metres per pixel, or None if that is not known.
        reason: why this zoom, in plain words.
    """

    zoom: float
    gsd: float | None
    reason: str


@dataclass(frozen=True, eq=False)
class Detections:
    """N objects in one image. Detectors list them best first.

    Attributes:
        boxes: float `(N, 4)`, xyxy, in pixels of the upright image. Oriented boxes are `(N, 5)`: centre x, centre y,
            width, height, and the angle of the width's side in radians, clockwise on the image.
        scores: float `(N,)`, from 0 to 1.
        labels: int64 `(N,)`, indices into `classes`.
        classes: every class name that the detector knows.
        geometry: "box", "oriented", or "point" if an object is only its box's centre.
        scale: the scale at which the image was searched; None unless a `Detector` gave these.
        skipped: the share of the network's input that was skipped as empty.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    geometry: GeometryName = "box"
    scale: SourceScale | None = None
    skipped: float = 0.0

    @classmethod
    def empty(cls, classes: tuple[str, ...], geometry: GeometryName = "box") -> Detections:
        boxes = np.zeros((0, GEOMETRIES[geometry].columns), np.float32)
        return cls(boxes, np.zeros(0, np.float32), np.zeros(0, np.int64), classes, geometry)

    @property
    def names(self) -> list[str]:
        """The class name of each object."""
        return [self.classes[label] for label in self.labels.tolist()]

    @property
    def kind(self) -> Geometry:
        """The operations that apply to `boxes`."""
        return GEOMETRIES[self.geometry]

    @property
    def points(self) -> np.ndarray:
        """float `(N, 2)`: x and y of each point, or of each box's centre."""
        return self.kind.centres(self.boxes)

    @property
    def bounds(self) -> np.ndarray:
        """float `(N, 4)`, xyxy: the upright box around each object, whatever the geometry."""
        return self.kind.bounds(self.boxes)

    @property
    def polygons(self) -> np.ndarray:
        """float `(N, 4, 2)`: x and y of each box's corners, clockwise on the image."""
        return self.kind.corners(self.boxes)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, keep: np.ndarray | slice) -> Detections:
        """The objects picked by a mask, an index array or a slice."""
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep])

    def to_supervision(self) -> supervision.Detections:
        """A copy for the annotators, zones and trackers of the `supervision` package."""
        try:
            import supervision
        except ImportError as error:
            raise UserError("to_supervision needs supervision. Install it with: pip install supervision") from error
        outlines = {"xyxyxyxy": self.polygons.astype(np.float32)} if self.geometry == "oriented" else {}
        return supervision.Detections(
            np.array(self.bounds, np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.labels.astype(int),
            data={"class_name": np.array(self.names, str), **outlines},
        )


def best_first(detections: Detections) -> Detections:
    return detections[np.argsort(-detections.scores, kind="stable")]


def concatenate(parts: Sequence[Detections], classes: tuple[str, ...], geometry: GeometryName = "box") -> Detections:
    """The objects of all parts, with the geometry and scale of the first. `geometry` serves if there is none."""
    empty = Detections.empty(classes, parts[0].geometry if parts else geometry)
    boxes, scores, labels = (
        np.concatenate([getattr(part, name) for part in (empty, *parts)]) for name in ("boxes", "scores", "labels")
    )
    return replace(parts[0] if parts else empty, boxes=boxes, scores=scores, labels=labels, classes=classes)


def suppress(detections: Detections, max_overlap: float, limit: int | None = None) -> Detections:
    """Class-wise NMS of detections that come best first."""
    if max_overlap >= 1:
        return detections[:limit]
    return detections[detections.kind.nms(detections.boxes, detections.labels, max_overlap, limit)]


def rescale(detections: Detections, source: tuple[int, int], target: tuple[int, int]) -> Detections:
    """Take detections from an image of height and width `source` to its resized copy, cut to its edges."""
    kind = detections.kind
    scaled = kind.scale(detections.boxes, target[1] / source[1], target[0] / source[0])
    return replace(detections, boxes=kind.clip(scaled, target[1], target[0]))
