"""Which detections are true positives, for boxes and for points: what thresholds and counts are measured on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Kind, Split, class_places
from sora_det.evaluation.columns import (
    DetectionRows,
    GroundTruthRows,
    gather_detections,
    gather_ground_truth,
    geometry_of,
    has_outlines,
)
from sora_det.evaluation.matching import assign
from sora_det.evaluation.points import PointPairs, Radius, choose_radius, find_point_pairs, true_positives
from sora_det.evaluation.regions import outside_regions
from sora_det.evaluation.rules import RULES, prepare
from sora_det.geometry.detections import Detections


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A split's objects and detections, without those in ignored areas.

    Attributes:
        detections: by falling score within each class.
        hits: a mask of the true positives. It stays right when detections below a threshold are dropped.
        classes: the detector's, in whose order thresholds are given.
        places: for each of the split's classes, its index in `classes` or `NO_CLASS`.
        unknown: how many detections were left out, by the name of a class that the data lacks.
        radius, pairs: for points, the radius and the candidate matches.
    """

    objects: GroundTruthRows
    detections: DetectionRows
    hits: np.ndarray
    classes: tuple[str, ...]
    places: np.ndarray
    unknown: Counter[str]
    radius: Radius | None = None
    pairs: PointPairs | None = None

    def above(self, thresholds: Sequence[float]) -> np.ndarray:
        """A mask of the detections that score above their class's threshold."""
        if len(thresholds) != len(self.classes):
            raise ValueError(f"{len(thresholds)} thresholds for {len(self.classes)} classes; give one for each.")
        return self.detections.scores > np.array([*thresholds, -np.inf])[self.places[self.detections.labels]]


def match(split: Split, detections: Sequence[Detections], radius: float | None = None) -> Outcomes:
    """Match as points if the labels are points or a radius is given, and otherwise as boxes at IoU 0.5.

    Oriented boxes are matched by their bounds if all labels are upright.
    """
    if split.geometry == "point" or radius is not None:
        return match_points(split, detections, radius)
    polygons = geometry_of(detections) == "oriented" and has_outlines(split)
    rules = replace(RULES["visdrone"], polygons=polygons)  # the rule that honours every kind of ignored row
    prepared = prepare(split, detections, rules, None)
    matches = assign(prepared.pairs().deferring(prepared.excused), prepared.excused)
    hits, counted = np.zeros(len(prepared.detections), bool), np.ones(len(prepared.detections), bool)
    hits[matches.detections] = counted[matches.detections] = ~prepared.excused[matches.ground_truth]
    objects = prepared.ground_truth[~prepared.excused]
    return Outcomes(
        objects, prepared.detections[counted], hits[counted], *_classes(split, detections), prepared.unknown
    )


def match_points(split: Split, detections: Sequence[Detections], radius: float | None = None) -> Outcomes:
    """Match centres. The rows that are returned are boxes of no size."""
    reach = choose_radius(split, radius)
    rows = gather_ground_truth(split)
    ignored, objects = rows[rows.kinds != Kind.OBJECT], rows[(rows.kinds == Kind.OBJECT) & (rows.labels != NO_CLASS)]
    predictions, unknown = gather_detections(split, detections)
    predictions = predictions[predictions.labels != NO_CLASS].as_points()
    objects = objects.as_points()
    objects = objects[outside_regions(objects, ignored, split.shapes)]
    predictions = predictions[outside_regions(predictions, ignored, split.shapes)]
    predictions = predictions[np.argsort(-predictions.scores, kind="stable")]
    pairs = find_point_pairs(predictions, objects, reach)
    hits = true_positives(pairs, len(predictions))
    return Outcomes(objects, predictions, hits, *_classes(split, detections), unknown, reach, pairs)


def _classes(split: Split, detections: Sequence[Detections]) -> tuple[tuple[str, ...], np.ndarray]:
    classes = detections[0].classes if len(detections) else split.classes
    return classes, class_places(split.classes, classes)
