"""An interval for the true number of objects behind a count, from the errors of the counts on validation.

The model is `sqrt(true) = sqrt(ratio * count) + error`. The error's variance is `independent + shared * count`: misses
and false alarms that happen one by one and average out, and a bias that all objects of a scene share and that does
not. A count is taken to be of one scene, so the interval is on the safe side for a sum over many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Split
from sora_det.evaluation.outcomes import match
from sora_det.evaluation.thresholds import count_tables
from sora_det.geometry.detections import Detections

COVERAGE = 0.9
LEAST_OBJECTS = 10

Calibration = tuple[float, float, float]
"""One class's `ratio`, `independent` and `shared`."""

_Z = NormalDist().inv_cdf((1 + COVERAGE) / 2)
_LOG_FACTORS = np.arange(-15, 16) / 3  # the variances that are tried, relative to the prior's
_PRIOR_SPREAD = 1.2


def count_calibration(
    split: Split, detections: Sequence[Detections], thresholds: Sequence[float], radius: float | None = None
) -> tuple[Calibration | None, ...]:
    """A calibration for each of the detector's classes at `thresholds`; None where there were too few to go by."""
    outcomes = match(split, detections, radius)
    tables = count_tables(split, outcomes, thresholds)
    fitted = {
        place: fit_calibration(*tables[:, label])
        for label, place in enumerate(outcomes.places.tolist())
        if place != NO_CLASS
    }
    return tuple(fitted.get(place) for place in range(len(outcomes.classes)))


def fit_calibration(objects: np.ndarray, detected: np.ndarray, hits: np.ndarray) -> Calibration | None:
    """From one class's numbers of objects, detections and true positives in each image."""
    true, counted = float(objects.sum()), float(detected.sum())
    if min(true, counted) < LEAST_OBJECTS:
        return None
    ratio = true / counted
    cases, weights = np.unique(np.stack([objects, detected])[:, objects + detected > 0], axis=1, return_counts=True)
    counts = cases[1].astype(float)
    squares = (np.sqrt(cases[0]) - np.sqrt(ratio * counts)) ** 2

    # A few images cannot show how counts scatter, but their mistakes suggest it. So the variances are posterior
    # means, under log-normal priors about what that rate of mistakes would give.
    mistakes = (true + counted - 2 * hits.sum() + 2) / (true + counted + 2)
    usual_shared = ratio * (mistakes / 2.5) ** 2
    factors = np.stack(np.meshgrid(_LOG_FACTORS, _LOG_FACTORS))
    independent, shared = mistakes / 2 * np.exp(factors[0]), usual_shared * np.exp(factors[1])
    variances = independent[..., None] + shared[..., None] * counts
    deviance = (np.log(variances) + squares / variances) @ weights + (factors**2).sum(axis=0) / _PRIOR_SPREAD**2
    posterior = np.exp((deviance.min() - deviance) / 2)
    first, second = (float(np.average(each, weights=posterior)) for each in (independent, shared))

    # Errors need not be normal: widen until the images themselves are covered.
    standardised = np.repeat(squares / (first + second * counts), weights)
    widening = max(float(np.quantile(standardised, COVERAGE, method="higher")) / _Z**2, 1)
    # Scatter beyond what independent mistakes can cause may not average out in a larger scene.
    second = max(widening * second, float(weights @ (squares - min(first, mistakes / 2))) / counted)
    # Add the ratio's own variance, and some for scenes of another density, where the two mistakes no longer cancel.
    second += first / counted + second * float(weights @ counts**2) / counted**2 + usual_shared / 5
    return ratio, widening * first, float(second)


def count_interval(count: int, calibration: Calibration | None) -> tuple[int, int] | None:
    """The least and most objects that a count stands for, in `COVERAGE` of scenes like those of validation.

    It holds at the thresholds that the class's `calibration` was made at, and always includes the count.
    """
    if calibration is None:
        return None
    ratio, independent, shared = calibration
    centre, margin = math.sqrt(ratio * count), _Z * math.sqrt(independent + shared * count)
    return min(math.floor(max(centre - margin, 0) ** 2), count), max(math.ceil((centre + margin) ** 2), count)
