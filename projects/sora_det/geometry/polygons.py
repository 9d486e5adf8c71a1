"""Exact areas and overlaps of polygons, such as labelled quadrilaterals.

A polygon is `(..., K, 2)`: x and y of its corners, in either direction. It may be concave, but may not cross itself.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

ROUNDING = 1e-14
"""A shared area below this share of the squared size of the shapes is rounding error, and counts as 0."""

_PAIRS_AT_ONCE = 2048  # keeps the intermediate arrays in the processor's cache


def area(polygons: np.ndarray) -> np.ndarray:
    """float64 `(...)`, by the shoelace formula."""
    x, y = np.moveaxis(polygons - polygons[..., :1, :].astype(np.float64), -1, 0)
    return np.abs((x[..., :-1] * y[..., 1:] - x[..., 1:] * y[..., :-1]).sum(-1)) / 2


def bounds(polygons: np.ndarray) -> np.ndarray:
    """`(..., 4)`, xyxy."""
    return np.concatenate([polygons.min(-2), polygons.max(-2)], -1)


def intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """float64 shared area of `a` and `b`, whose leading axes broadcast: `a[first]`, `b[second]` for a pair list."""
    return pairwise(_intersection, a, b, item_axes=2)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union, broadcasting like `intersection`; 0 where both polygons are empty."""
    shared = intersection(a, b)
    return np.minimum(shared / np.maximum(area(a) + area(b) - shared, 1e-12), 1)


def pairwise(
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray], a: np.ndarray, b: np.ndarray, item_axes: int
) -> np.ndarray:
    """Broadcast all but the last `item_axes`, and call `measure` on float64 chunks with their axes reversed."""
    shape = np.broadcast_shapes(a.shape[:-item_axes], b.shape[:-item_axes])
    a, b = (np.broadcast_to(x, shape + x.shape[-item_axes:]).reshape(-1, *x.shape[-item_axes:]) for x in (a, b))
    values = np.empty(len(a))
    for start in range(0, len(a), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        values[part] = measure(*(np.ascontiguousarray(x[part].T, np.float64) for x in (a, b)))
    return values.reshape(shape)


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of `(2, K, N)` polygons.

    A polygon is the signed sum of the regions under its edges, so the shared area is a signed sum over pairs of edges
    of the area under the lower one. As min(f, g) = (f + g - |f - g|) / 2, and f and g cancel around a closed outline,
    only the area between the two edges is left. No corner is classed as inside or outside, so touching and
    coincident edges need no special case.
    """
    a, b = a - a[:, :1], b - a[:, :1]
    ax, ay, a_end, a_slope = (column[:, None] for column in _edges(a))
    bx, by, b_end, b_slope = _edges(b)
    left = np.maximum(np.minimum(ax, a_end), np.minimum(bx, b_end))
    right = np.minimum(np.maximum(ax, a_end), np.maximum(bx, b_end))
    first, last = (ay + (x - ax) * a_slope - by - (x - bx) * b_slope for x in (left, right))
    total = np.abs(first) + np.abs(last)
    mean_gap = total / 2 + np.minimum(first * last, 0) / np.maximum(total, 1e-300)
    signed = np.sign(a_end - ax) * np.sign(b_end - bx) * np.maximum(right - left, 0) * mean_gap
    shared = np.abs(signed.sum((0, 1))) / 2
    size = np.maximum(np.abs(a).max((0, 1)), np.abs(b).max((0, 1)))
    return np.where(shared > ROUNDING * size**2, shared, 0)


def _edges(polygons: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each edge's first x and y, last x, and slope. A vertical edge has no area under it, so any slope will do."""
    (x, y), (x_end, y_end) = polygons, np.roll(polygons, -1, 1)
    return x, y, x_end, (y_end - y) / np.where(x_end == x, 1, x_end - x)
