"""Weighted boxes fusion (Solovyev, Wang and Gabruseva, 2021): several predictions for one image become one.

A box joins the best box that it overlaps, where the paper compares it with a running mean; and a prediction's weaker
boxes in a cluster move the box but do not lower the score.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import class_places
from sora_det.geometry.detections import Detections, best_first
from sora_det.geometry.nms import survivors

FUSION_IOU = 0.67


def joint_classes(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The first list, and then the names that others add. Letter case does not count."""
    added = {normalise_name(name): name for names in reversed(lists[1:]) for name in names}
    known = set(map(normalise_name, lists[0]))
    order = dict.fromkeys(normalise_name(name) for names in lists[1:] for name in names)
    return (*lists[0], *(added[key] for key in order if key not in known))


def weighted_box_fusion(
    predictions: Sequence[Detections], classes: tuple[str, ...], iou: float = FUSION_IOU
) -> Detections:
    """Score-weighted mean boxes, best first. A score is the mean over the predictions that know the class."""
    geometry, kind = predictions[0].geometry, predictions[0].kind
    places = [class_places(prediction.classes, classes) for prediction in predictions]
    scores = np.concatenate([prediction.scores for prediction in predictions])
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    boxes = np.concatenate([prediction.boxes for prediction in predictions])[order]
    labels = np.concatenate([place[prediction.labels] for place, prediction in zip(places, predictions, strict=True)])[
        order
    ]
    voters = np.repeat(np.arange(len(predictions)), [len(prediction) for prediction in predictions])[order]

    first, second = kind.pairs(boxes, labels, iou)
    leads = survivors(len(scores), first, second)
    leaders = np.arange(len(scores))
    np.minimum.at(leaders, second[leads[first]], first[leads[first]])
    clusters = (np.cumsum(leads) - 1)[leaders]

    votes = np.zeros((leads.sum(), len(predictions)), np.float32)
    np.maximum.at(votes, (clusters, voters), scores)
    voters_per_class = np.bincount(np.concatenate(places), minlength=len(classes)).astype(np.float32)
    means = kind.mean(boxes, scores, clusters, len(votes)).astype(np.float32)
    fused_scores = votes.sum(1) / voters_per_class[labels[leads]]
    skipped = sum(prediction.skipped for prediction in predictions) / len(predictions)
    return best_first(Detections(means, fused_scores, labels[leads], classes, geometry, skipped=skipped))
