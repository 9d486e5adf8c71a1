"""Upright boxes, oriented boxes and points behind one interface, which NMS, TTA, fusion and tiling work through.

Objects are the rows of a float array whose columns only their `Geometry` interprets.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np

from sora_det.geometry import boxes, oriented
from sora_det.geometry.boxes import OUTWARD, largest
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

    def areas(self, rows: np.ndarray) -> np.ndarray:
        return boxes.area(rows)

    def intersection(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The area that two boxes share. `a` and `b` broadcast."""
        return boxes.intersection(a, b)

    def coverage(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The share of the smaller of two objects that lies inside the other."""
        return self.intersection(a, b) / np.maximum(np.minimum(self.areas(a), self.areas(b)), 1e-12)

    def crop(self, rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """The box around the part of each box that lies in its frame. `frames` is xyxy, `(4,)` or `(N, 4)`."""
        return rows.clip(frames[..., [0, 1, 0, 1]], frames[..., [2, 3, 2, 3]])

    def union(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """`count` rows: the box of each group's object, from the boxes of its pieces. No group is empty."""
        return largest(rows * OUTWARD, groups, count) * OUTWARD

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
        return np.sqrt(self.areas(rows))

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
        """Oriented boxes reach over the edge, as their labels do. `crop` gives the visible part."""
        return oriented.canonical(rows)

    def areas(self, rows: np.ndarray) -> np.ndarray:
        return oriented.area(rows)

    def intersection(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return oriented.intersection(a, b)

    def crop(self, rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
        return oriented.clip(rows, frames)

    def union(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        united = np.empty((count, self.columns))
        united[groups] = rows
        sizes = np.bincount(groups, minlength=count)
        order, ends = np.argsort(groups, kind="stable"), np.cumsum(sizes)
        for group in np.flatnonzero(sizes > 1):
            united[group] = oriented.union(rows[order[ends[group] - sizes[group] : ends[group]]])
        return united

    def bounds(self, rows: np.ndarray) -> np.ndarray:
        return oriented.bounds(rows)

    def corners(self, rows: np.ndarray) -> np.ndarray:
        return oriented.corners(rows)

    def centres(self, rows: np.ndarray) -> np.ndarray:
        return rows[..., :2]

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
