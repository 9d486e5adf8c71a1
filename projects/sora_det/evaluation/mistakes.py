"""What a detector got right and wrong at one confidence, for the report's confusion matrix and pictures."""

from __future__ import annotations

from collections import Counter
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
