"""What a detector got right and wrong at one confidence, for the report's confusion matrix and pictures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sora_det.common.detections import Detections
from sora_det.datasets.annotations import NO_CLASS, Split
from sora_det.evaluation.columns import Found, Rows
from sora_det.evaluation.matching import assign
from sora_det.evaluation.rules import RULES, prepare
from sora_det.evaluation.scores import Scores


@dataclass(frozen=True, eq=False)
class Mistakes:
    """Every object, and every detection that counts, in exactly one of four sets.

    Attributes:
        correct: the protocol's true positives at an overlap of 0.5.
        confused: detections on an object that would otherwise be missed, with the wrong class.
        true_labels: the class of the object under each of `confused`.
        false_alarms: the other detections, repeats included.
        missed: the other objects.
    """

    correct: Found
    confused: Found
    true_labels: np.ndarray
    false_alarms: Found
    missed: Rows

    def confusion(self, classes: int) -> np.ndarray:
        """int64 `(C + 1, C + 1)` counts, by true class and then detected class. The last of each stands for none."""
        matrix = np.zeros((classes + 1, classes + 1), np.int64)
        np.add.at(matrix, (self.correct.labels, self.correct.labels), 1)
        np.add.at(matrix, (self.true_labels, self.confused.labels), 1)
        np.add.at(matrix, (NO_CLASS, self.false_alarms.labels), 1)
        np.add.at(matrix, (self.missed.labels, NO_CLASS), 1)
        return matrix

    def per_image(self, images: int) -> np.ndarray:
        """How many mistakes each image has."""
        wrong = np.concatenate([self.confused.images, self.false_alarms.images, self.missed.images])
        return np.bincount(wrong, minlength=images)


def find_mistakes(split: Split, detections: Sequence[Detections], scores: Scores) -> Mistakes:
    """Sort out the detections from `scores.confidence` up, under the protocol and cap of `scores`."""
    contest = prepare(split, detections, RULES[scores.protocol], scores.max_detections)
    contest = replace(contest, found=contest.found[contest.found.scores >= scores.confidence])
    matches = assign(contest.pairs().deferring(contest.excused), contest.excused)
    correct = contest.found[matches.found[~contest.excused[matches.truth]]]

    # What is left is matched once more, now across classes.
    found = contest.found.without(matches.found)
    found = found[np.argsort(-found.scores, kind="stable")]
    truth = contest.truth.without(np.concatenate([matches.truth, np.flatnonzero(contest.excused)]))
    rest = replace(contest, found=found, truth=truth, excused=np.zeros(len(truth), bool))
    pairs = rest.pairs(by_class=False)
    swaps = assign(pairs[found.labels[pairs.found] != truth.labels[pairs.truth]], rest.excused)
    return Mistakes(
        correct, found[swaps.found], truth.labels[swaps.truth], found.without(swaps.found), truth.without(swaps.truth)
    )
