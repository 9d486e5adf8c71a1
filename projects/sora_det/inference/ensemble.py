"""Weighted boxes fusion (Solovyev, Wang and Gabruseva, 2021): several opinions on one image become one.

A box joins the best box that it overlaps, where the paper compares it with a running mean; and a voter's weaker
boxes in a cluster move the box but do not lower the score.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sora_det.common.detections import Detections
from sora_det.common.nms import overlapping_pairs, survivors
from sora_det.datasets.annotations import class_places, fold

FUSION_IOU = 0.67


def joint_classes(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """The first list, and then the names that others add. Letter case does not count."""
    added = {fold(name): name for names in reversed(lists[1:]) for name in names}
    known = set(map(fold, lists[0]))
    order = dict.fromkeys(fold(name) for names in lists[1:] for name in names)
    return (*lists[0], *(added[key] for key in order if key not in known))


def fuse_boxes(opinions: Sequence[Detections], classes: tuple[str, ...], iou: float = FUSION_IOU) -> Detections:
    """Score-weighted mean boxes, best first. A score is the mean over the voters that know the class, found or not."""
    places = [class_places(opinion.classes, classes) for opinion in opinions]
    scores = np.concatenate([opinion.scores for opinion in opinions])
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    boxes = np.concatenate([opinion.boxes for opinion in opinions])[order]
    labels = np.concatenate([place[opinion.labels] for place, opinion in zip(places, opinions, strict=True)])[order]
    voters = np.repeat(np.arange(len(opinions)), [len(opinion) for opinion in opinions])[order]

    first, second = overlapping_pairs(boxes, labels, iou)
    leads = survivors(len(scores), first, second)
    leaders = np.arange(len(scores))
    np.minimum.at(leaders, second[leads[first]], first[leads[first]])
    clusters = (np.cumsum(leads) - 1)[leaders]

    votes = np.zeros((leads.sum(), len(opinions)), np.float32)
    np.maximum.at(votes, (clusters, voters), scores)
    electorate = np.bincount(np.concatenate(places), minlength=len(classes)).astype(np.float32)
    means = mean_boxes(boxes, scores, clusters, len(votes)).astype(np.float32)
    return best_first(Detections(means, votes.sum(1) / electorate[labels[leads]], labels[leads], classes))


def mean_boxes(boxes: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """float64 `(count, 4)`: the weighted mean of each group's boxes."""
    sums = np.stack([np.bincount(groups, side * weights.astype(np.float64), count) for side in boxes.T], 1)
    return sums / np.maximum(np.bincount(groups, weights, count), 1e-300)[:, None]


def best_first(found: Detections) -> Detections:
    return found[np.argsort(-found.scores, kind="stable")]


def concatenate(parts: Sequence[Detections], classes: tuple[str, ...]) -> Detections:
    parts = [Detections.empty(classes), *parts]
    boxes, scores, labels = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("boxes", "scores", "labels")
    )
    return Detections(boxes, scores, labels, classes)
