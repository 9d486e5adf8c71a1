"""Each class's score threshold, chosen so that counts come out right, and the errors of the counts at it.

Detections are those that `predict` would give, one per object, down to a low score. Thresholds are in the order of the
detector's classes, and keep the scores above them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Split
from sora_det.evaluation.outcomes import Outcomes, match
from sora_det.evaluation.scores import Counts, Row
from sora_det.geometry.detections import Detections

DEFAULT_THRESHOLD = 0.25

_CANDIDATES = np.arange(10, 476) / 500
_F1_KEPT = 0.95  # the share of the best F1 that a threshold must reach
_LEAST_F1 = 0.05  # below this, the scores say too little to choose by
_BORROWED_OBJECTS = 30


def choose_thresholds(split: Split, detections: Sequence[Detections], radius: float | None = None) -> tuple[float, ...]:
    """For each class, the threshold whose count is nearest the true one, among those with nearly the best F1.

    The bound on F1 keeps false alarms from standing in for missed objects. Each class borrows some objects' worth of
    the curves of all classes together, so a class with few objects stays near the common threshold.
    """
    return thresholds_of(match(split, detections, radius))


def thresholds_of(outcomes: Outcomes) -> tuple[float, ...]:
    """`choose_thresholds`, for detections that are already matched."""
    places, classes = outcomes.places, len(outcomes.classes)
    labels = places[outcomes.objects.labels]
    objects = np.bincount(labels[labels != NO_CLASS], minlength=classes)
    if not objects.any():
        return (DEFAULT_THRESHOLD,) * classes
    steps = len(_CANDIDATES) + 1
    cells = places[outcomes.detections.labels] * steps + _CANDIDATES.searchsorted(outcomes.detections.scores)
    kept, hits = (
        np.bincount(each, minlength=classes * steps).reshape(classes, steps)[:, :0:-1].cumsum(axis=1)[:, ::-1]
        for each in (cells[cells >= 0], cells[(cells >= 0) & outcomes.hits])
    )
    kept, hits = (each + _BORROWED_OBJECTS * each.sum(axis=0) / objects.sum() for each in (kept, hits))
    return tuple(map(_best_threshold, kept, hits, objects + _BORROWED_OBJECTS))


def _best_threshold(kept: np.ndarray, hits: np.ndarray, objects: int) -> float:
    f1 = 2 * hits / (kept + objects)
    if f1.max() < _LEAST_F1:
        return DEFAULT_THRESHOLD
    errors = np.where(f1 >= _F1_KEPT * f1.max(), np.abs(kept - objects), np.inf)
    equals = np.flatnonzero(errors == errors.min())
    return float(_CANDIDATES[equals[len(equals) // 2]])  # the middle of a gap between scores


def counts_at(
    split: Split, detections: Sequence[Detections], thresholds: Sequence[float], radius: float | None = None
) -> Counts:
    """Precision, recall and the error of the counts at `thresholds`, for each class and for all together."""
    return counts_of(split, match(split, detections, radius), thresholds)


def counts_of(split: Split, outcomes: Outcomes, thresholds: Sequence[float]) -> Counts:
    """`counts_at`, for detections that are already matched."""
    tables = count_tables(split, outcomes, thresholds)
    used = [*(None if each == -np.inf else each for each in thresholds), None]
    per_class = {
        name: {**_row(*tables[:, label]), "threshold": used[place]}
        for label, (name, place) in enumerate(zip(split.classes, outcomes.places.tolist(), strict=True))
    }
    return Counts(_row(*tables.sum(axis=1)), per_class)


def count_tables(split: Split, outcomes: Outcomes, thresholds: Sequence[float]) -> np.ndarray:
    """int32 `(3, C, I)`: the objects, detections and true positives of each of the split's classes in each image."""
    above = outcomes.above(thresholds)
    tables = np.zeros((3, len(split.classes), len(split)), np.int32)
    sets = outcomes.objects, outcomes.detections[above], outcomes.detections[above & outcomes.hits]
    for table, rows in zip(tables, sets, strict=True):
        np.add.at(table, (rows.labels, rows.images), 1)
    return tables


def _row(objects: np.ndarray, detected: np.ndarray, hits: np.ndarray) -> Row:
    true, counted, correct = (int(each.sum()) for each in (objects, detected, hits))
    return {
        "objects": true,
        "detected": counted,
        "P": 100 * correct / counted if counted else 0.0 if true else None,
        "R": 100 * correct / true if true else None,
        "F1": 200 * correct / (true + counted) if true + counted else None,
        "count_error": 100 * (counted - true) / true if true else None,
        "MAE": float(np.abs(detected - objects).sum() / max(len(objects), 1)),
    }
