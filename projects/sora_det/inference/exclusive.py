"""One box per object, for counting. Benchmarks reward a second guess at an object, and a count does not."""

from __future__ import annotations

import numpy as np

from sora_det.geometry.detections import Detections, best_first
from sora_det.geometry.nms import Pairs, survivors

SAME_OBJECT_OVERLAP = 0.7
"""Boxes that overlap more show one object, whatever their classes. A rider and a motorbike overlap less."""
NESTED_COVERAGE = 0.95
"""So do two of one class, if more than this share of one lies inside the other. Parked cars, seen aslant, come near."""
PART_COVERAGE, PART_AREA = 0.75, 0.4
"""That share is enough for a box with less than this share of the other's area, which is no neighbour but a part."""


def one_per_object(detections: Detections) -> Detections:
    """The detections, best first, without those that show the same object as a better one that is kept.

    No box depends on a worse one, so a threshold gives the same result before this step as after it.
    """
    detections = best_first(detections)
    return detections[survivors(len(detections), *duplicate_pairs(detections))]


def duplicate_pairs(detections: Detections) -> Pairs:
    """Indices `first < second` of every two detections that show one object."""
    kind, boxes, labels = detections.kind, detections.boxes, detections.labels
    first, second = kind.pairs(boxes, labels)
    sides = kind.sides(boxes)
    is_part = np.minimum(sides[first], sides[second]) ** 2 < PART_AREA * np.maximum(sides[first], sides[second]) ** 2
    nested = kind.coverage(boxes[first], boxes[second]) > np.where(is_part, PART_COVERAGE, NESTED_COVERAGE)
    alike = kind.pairs(boxes, np.zeros_like(labels), SAME_OBJECT_OVERLAP)
    return np.concatenate([first[nested], alike[0]]), np.concatenate([second[nested], alike[1]])
