"""A whole split's objects and detections as flat columns, which is what lets scoring run without a loop over images."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS, Split, class_places
from sora_det.evaluation.quadrilaterals import uncrossed
from sora_det.geometry import polygons as polygon
from sora_det.geometry.boxes import expand_ranges
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GEOMETRIES, GeometryName

R = TypeVar("R", bound="Rows")


@dataclass(frozen=True, eq=False)
class Rows:
    """N boxes from any number of images.

    Attributes:
        images: int64 `(N,)`, indices into the split.
        labels: int64 `(N,)`, indices into the split's classes, or `NO_CLASS`.
        boxes: float64 `(N, 4)`, xyxy.
        polygons: float64 `(N, 4, 2)` if the rows are compared as quadrilaterals, which `boxes` then enclose.
    """

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    polygons: np.ndarray | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self: R, keep: np.ndarray) -> R:
        """The rows picked by a mask or an index array."""
        if keep.dtype == bool:
            if keep.all():
                return self
            keep = np.flatnonzero(keep)
        columns = ((each.name, getattr(self, each.name)) for each in fields(self))
        return replace(self, **{name: column.take(keep, axis=0) for name, column in columns if column is not None})

    def without(self: R, indices: np.ndarray) -> R:
        return self[np.bincount(indices, minlength=len(self)) == 0]

    def centres(self) -> np.ndarray:
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    def as_points(self: R) -> R:
        """The centres, as boxes of no size."""
        return replace(self, boxes=np.tile(self.centres(), 2), polygons=None)

    @cached_property
    def sides(self) -> np.ndarray:
        """`(2, N)` widths and heights as a file gave them: x + w - x is not always w, and ties depend on it."""
        return np.stack([self.boxes[:, 2] - self.boxes[:, 0], self.boxes[:, 3] - self.boxes[:, 1]]).round(9)

    @cached_property
    def box_areas(self) -> np.ndarray:
        """The area of each polygon, or else of each box."""
        return self.sides[0] * self.sides[1] if self.polygons is None else polygon.area(self.polygons)


@dataclass(frozen=True, eq=False)
class DetectionRows(Rows):
    """Detections, with float64 `scores`."""

    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class GroundTruthRows(Rows):
    """Annotation rows, with the split's `kinds` and `areas`."""

    kinds: np.ndarray
    areas: np.ndarray


def geometry_of(detections: Sequence[Detections]) -> GeometryName:
    """The geometry of a split's detections. An image without any does not count."""
    return next((each.geometry for each in detections if len(each)), detections[0].geometry if detections else "box")


def has_outlines(split: Split) -> bool:
    """Whether any label was drawn as a polygon or a rotated box."""
    return split.polygons is not None and len(split.polygons.vertices) > 0


def gather_ground_truth(split: Split, *, polygons: bool = False) -> GroundTruthRows:
    """All rows. With `polygons`, a label of four corners is taken as drawn, and any other as its least rectangle."""
    if not polygons:
        return GroundTruthRows(split.owners, split.labels, split.boxes, split.kinds, split.areas)
    corners = GEOMETRIES["box"].corners(split.boxes).astype(np.float64)
    if outlines := split.polygons:
        counts = np.diff(outlines.offsets)
        corners[counts == 4] = uncrossed(outlines.vertices[outlines.offsets[:-1][counts == 4, None] + np.arange(4)])
        if (others := (counts != 0) & (counts != 4)).any():
            corners[others] = GEOMETRIES["oriented"].corners(split.oriented_boxes()[others])
    areas = polygon.area(corners)
    return GroundTruthRows(split.owners, split.labels, polygon.bounds(corners), split.kinds, areas, polygons=corners)


def gather_detections(
    split: Split, detections: Sequence[Detections], *, polygons: bool = False
) -> tuple[DetectionRows, Counter[str]]:
    """All detections in the order given, labelled as `split` does, and how many have each class that it lacks.

    Those of a class that an image's own data set does not label are left out, as they cannot be judged.
    Without `polygons`, an oriented box stands for its bounds.
    """
    if len(detections) != len(split):
        raise ValueError(f"{len(detections)} Detections for {len(split)} images; give one per image, in order.")
    lookups = {classes: class_places(classes, split.classes) for classes in {each.classes for each in detections}}
    predicted = sorted({name for classes in lookups for name in classes})
    if predicted and all((lookup == NO_CLASS).all() for lookup in lookups.values()):
        raise UserError(
            f"The detections and the data have no class in common, and classes are matched by name. "
            f"Detected: {', '.join(predicted)}. In the data: {', '.join(split.classes)}. "
            f"Use a detector trained on these classes, or rename them."
        )
    labels = [lookups[each.classes][each.labels] for each in detections]
    unknown: Counter[str] = Counter()
    for each, mapped in zip(detections, labels, strict=True):
        unknown.update(each.classes[label] for label in each.labels[mapped == NO_CLASS].tolist())
    corners = None
    if polygons or geometry_of(detections) == "oriented":
        corners = np.concatenate([np.zeros((0, 4, 2)), *(each.polygons for each in detections)])
        boxes = polygon.bounds(corners)
    else:
        boxes = np.concatenate([np.zeros((0, 4)), *(each.bounds for each in detections)])
    predictions = DetectionRows(
        images=np.repeat(np.arange(len(split)), [len(each) for each in detections]),
        labels=np.concatenate([np.zeros(0, np.int64), *labels]),
        boxes=boxes,
        scores=np.concatenate([np.zeros(0), *(each.scores for each in detections)]),
        polygons=corners if polygons else None,
    )
    if not np.isfinite(predictions.boxes.sum() + predictions.scores.sum()):  # from a network that has diverged
        predictions = predictions[np.isfinite(predictions.boxes).all(axis=1) & np.isfinite(predictions.scores)]
    if split.known is not None:
        predictions = predictions[
            split.known[predictions.images, predictions.labels] | (predictions.labels == NO_CLASS)
        ]
    return predictions, unknown


def group_order(groups: np.ndarray) -> np.ndarray:
    """A stable argsort of integers from 0. NumPy sorts those of up to 16 bits in linear time."""
    return np.argsort(groups.astype(np.min_scalar_type(groups.max(initial=0))), kind="stable")


def places(groups: np.ndarray) -> np.ndarray:
    """For each element, how many earlier ones are in its group."""
    order = group_order(groups)
    starts = np.flatnonzero(run_starts(groups[order]))
    result = np.empty(len(groups), np.int64)
    result[order] = expand_ranges(np.diff(starts, append=len(groups)))[1]
    return result


def run_starts(values: np.ndarray) -> np.ndarray:
    """A mask of the elements that differ from the one before."""
    starts = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts
