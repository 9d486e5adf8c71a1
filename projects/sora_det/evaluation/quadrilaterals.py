"""Quadrilaterals as files give them. Labels and other detectors' results need not be rectangles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from sora_det.geometry import oriented
from sora_det.geometry.detections import Detections
from sora_det.geometry.polygons import area

_ORDERS = np.array([[0, 1, 3, 2], [0, 2, 1, 3]])
_ROUNDING = 1e-3  # of an area


@dataclass(frozen=True, eq=False)
class QuadrilateralDetections(Detections):
    """Oriented detections whose `boxes` are the least rectangles around their `polygons`.

    Attributes:
        given: the `boxes` as they were read, and their quadrilaterals. A copy with other boxes is plain rectangles.
    """

    given: tuple[np.ndarray, np.ndarray] = field(kw_only=True)

    @property
    def polygons(self) -> np.ndarray:
        return self.given[1] if self.boxes is self.given[0] else super().polygons

    def __getitem__(self, keep: np.ndarray | slice) -> Detections:
        boxes = self.boxes[keep]
        return replace(
            self, boxes=boxes, scores=self.scores[keep], labels=self.labels[keep], given=(boxes, self.polygons[keep])
        )


def with_quadrilaterals(detections: Detections, polygons: np.ndarray) -> Detections:
    """Oriented `detections` with the `(N, 4, 2)` corners that they were fitted to."""
    return QuadrilateralDetections(**vars(detections), given=(detections.boxes, uncrossed(polygons)))


def least_rectangles(polygons: np.ndarray) -> np.ndarray:
    """`oriented.from_polygons`, sooner for `(N, 4, 2)` corners of which most are rectangles but for rounding."""
    x, y = (polygons[:, 1] - polygons[:, 0]).T
    rows = oriented.canonical(oriented.enclosing(polygons, np.arctan2(y, x)))
    others = oriented.area(rows) > (1 + _ROUNDING) * area(polygons)
    rows[others] = oriented.from_polygons(polygons[others])
    return rows


def uncrossed(polygons: np.ndarray) -> np.ndarray:
    """`(N, 4, 2)` corners, with those that were listed crosswise, as in a Z, put in order around their outline."""
    x, y = (np.roll(polygons, -1, 1) - polygons).T
    turns = x * np.roll(y, -1, 0) - y * np.roll(x, -1, 0)
    crossed = np.flatnonzero(((turns > 0).sum(0) == 2) & ((turns < 0).sum(0) == 2))
    if len(crossed):
        polygons, others = polygons.copy(), polygons[crossed][:, _ORDERS]
        polygons[crossed] = others[np.arange(len(crossed)), area(others).argmax(1)]
    return polygons
