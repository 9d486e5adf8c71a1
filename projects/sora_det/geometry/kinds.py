"""Upright boxes, oriented boxes and points behind one interface, which NMS, TTA, fusion and tiling work through.

Objects are the rows of a float array whose columns only their `Geometry` interprets.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np

from sora_det.geometry import boxes, oriented
from sora_det.geometry.nms import Pairs, nms, overlapping_pairs
from sora_det.geometry.oriented_nms import OrientedSearch

GeometryName = Literal["box", "point", "oriented"]


class Geometry(ABC):
    """The operations on one kind of object. The defaults suit rows of xyxy; a kind with other rows replaces them."""

    columns = 4
    """The length of a row."""

    @abstractmethod
    def overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """From 0 for objects that lie apart to 1 for equal ones. `a` and `b` broadcast."""

    @abstractmethod
    def clip(self, rows: np.ndarray, width: float, height: float) -> np.ndarray:
        """The objects, cut to an image."""

    @abstractmethod
    def coverage(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The share of the smaller of two objects that lies inside the other."""

    def bounds(self, rows: np.ndarray) -> np.ndarray:
        """`(N, 4)`, xyxy. Objects whose bounds lie apart do not overlap."""
        return rows

    def corners(self, rows: np.ndarray) -> np.ndarray:
        """`(N, 4, 2)`: x and y of each box's corners, clockwise on the image."""
        return rows[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]

    def centres(self, rows: np.ndarray) -> np.ndarray:
        """`(N, 2)`, x and y."""
        return (rows[..., :2] + rows[..., 2:]) / 2

    def sides(self, rows: np.ndarray) -> np.ndarray:
        """`(N,)`: the root of each object's area."""
        return np.sqrt(boxes.area(rows))

    def scale(self, rows: np.ndarray, x: float, y: float) -> np.ndarray:
        return rows * np.array([x, y, x, y], rows.dtype)

    def shift(self, rows: np.ndarray, x: float, y: float) -> np.ndarray:
        """In float64, since float32 is coarse far into a large raster."""
        return rows + np.array([x, y, x, y], np.float64)

    def mirror(self, rows: np.ndarray, width: float) -> np.ndarray:
        """The objects of an image of this width, once left and right are swapped."""
        left, top, right, bottom = rows.T
        return np.stack([width - right, top, width - left, bottom], 1)

    def mean(self, rows: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """float64, `count` rows: the weighted mean of each group's objects."""
        sums = np.stack([np.bincount(groups, column * weights.astype(np.float64), count) for column in rows.T], 1)
        return sums / np.maximum(np.bincount(groups, weights, count), 1e-300)[:, None]

    def pairs(self, rows: np.ndarray, labels: np.ndarray, min_overlap: float = 0.0) -> Pairs:
        """Indices `first < second` of every two objects of one label whose overlap is above `min_overlap`."""
        first, second = overlapping_pairs(self.bounds(rows), labels)
        close = self.overlap(rows[first], rows[second]) > min_overlap
        return first[close], second[close]

    def nms(self, rows: np.ndarray, labels: np.ndarray, max_overlap: float, limit: int | None = None) -> np.ndarray:
        """Indices of the first `limit` objects that class-wise NMS keeps. Objects come best first."""
        return nms(rows, labels, max_overlap, limit, self.pairs)


class UprightBoxes(Geometry):
    """Rows of xyxy, compared by IoU."""

    def overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return boxes.iou(a, b)

    def clip(self, rows: np.ndarray, width: float, height: float) -> np.ndarray:
        return boxes.clip(rows, width, height)

    def coverage(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return boxes.intersection(a, b) / np.maximum(np.minimum(boxes.area(a), boxes.area(b)), 1e-12)

    def pairs(self, rows: np.ndarray, labels: np.ndarray, min_overlap: float = 0.0) -> Pairs:
        return overlapping_pairs(rows, labels, min_overlap)


class Points(Geometry):
    """Rows of xyxy whose centre is the point, compared by distance.

    The box is the yardstick: overlap falls from 1 to 0 as the distance grows to the two boxes' mean side.
    """

    def overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        distance = np.linalg.norm(self.centres(a) - self.centres(b), axis=-1)
        return np.maximum(1 - 2 * distance / np.maximum(self.sides(a) + self.sides(b), 1e-12), 0)

    def clip(self, rows: np.ndarray, width: float, height: float) -> np.ndarray:
        """Cutting a box would move its point, so a point outside is moved to the edge with its box."""
        centres = self.centres(rows)
        return rows + np.tile(centres.clip(0, np.array([width, height], rows.dtype)) - centres, 2)

    def coverage(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """A point has no inside."""
        return np.zeros(np.broadcast_shapes(a.shape, b.shape)[:-1])


class OrientedBoxes(Geometry):
    """Rows of centre x, centre y, width, height and angle, as in `geometry.oriented`, compared by exact IoU."""

    columns = 5

    def overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return oriented.iou(a, b)

    def clip(self, rows: np.ndarray, width: float, height: float) -> np.ndarray:
        """Boxes may reach over the edge, as their labels do. One whose centre is outside shrinks to what is visible."""
        outside = ((rows[:, :2] < 0) | (rows[:, :2] > (width, height))).any(1)
        clipped = rows.copy()
        clipped[outside] = oriented.clip(rows[outside], np.array([0, 0, width, height]))
        return oriented.canonical(clipped)

    def coverage(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return oriented.intersection(a, b) / np.maximum(np.minimum(oriented.area(a), oriented.area(b)), 1e-12)

    def bounds(self, rows: np.ndarray) -> np.ndarray:
        return oriented.bounds(rows)

    def corners(self, rows: np.ndarray) -> np.ndarray:
        return oriented.corners(rows)

    def centres(self, rows: np.ndarray) -> np.ndarray:
        return rows[..., :2]

    def sides(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(oriented.area(rows))

    def scale(self, rows: np.ndarray, x: float, y: float) -> np.ndarray:
        return oriented.scale(rows, x, y)

    def shift(self, rows: np.ndarray, x: float, y: float) -> np.ndarray:
        return rows + np.array([x, y, 0, 0, 0], np.float64)

    def mirror(self, rows: np.ndarray, width: float) -> np.ndarray:
        return oriented.canonical(np.column_stack([width - rows[:, 0], rows[:, 1:4], -rows[:, 4]]))

    def mean(self, rows: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """The boxes of a group are first described alike, so the mean is the same for any of their descriptions."""
        alike = oriented.aligned(rows, oriented.mean_angles(rows[:, 4], weights, groups, count)[groups])
        return oriented.canonical(super().mean(alike, weights, groups, count))

    def pairs(self, rows: np.ndarray, labels: np.ndarray, min_overlap: float = 0.0) -> Pairs:
        if min_overlap <= 0:  # no bound on the distance of centres
            return super().pairs(rows, labels, min_overlap)
        return OrientedSearch(rows, labels, min_overlap).pairs()

    def nms(self, rows: np.ndarray, labels: np.ndarray, max_overlap: float, limit: int | None = None) -> np.ndarray:
        return OrientedSearch(rows, labels, max_overlap).nms(limit)


GEOMETRIES: dict[GeometryName, Geometry] = {"box": UprightBoxes(), "point": Points(), "oriented": OrientedBoxes()}
