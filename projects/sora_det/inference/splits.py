"""Detecting on a data set's split and scoring the result, the same way in validation and in `test`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.protocols import choose_protocol, score
from sora_det.evaluation.record import boxes_to_keep
from sora_det.evaluation.scores import Scores
from sora_det.evaluation.thresholds import counts_at
from sora_det.geometry.detections import Detections
from sora_det.inference.ensemble import stored_thresholds
from sora_det.inference.exclusive import one_per_object
from sora_det.weights.spec import ModelSpec

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector

_BOXES_PER_OBJECT = 1.5


def detection_limit(split: Split, protocol: str | None = None) -> int:
    """The boxes that a detector should keep per image: the protocols' caps, or more if the counts need them."""
    return max(boxes_to_keep(split, protocol), int(_BOXES_PER_OBJECT * np.diff(split.offsets).max(initial=0)))


def detect_split(detector: Detector, split: Split, indices: Iterable[int] | None = None) -> Iterator[Detections]:
    """The detections of each image, or of those at `indices`, at the GSD that the data set states for it."""
    for gsd, group in groupby(range(len(split)) if indices is None else indices, split.gsd):
        yield from detector.stream((split.source(i, detector.bands, detector.value_range) for i in group), gsd=gsd)


def score_split(
    split: Split,
    detections: Sequence[Detections],
    distinct: Sequence[Detections],
    thresholds: Sequence[float],
    protocol: str | None = None,
    max_detections: int | None = None,
    radius: float | None = None,
) -> Scores:
    """The protocol's scores, with the errors of the counts that `predict` would give at `thresholds`.

    `detections` are those of `Detector.for_scoring`, and `distinct` is `one_per_object` of each.
    """
    if choose_protocol(split, protocol, radius) == POINTS:
        scores = score(split, distinct, protocol, max_detections, radius=radius, thresholds=thresholds)
    else:
        scores = score(split, detections, protocol, max_detections)
    return scores if scores.counts else replace(scores, counts=counts_at(split, distinct, thresholds, radius))


def main_scores(spec: ModelSpec, split: Split, detections: Sequence[Detections]) -> Scores:
    """Under the protocol that `test` would choose, of `Detector.for_scoring`'s detections."""
    thresholds, protocol = stored_thresholds([spec], spec.classes), POINTS if spec.geometry == "point" else None
    return score_split(split, detections, list(map(one_per_object, detections)), thresholds.tolist(), protocol)
