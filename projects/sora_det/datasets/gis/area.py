"""The labelled area of a raster, on a coarse grid. Outside it nothing is known: that is not background."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize
from scipy.spatial import KDTree

_MAX_CELLS = 2048
_GAPS = 4
"""Labels count as one labelled area across twice this many of their usual gaps, or of their own sides."""


@dataclass(frozen=True, eq=False)
class AreaGrid:
    """`cells` is bool; each is a square of `step` pixels, which is a power of two."""

    cells: np.ndarray
    step: int

    @classmethod
    def empty(cls, shape: tuple[int, int]) -> AreaGrid:
        step = 2 ** max(3, math.ceil(math.log2(max(shape) / _MAX_CELLS)))
        return cls(np.zeros((-(-shape[0] // step), -(-shape[1] // step)), bool), step)

    @classmethod
    def of_polygons(cls, shape: tuple[int, int], polygons: Any) -> AreaGrid:
        """The cells whose centres lie in these shapely polygons, which are in pixels."""
        area = cls.empty(shape)
        if polygons := [each for each in np.ravel(polygons) if not each.is_empty]:
            area.cells[:] = rasterize(polygons, area.cells.shape, transform=Affine.scale(area.step))
        return area

    @classmethod
    def around(cls, shape: tuple[int, int], boxes: np.ndarray) -> AreaGrid:
        """The labels' boxes, and the ground between those that are near each other: a morphological closing."""
        area = cls.empty(shape)
        if not len(boxes):
            return area
        centres, side = (boxes[:, :2] + boxes[:, 2:]) / 2, float(np.median(boxes[:, 2:] - boxes[:, :2]))
        gap = float(np.percentile(KDTree(centres).query(centres, k=2)[0][:, 1], 75)) if len(boxes) > 1 else 0
        reach = min(_GAPS * max(gap, side, area.step) / area.step, _MAX_CELLS / 2)
        pad = math.ceil(reach) + 2
        free = np.ones(np.add(area.cells.shape, 2 * pad), np.uint8)
        # A quarter of a side beyond a box does not yet reach the centre of an unlabelled neighbour.
        grown = (boxes + np.array([-1, -1, 1, 1]) * max(side, 0 if side else gap) / 4) / area.step + pad
        for x1, y1, x2, y2 in np.hstack([np.floor(grown[:, :2]), np.ceil(grown[:, 2:])]).clip(0).astype(int).tolist():
            free[y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)] = 0
        near = cv2.distanceTransform(free, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= reach
        closed = cv2.distanceTransform(near.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) > reach
        area.cells[:] = (closed | (free == 0))[pad:-pad, pad:-pad]
        return area

    def without(self, other: AreaGrid) -> AreaGrid:
        return AreaGrid(self.cells & ~other.cells, self.step)

    def holds(self, points: np.ndarray) -> np.ndarray:
        """bool `(N,)`, for `(N, 2)` x and y."""
        columns, rows = np.clip(points // self.step, 0, np.array(self.cells.shape[::-1]) - 1).astype(int).T
        return self.cells[rows, columns]

    def windows(self, side: int, shape: tuple[int, int]) -> list[tuple[int, int, int, int]]:
        """Left, top, width and height of the area's part of each square of a grid."""
        count, windows = max(1, side // self.step), []
        for row in range(0, self.cells.shape[0], count):
            for column in range(0, self.cells.shape[1], count):
                x, y, width, height = cv2.boundingRect(
                    np.ascontiguousarray(self.cells[row : row + count, column : column + count]).view(np.uint8)
                )
                left, top = (column + x) * self.step, (row + y) * self.step
                if width:
                    windows.append(
                        (left, top, min(width * self.step, shape[1] - left), min(height * self.step, shape[0] - top))
                    )
        return windows

    def gaps(self, window: tuple[int, int, int, int]) -> np.ndarray:
        """float64 `(M, 4)`: rectangles that cover what a window has outside the area, in its own pixels."""
        left, top, width, height = np.array(window) / self.step
        outside = ~self.cells[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
        rectangles: list[tuple[int, int, int, int]] = []
        started: dict[tuple[int, int], int] = {}
        edges = np.diff(np.pad(outside, ((0, 1), (1, 1))), axis=1) if outside.any() else ()
        for row, changes in enumerate(edges):
            runs = dict.fromkeys(map(tuple, np.flatnonzero(changes).reshape(-1, 2).tolist()))
            rectangles += [(run[0], started.pop(run), run[1], row) for run in list(started) if run not in runs]
            started |= {run: row for run in runs if run not in started}  # type: ignore[misc]
        return np.minimum(np.reshape(rectangles, (-1, 4)) * float(self.step), np.tile(window[2:], 2))

    def share(self, window: tuple[int, int, int, int]) -> float:
        """How much of a window lies in the area."""
        left, top, width, height = np.array(window) / self.step
        return float(self.cells[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)].mean())


def window_polygon(window: tuple[int, int, int, int]) -> shapely.Polygon:
    return shapely.box(window[0], window[1], window[0] + window[2], window[1] + window[3])
