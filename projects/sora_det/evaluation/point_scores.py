"""The `points` protocol: P, R and F1 from totals over all images, and the RMSE of the pairs' distances."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.evaluation import curves
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.outcomes import Outcomes
from sora_det.evaluation.points import closest_matching
from sora_det.evaluation.scores import Row, Scores
from sora_det.evaluation.thresholds import counts_of

_SHARES = ("P", "R", "F1")


def score_points(split: Split, outcomes: Outcomes, thresholds: Sequence[float], notes: tuple[str, ...]) -> Scores:
    """Score the points of `outcomes` that lie above `thresholds`."""
    assert outcomes.pairs is not None and outcomes.radius is not None
    counts = counts_of(split, outcomes, thresholds)
    matches = closest_matching(outcomes.pairs[outcomes.above(thresholds)[outcomes.pairs.detections]], outcomes.radius)
    labels = outcomes.objects.labels[matches.ground_truth]
    per_class: dict[str, Row] = {}
    shapes = {}
    for label, (name, row) in enumerate(counts.per_class.items()):
        per_class[name] = {key: row[key] for key in ("objects", *_SHARES)}
        per_class[name]["RMSE"] = _rmse(matches.distances[labels == label])
        if row["objects"]:
            hits = outcomes.hits[outcomes.detections.labels == label]
            shapes[name] = curves.Curve(np.flatnonzero(hits) + 1, len(hits), row["objects"]).at(curves.RECALLS)
    rmse = _rmse(matches.distances)
    summary = {key: counts.summary[key] for key in _SHARES} | {"RMSE": math.nan if rmse is None else rmse}
    return Scores(
        POINTS, None, summary, per_class, {}, shapes, min(thresholds), notes, outcomes.radius, tuple(thresholds), counts
    )


def _rmse(distances: np.ndarray) -> float | None:
    return math.sqrt(np.mean(distances**2)) if len(distances) else None
