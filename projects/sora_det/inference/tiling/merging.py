"""Merging the detections of overlapping windows, as they arrive, into one box per object.

Two windows can only be compared where both see the image, so boxes are matched by their overlap within that
region: there, half a car and the whole car agree. Matching is one to one, and never within a window, so
whatever a window tells apart stays apart.

1. Seams. Matched boxes become their mean; a whole box replaces cut ones; pieces without a whole become their union.
2. Scales. If there is an overview, it and the tiles vote on each object, it the more, the larger it sees the object.
3. Soft-NMS lowers the score of what one-to-one matching leaves over beside a better box.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sora_det.geometry.boxes import OUTWARD, largest
from sora_det.geometry.detections import Detections, best_first
from sora_det.geometry.kinds import GEOMETRIES, Geometry, GeometryName
from sora_det.geometry.nms import Pairs
from sora_det.inference.exclusive import duplicate_pairs, one_per_object
from sora_det.inference.tiling.grid import Window

EDGE = 3.0
"""A box that ends this near a seam, in pixels of the network's input, is cut by it."""
SAME_IOU = 0.5
"""Above this, boxes of two windows show one object."""
PIECE_IOU = 0.15
"""Likewise for two pieces, whose boxes agree less: each bounds another part of a slanting object."""
PIECE_TRUST = 0.5
"""What is left of the score of a piece that no other window completes."""
OVERVIEW_SIDES = (5.0, 32.0)
OVERVIEW_SHARES = (0.0, 0.67)
"""The overview's share of the vote on objects of those sides, in pixels of its input."""
VOTE_POWER = 1.5
"""Scores are averaged at this power, so that a sure box outlives a miss at the other scale."""


class _TileBoxes(NamedTuple):
    """N boxes in pixels of the image.

    Attributes:
        frames: `(N, 4)`, the window in which each was seen.
        cuts: bool `(N, 4)`, the sides at which its object may go on beyond the frame.
        views: which window that was.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    frames: np.ndarray
    cuts: np.ndarray
    views: np.ndarray
    overview: np.ndarray

    def take(self, rows: np.ndarray) -> _TileBoxes:
        return _TileBoxes(*(column[rows] for column in self))


class Merger:
    """Collects one image's windows from the top down. It holds only the boxes that a later window could change.

    With `exclusive`, what it finishes has been through `one_per_object`.
    """

    def __init__(
        self,
        windows: Sequence[Window],
        classes: tuple[str, ...],
        geometry: GeometryName = "box",
        *,
        exclusive: bool = False,
    ) -> None:
        self._classes, self._exclusive = classes, exclusive
        self._geometry: GeometryName = geometry
        self._kind = GEOMETRIES[geometry]
        self._overview_scale = next((window.scale for window in windows if window.overview), 0.0)
        self._waiting: list[_TileBoxes] = []
        self._views = 0

    def add(self, window: Window, detections: Detections) -> None:
        """`detections` are in the window's own pixels."""
        frame = np.array([window.left, window.top, window.left + window.width, window.top + window.height], float)
        boxes = self._kind.shift(detections.boxes, window.left, window.top)
        bounds = self._kind.bounds(boxes)
        overlaps = np.array(window.overlaps)
        cuts = ((frame - bounds) * OUTWARD < EDGE / window.scale) & (overlaps > 0)
        # A piece that lies well inside the neighbouring window is seen better there, whatever it is taken for here.
        depths = (frame - bounds[:, [2, 3, 0, 1]]) * OUTWARD
        useful = ~(cuts & (depths < 0.75 * overlaps)).any(1)
        constants = (np.full(len(boxes), value) for value in (self._views, window.overview))
        seen = _TileBoxes(
            boxes, detections.scores, detections.labels, np.tile(frame, (len(boxes), 1)), cuts, *constants
        )
        self._waiting.append(seen.take(useful))
        self._views += 1

    def finish(self, row: float = np.inf) -> Detections:
        """The objects that end above `row`, where the windows that are still to come begin. Best first."""
        if not self._waiting:
            return Detections.empty(self._classes, self._geometry)
        seen = _TileBoxes(*map(np.concatenate, zip(*self._waiting, strict=True)))
        groups = _match(self._kind, seen, seen.labels * 2 + seen.overview, seen.views)
        objects = _stitch(self._kind, seen, groups)
        across = _match(self._kind, objects, objects.labels, objects.overview.astype(np.int64))
        detections, groups = self._vote(objects, across), across[groups]
        unfinished = np.bincount(groups, self._kind.bounds(seen.boxes)[:, 3] > row, len(detections)) > 0
        # At one scale, what a window tells apart keeps its scores, as it would in an image of one window.
        views = np.arange(len(detections)) if self._overview_scale else largest(seen.views, groups, len(detections))
        better, worse = _soft_nms(detections, views)
        unfinished[better[unfinished[worse]]] = True
        if self._exclusive:
            _hold_together(unfinished, *duplicate_pairs(detections))
        self._waiting = [seen.take(unfinished[groups])]
        finished = best_first(detections[~unfinished])
        return one_per_object(finished) if self._exclusive else finished

    def _vote(self, objects: _TileBoxes, groups: np.ndarray) -> Detections:
        count = groups.max(initial=-1) + 1
        whole = ~objects.cuts.any(1)
        sides = largest(self._kind.sides(objects.boxes), groups, count) * self._overview_scale
        share = np.interp(np.log(sides + 1e-9), np.log(OVERVIEW_SIDES), OVERVIEW_SHARES)[groups]
        shares = np.where(objects.overview, np.maximum(share, 1e-3), 1 - share)
        votes = shares * np.where(whole, objects.scores, PIECE_TRUST * objects.scores) ** VOTE_POWER
        boxes = self._kind.mean(objects.boxes, np.where(whole, votes, votes * 1e-6), groups, count)
        scores = (np.bincount(groups, votes, count) ** (1 / VOTE_POWER)).clip(max=1)
        labels = largest(objects.labels, groups, count)
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), labels, self._classes, self._geometry)


def _match(kind: Geometry, seen: _TileBoxes, labels: np.ndarray, views: np.ndarray) -> np.ndarray:
    """A group number for each box. Boxes of one label in two views pair up, the likeliest pairs first."""
    a, b = kind.pairs(seen.boxes, labels)
    apart = views[a] != views[b]
    a, b = a[apart], b[apart]
    # Only where a box is cut does its frame hide part of the other box.
    limits = np.where(seen.cuts, seen.frames, OUTWARD * np.inf)
    both_see = np.minimum(limits[a] * OUTWARD, limits[b] * OUTWARD) * OUTWARD
    box_a, box_b = kind.crop(seen.boxes[a], both_see), kind.crop(seen.boxes[b], both_see)
    shared, area_a, area_b = kind.intersection(box_a, box_b), kind.areas(box_a), kind.areas(box_b)
    visible_iou = shared / np.maximum(area_a + area_b - shared, 1e-12)
    is_cut = np.any(seen.cuts, axis=1)
    agreement = np.where(is_cut[a] | is_cut[b], visible_iou, kind.overlap(seen.boxes[a], seen.boxes[b]))
    inside = shared > 0.8 * np.where(is_cut[a], area_a, area_b)
    pieces = (is_cut[a] & is_cut[b]) | ((is_cut[a] | is_cut[b]) & inside)
    alike = agreement > np.where(pieces, PIECE_IOU, SAME_IOU)
    a, b = a[alike], b[alike]
    order = np.argsort(-(agreement[alike] ** 2) * np.minimum(seen.scores[a], seen.scores[b]), kind="stable")
    return _join(a[order], b[order], views)


def _join(first: np.ndarray, second: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Join the pairs' groups in turn, unless that would put two boxes of one view together."""
    groups, view_of = list(range(len(views))), views.tolist()
    members: dict[int, dict[int, int]] = {}
    for a, b in zip(first.tolist(), second.tolist(), strict=True):
        a, b = groups[a], groups[b]
        ours, theirs = members.get(a) or {view_of[a]: a}, members.get(b) or {view_of[b]: b}
        if ours.keys().isdisjoint(theirs):
            members[a] = ours | theirs
            for box in theirs.values():
                groups[box] = a
    return np.unique(np.array(groups, np.int64), return_inverse=True)[1]


def _stitch(kind: Geometry, seen: _TileBoxes, groups: np.ndarray) -> _TileBoxes:
    count = groups.max(initial=-1) + 1
    whole = ~seen.cuts.any(1)
    has_whole = np.bincount(groups, whole, count) > 0
    frames = GEOMETRIES["box"].union(seen.frames, groups, count)
    boxes = kind.mean(seen.boxes, seen.scores * whole, groups, count)
    pieces = ~has_whole[groups]
    pieced, members = np.unique(groups[pieces], return_inverse=True)
    boxes[pieced] = kind.union(seen.boxes[pieces], members, len(pieced))
    counted = whole | pieces
    scores = np.bincount(groups, seen.scores * counted, count) / np.bincount(groups, counted, count)
    cuts = largest(seen.cuts & (seen.frames == frames[groups]), groups, count) & ~has_whole[:, None]
    labels, views, overview = (largest(column, groups, count) for column in (seen.labels, seen.views, seen.overview))
    return _TileBoxes(boxes, scores, labels, frames, cuts, views, overview)


def _soft_nms(detections: Detections, views: np.ndarray) -> Pairs:
    """Lower, in place, the score of each box that mostly covers a better one of another view.

    Returns the pairs, better and worse.
    """
    a, b = detections.kind.pairs(detections.boxes, detections.labels, SAME_IOU)
    a, b = a[views[a] != views[b]], b[views[a] != views[b]]
    better, worse = np.where(detections.scores[a] >= detections.scores[b], (a, b), (b, a))
    overlaps = np.zeros(len(detections), np.float32)
    np.maximum.at(overlaps, worse, detections.kind.overlap(detections.boxes[better], detections.boxes[worse]))
    detections.scores[:] *= 1 - overlaps
    return better, worse


def _hold_together(unfinished: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Mark, in place, every box that a chain of pairs links to an unfinished one."""
    while (mixed := unfinished[first] != unfinished[second]).any():
        unfinished[first[mixed]] = unfinished[second[mixed]] = True
