"""Arithmetic on oriented boxes.

A box is a row of five: centre x, centre y, width, height, and the angle of the width's side in radians, clockwise on
the image (y down). Swapping the sides and adding a quarter turn describes the same box. Every function takes any
description; `canonical` picks one.
"""

from __future__ import annotations

import numpy as np

from sora_det.geometry.polygons import ROUNDING, pairwise

_QUARTER = np.pi / 2
_ALONG = np.array([-0.5, 0.5, 0.5, -0.5])
_ACROSS = np.array([-0.5, -0.5, 0.5, 0.5])
_NEXT = [1, 2, 3, 0]


def from_xyxy(boxes: np.ndarray) -> np.ndarray:
    """`(..., 4)` upright boxes as `(..., 5)` rows with an angle of 0."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(low + high) / 2, high - low, np.zeros_like(low[..., :1])], -1)


def unrotated(rows: np.ndarray) -> np.ndarray:
    """`(..., 4)`, xyxy: each box turned upright about its centre."""
    return np.concatenate([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2], -1)


def from_polygons(polygons: np.ndarray) -> np.ndarray:
    """float64 `(N, 5)`, canonical: the rectangle of least area around each of `(N, K, 2)` points, in any order.

    One of its sides runs through two of the points. Every two are tried, so K should be small.
    """
    points = np.asarray(polygons, np.float64)
    best = np.zeros((len(points), 5))
    least = np.full(len(points), np.inf)
    for first, second in zip(*np.triu_indices(points.shape[1], 1), strict=True):
        x, y = (points[:, second] - points[:, first]).T
        rows = enclosing(points, np.arctan2(y, x))
        better = ~(area(rows) >= least)
        best[better], least[better] = rows[better], area(rows)[better]
    return canonical(best)


def from_skewed(outlines: np.ndarray) -> np.ndarray:
    """`(..., 5)`, canonical: boxes from their `(..., 4, 2)` corners, in order, after a stretch or a change of view.

    Such a box is skewed. Its longer midline gives the length and the angle, and its area the width.
    """
    a, b, c, d = np.moveaxis(outlines, (-2, -1), (0, 1))
    first, second = (b - a + c - d) / 2, (d - a + c - b) / 2
    x, y = np.where(np.hypot(*first) >= np.hypot(*second), first, second)
    length, size = np.hypot(x, y), np.abs(first[0] * second[1] - first[1] * second[0])
    return canonical(np.stack([*(a + b + c + d) / 4, length, size / np.maximum(length, 1e-12), np.arctan2(y, x)], -1))


def enclosing(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """float64 `(N, 5)`: the least box at each of N angles around each of `(N, K, 2)` points."""
    origin = points[:, 0].astype(np.float64)
    x, y = (points - origin[:, None]).T
    along, across = _turned(x, y, -angles)
    (left, right), (top, bottom) = ((values.min(0), values.max(0)) for values in (along, across))
    x, y = _turned((left + right) / 2, (top + bottom) / 2, angles)
    return np.stack([origin[:, 0] + x, origin[:, 1] + y, right - left, bottom - top, angles], 1)


def canonical(rows: np.ndarray) -> np.ndarray:
    """The same boxes with the long side as width, and an angle from -pi/2 up to pi/2."""
    x, y, width, height, angle = np.moveaxis(rows, -1, 0)
    angle = np.where(height > width, angle + _QUARTER, angle)
    angle = angle - np.pi * np.floor(angle / np.pi + 0.5)
    return np.stack([x, y, np.maximum(width, height), np.minimum(width, height), angle], -1)


def corners(rows: np.ndarray) -> np.ndarray:
    """float64 `(..., 4, 2)`, clockwise on the image. At an angle of 0 the first is the top left."""
    x, y, width, height, angle = np.moveaxis(rows.astype(np.float64), -1, 0)[..., None]
    right, down = _turned(_ALONG * width, _ACROSS * height, angle)
    return np.stack([x + right, y + down], -1)


def bounds(rows: np.ndarray) -> np.ndarray:
    """`(..., 4)`, xyxy."""
    cos, sin = np.abs(np.cos(rows[..., 4:])), np.abs(np.sin(rows[..., 4:]))
    reach = (rows[..., 2:4] * cos + rows[..., 3:1:-1] * sin) / 2
    return np.concatenate([rows[..., :2] - reach, rows[..., :2] + reach], -1)


def area(rows: np.ndarray) -> np.ndarray:
    """float64 areas; 0 for a box with a negative side."""
    return np.maximum(rows[..., 2], 0).astype(np.float64) * np.maximum(rows[..., 3], 0)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """float64 shared area of `a` and `b`, which broadcast. Several times as fast as for general polygons."""
    return pairwise(_intersection, a, b, item_axes=1)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, broadcasting like `intersection`; 0 where both boxes are empty."""
    shared = intersection(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-12)


def relative_intersection(pairs: np.ndarray) -> np.ndarray:
    """The shared area of N pairs, in their dtype: the integral of y dx around one box, clamped to the other.

    `pairs` is `(8, N)`: the half width and half height of A, those of B, and then, along A's axes, B's centre and the
    cosine and sine of its angle.
    """
    right, bottom, b_along, b_across, centre_x, centre_y, cos, sin = pairs
    along, across = (2 * signs[:, None].astype(pairs.dtype) for signs in (_ALONG, _ACROSS))
    x = along * (b_along * cos) - across * (b_across * sin) + centre_x
    y = along * (b_along * sin) + across * (b_across * cos) + centre_y
    run = x[_NEXT] - x
    slope = (y[_NEXT] - y) / (run + (run == 0))
    start = np.minimum(np.maximum(x, -right), right)
    stop = start[_NEXT]
    first, last = y + (start - x) * slope, y + (stop - x) * slope
    low, high = np.minimum(first, last), np.maximum(first, last)
    # The edge's mean clamped y, from the shares of it that pass above A, below it, and through it.
    rise = high - low + 1e-20
    above, below = ((beyond / rise).clip(0, 1) for beyond in (-bottom - low, high - bottom))
    through = (np.minimum(np.maximum(low, -bottom), bottom) + np.minimum(np.maximum(high, -bottom), bottom)) / 2
    return ((start - stop) * ((below - above) * bottom + (1 - above - below) * through)).sum(0)


def scale(rows: np.ndarray, x: float, y: float) -> np.ndarray:
    """Canonical boxes in an image stretched by these factors. Unequal factors skew a box: see `from_skewed`."""
    return from_skewed(corners(rows) * (x, y)).astype(rows.dtype)


def clip(rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The least box, at the same angle, around the part of each of `(N, 5)` boxes that lies in its xyxy frame.

    `frames` is `(4,)` or `(N, 4)`, and may be infinite. A box that only has a corner outside stays as it is, as the
    object in it may well be whole. One that lies outside becomes an empty box on the frame's edge.
    """
    frames, extents = np.broadcast_to(frames, (len(rows), 4)), bounds(rows)
    crossing = np.flatnonzero(((extents[:, :2] < frames[:, :2]) | (extents[:, 2:] > frames[:, 2:])).any(1))
    clipped = rows.copy()
    if len(crossing):
        clipped[crossing] = _clip(rows[crossing].astype(np.float64), frames[crossing])
    return clipped


def union(pieces: np.ndarray) -> np.ndarray:
    """`(5,)`, canonical: the box of one object, from the `(N, 5)` boxes of its pieces.

    It has the angle of the least rectangle around them all. Its extent is that of the middles of their sides, which a
    slightly turned piece does not push outward as it does its corners.
    """
    import cv2

    outlines = corners(pieces)
    degrees = cv2.minAreaRect((outlines.reshape(-1, 2) - pieces[0, :2]).astype(np.float32))[2]
    return canonical(enclosing((outlines + outlines[:, _NEXT]).reshape(1, -1, 2) / 2, np.radians([degrees]))[0])


def aligned(rows: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The description of each of `(N, 5)` boxes whose angle is nearest to the one given."""
    turns = np.round((rows[:, 4] - angles) / _QUARTER)
    sides = np.where(turns[:, None] % 2 == 1, rows[:, 3:1:-1], rows[:, 2:4])
    return np.column_stack([rows[:, :2], sides, rows[:, 4] - turns * _QUARTER])


def mean_angles(angles: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """`(count,)`: each group's weighted circular mean, where angles a quarter turn apart are equal."""
    sin, cos = (np.bincount(groups, weights * wave(4 * angles.astype(np.float64)), count) for wave in (np.sin, np.cos))
    return np.arctan2(sin, cos) / 4


def _turned(x: np.ndarray, y: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cos, sin = np.cos(angle), np.sin(angle)
    return x * cos - y * sin, x * sin + y * cos


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of `(5, N)` boxes."""
    a_halves, b_halves, turn = np.maximum(a[2:4], 0) / 2, np.maximum(b[2:4], 0) / 2, b[4] - a[4]
    centre = _turned(b[0] - a[0], b[1] - a[1], -a[4])
    shared = relative_intersection(np.stack([*a_halves, *b_halves, *centre, np.cos(turn), np.sin(turn)]))
    shared = np.minimum(shared, 4 * np.minimum(a_halves.prod(0), b_halves.prod(0)))
    return np.where(shared > ROUNDING * (a[2] + a[3]) ** 2, shared, 0)


def _clip(rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The visible part's corners are the ends of the box's edges in the frame, and the frame's corners in it."""
    starts = corners(rows)
    steps = starts[:, _NEXT] - starts
    low, high = np.maximum(frames[:, None, :2], -1e30), np.minimum(frames[:, None, 2:], 1e30)
    to_low, to_high = ((limit - starts) / np.where(steps == 0, 1e-100, steps) for limit in (low, high))
    enter, leave = np.minimum(to_low, to_high).max(2).clip(0, 2), np.maximum(to_low, to_high).min(2).clip(-1, 1)
    frame_corners = np.where(np.stack([_ALONG, _ACROSS], 1) < 0, low, high)
    x, y = (frame_corners - rows[:, None, :2]).T
    along, across = _turned(x, y, -rows[:, 4])
    inside = (np.abs(along) <= rows[:, 2] / 2) & (np.abs(across) <= rows[:, 3] / 2)
    points = np.concatenate([starts + enter[..., None] * steps, starts + leave[..., None] * steps, frame_corners], 1)
    visible = np.concatenate([enter <= leave, enter <= leave, inside.T], 1)
    any_visible = points[np.arange(len(rows)), visible.argmax(1)]
    stand_in = np.where(visible.any(1, keepdims=True), any_visible, rows[:, :2].clip(low[:, 0], high[:, 0]))
    return enclosing(np.where(visible[..., None], points, stand_in[:, None]), rows[:, 4])
