"""What a detector got right and wrong at one confidence, for the report's confusion matrix and pictures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Split
from sora_det.evaluation.columns import DetectionRows, Rows
from sora_det.evaluation.matching import assign
from sora_det.evaluation.outcomes import match_points
from sora_det.evaluation.points import closest_matching, find_point_pairs
from sora_det.evaluation.rules import RULES, prepare
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections


@dataclass(frozen=True, eq=False)
class Mistakes:
    """Every object, and every detection that counts, in exactly one of four sets.

    Attributes:
        correct: the protocol's true positives at an overlap of 0.5, or within its radius.
        confused: detections on an object that would otherwise be missed, with the wrong class.
        true_labels: the class of the object under each of `confused`.
        false_alarms: the other detections, repeats included.
        missed: the other objects.
    """

    correct: DetectionRows
    confused: DetectionRows
    true_labels: np.ndarray
    false_alarms: DetectionRows
    missed: Rows

    def confusion(self) -> Counter[tuple[int, int]]:
        """Counts by true label and detected label. `NO_CLASS` stands for no object, or no detection."""
        sets = (
            (self.correct.labels, self.correct.labels),
            (self.true_labels, self.confused.labels),
            (np.full(len(self.false_alarms), NO_CLASS), self.false_alarms.labels),
            (self.missed.labels, np.full(len(self.missed), NO_CLASS)),
        )
        return Counter(zip(*np.concatenate(sets, axis=1).tolist(), strict=True))

    def per_image(self, images: int) -> np.ndarray:
        """How many mistakes each image has."""
        wrong = np.concatenate([self.confused.images, self.false_alarms.images, self.missed.images])
        return np.bincount(wrong, minlength=images)


def find_mistakes(split: Split, detections: Sequence[Detections], scores: Scores) -> Mistakes:
    """Sort the detections under the protocol of `scores`: boxes from its confidence, points at its thresholds."""
    if scores.radius:
        return _point_mistakes(split, detections, scores.radius.value, scores.thresholds)
    prepared = prepare(split, detections, RULES[scores.protocol], scores.max_detections)
    prepared = replace(prepared, detections=prepared.detections[prepared.detections.scores >= scores.confidence])
    matches = assign(prepared.pairs().deferring(prepared.excused), prepared.excused)
    correct = prepared.detections[matches.detections[~prepared.excused[matches.ground_truth]]]

    # What is left is matched once more, now across classes.
    predictions = prepared.detections.without(matches.detections)
    predictions = predictions[np.argsort(-predictions.scores, kind="stable")]
    ground_truth = prepared.ground_truth.without(
        np.concatenate([matches.ground_truth, np.flatnonzero(prepared.excused)])
    )
    rest = replace(
        prepared, detections=predictions, ground_truth=ground_truth, excused=np.zeros(len(ground_truth), bool)
    )
    pairs = rest.pairs(by_class=False)
    swaps = assign(pairs[predictions.labels[pairs.detections] != ground_truth.labels[pairs.ground_truth]], rest.excused)
    return Mistakes(
        correct,
        predictions[swaps.detections],
        ground_truth.labels[swaps.ground_truth],
        predictions.without(swaps.detections),
        ground_truth.without(swaps.ground_truth),
    )


def _point_mistakes(
    split: Split, detections: Sequence[Detections], radius: float, thresholds: Sequence[float]
) -> Mistakes:
    outcomes = match_points(split, detections, radius)
    assert outcomes.pairs is not None and outcomes.radius is not None
    above = outcomes.above(thresholds)
    matches = closest_matching(outcomes.pairs[above[outcomes.pairs.detections]], outcomes.radius)
    predictions = outcomes.detections.without(np.concatenate([matches.detections, np.flatnonzero(~above)]))
    objects = outcomes.objects.without(matches.ground_truth)
    swaps = closest_matching(find_point_pairs(predictions, objects, outcomes.radius, by_class=False), outcomes.radius)
    return Mistakes(
        outcomes.detections[matches.detections],
        predictions[swaps.detections],
        objects.labels[swaps.ground_truth],
        predictions.without(swaps.detections),
        objects.without(swaps.ground_truth),
    )
