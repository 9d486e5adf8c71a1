"""Precision against recall for one class, and each protocol's way to turn it into one number."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

RECALLS = np.linspace(0, 1, 101)
_STEPS = 1000
_SMOOTHING = 101


class Curve:
    """A curve held by its true positives alone, since only they raise recall or the envelope of precision.

    Args:
        ranks: each true positive's place, from 1, among the detections that count, best first.
        detections: how many detections count.
        objects: how many objects there are to find; above 0.
    """

    def __init__(self, ranks: np.ndarray, detections: int, objects: int) -> None:
        hits = np.arange(1, len(ranks) + 1)
        self.objects = objects
        self.recalls = hits / objects
        self.envelope = np.maximum.accumulate(np.append(hits / ranks, 0)[::-1])[::-1]  # ends in 0, for past the end
        self.last_recall = len(ranks) / objects
        self.last_precision = len(ranks) / max(detections, 1)

    def at(self, recalls: np.ndarray) -> np.ndarray:
        """The best precision at each recall or beyond; 0 where it is never reached."""
        return self.envelope[self.recalls.searchsorted(recalls)]


def all_point(curve: Curve) -> float:
    """The area under the envelope: VisDrone, and Pascal VOC from 2010."""
    return curve.envelope.sum() / curve.objects


def eleven_point(curve: Curve) -> float:
    """Pascal VOC 2007."""
    return curve.at(np.arange(11) / 10).mean()


def dota_eleven_point(curve: Curve) -> float:
    """Pascal VOC 2007 as DOTA's devkit has it, where the recalls 0.3, 0.6 and 0.7 are a hair more."""
    return curve.at(np.arange(11) * 0.1).mean()


def hundred_and_one_point(curve: Curve) -> float:
    """COCO."""
    return curve.at(RECALLS).mean()


def ramped(curve: Curve) -> float:
    """Ultralytics up to 8.4.36: trapezoids, with a straight line from the last point to precision 0 at recall 1."""
    ramp = np.interp(RECALLS, [curve.last_recall, 1], [curve.last_precision, 0])
    values = np.where(curve.last_recall > RECALLS, curve.envelope[curve.recalls.searchsorted(RECALLS, "right")], ramp)
    return (values[0] / 2 + values[1:-1].sum()) / 100


def best_f1(classes: Sequence[tuple[np.ndarray, np.ndarray, int]]) -> tuple[float, np.ndarray, np.ndarray]:
    """The confidence where the smoothed mean F1 of the classes peaks, and each one's precision and recall there.

    A class is given as its detections' scores, falling, a mask of the true positives, and its number of objects.
    """
    lowest = min(scores.min(initial=0) for scores, _, _ in classes)
    highest = max(scores.max(initial=1) for scores, _, _ in classes)  # some tools write percent
    confidences = np.linspace(lowest, highest, _STEPS)
    precision, recall = np.zeros((2, len(classes), _STEPS))
    for row, (scores, hits, objects) in enumerate(classes):
        if len(scores):
            total = np.cumsum(hits)
            precision[row] = np.interp(-confidences, -scores, total / np.arange(1, len(total) + 1), left=1)
            recall[row] = np.interp(-confidences, -scores, total / objects, left=0)
    f1 = (2 * precision * recall / (precision + recall + 1e-16)).mean(axis=0)
    smooth = np.convolve(np.pad(f1, _SMOOTHING // 2, "edge"), np.full(_SMOOTHING, 1 / _SMOOTHING), "valid")
    best = smooth.argmax()
    return float(confidences[best]), precision[:, best], recall[:, best]
