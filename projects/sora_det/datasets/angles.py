"""What the angles of a data set's labels say: whether it has any, which classes are round, and which way is up."""

from __future__ import annotations

import numpy as np

from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.objects import Objects

OBLIQUE_ROTATION = 10
"""Degrees. A gimbal keeps the horizon level, so an oblique view is hardly ever turned further."""

_LEVEL = np.radians(1)
_SQUARE = 1.2
_LEAST_OBJECTS = 30
_SAMPLED_ROWS = 2000
_MOST_COCO_ROWS = 50_000


def is_rotated(boxes: np.ndarray) -> np.ndarray:
    """Which of `(N, 5)` oriented boxes lie over a degree off the image's axes."""
    return np.abs(np.sin(2 * boxes[:, 4])) > np.sin(2 * _LEVEL)


def count_rotated(split: Split) -> int:
    """The objects that were drawn as a rotated box, or as a polygon whose least rectangle is one."""
    if split.polygons is None:
        return 0
    return int(np.count_nonzero(is_rotated(split.oriented_boxes()) & (split.kinds == Kind.OBJECT)))


def seems_rotated(split: Split) -> bool:
    """Whether a sample of the labels has rotated ones. A large COCO file is not read again for its polygons."""
    if split.angles is not None and (np.abs(np.sin(2 * split.angles)) > np.sin(2 * _LEVEL)).any():
        return True
    if split.polygons is None or (split.format in ("coco", "mixed") and len(split.boxes) > _MOST_COCO_ROWS):
        return False
    rows = np.flatnonzero(np.diff(split.polygons.offsets))
    rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    return bool(is_rotated(split.polygons.take(rows).rectangles(split.boxes[rows])).any())


def round_classes(split: Split) -> np.ndarray:
    """bool `(C,)`: the classes labelled with upright squares nine times in ten, as storage tanks are.

    Such a label shows no angle, and rotating it would teach one that cannot be seen.
    """
    boxes, labels = _labels(split)
    squares = ~is_rotated(boxes) & (boxes[:, 2] < _SQUARE * boxes[:, 3])
    counts = np.bincount(labels, minlength=len(split.classes))
    return (counts >= _LEAST_OBJECTS) & (np.bincount(labels, squares, len(counts)) >= 0.9 * counts)


def choose_rotation(split: Split) -> int:
    """The largest rotation that suits the images, in degrees.

    From straight above, objects lie at any angle. In an oblique view people stand upright and cars look flat, so
    some class's long sides keep to one axis of the image. Images of known resolution are always from above.
    """
    boxes, labels = _labels(split)
    if not is_rotated(boxes).any():
        return 0
    if split.gsds is not None and np.isfinite(split.gsds).mean() > 0.5:
        return 180
    long = boxes[:, 2] >= _SQUARE * boxes[:, 3]
    counts = np.bincount(labels[long], minlength=len(split.classes))
    leaning = np.abs(np.bincount(labels[long], np.cos(2 * boxes[long, 4]), len(counts)))
    common = counts >= max(_LEAST_OBJECTS, len(labels) / 20)
    return OBLIQUE_ROTATION if (common & (leaning > 0.5 * counts)).any() else 180


def _labels(split: Split) -> tuple[np.ndarray, np.ndarray]:
    objects = Objects.of(split.as_oriented())
    assert objects.oriented is not None
    return objects.oriented, objects.labels
