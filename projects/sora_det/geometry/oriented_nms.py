"""Finding the oriented boxes that overlap, and exact greedy NMS that computes few overlaps.

The bounds of slanting boxes overlap far more often than the boxes do, so the search goes by centres. If the IoU of two
boxes is above t, each has its centre within the other scaled by 1 / t - 1: a box is symmetric about its centre, so of
each point of A whose mirror image about B's centre lies outside A, either it is not in B or that image is.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from sora_det.geometry import oriented
from sora_det.geometry.boxes import expand_ranges
from sora_det.geometry.nms import Pairs, survivors

_FIRST_CHUNK, _CHUNK = 256, 2048
_PAIRS_AT_ONCE = 1 << 15
_FEW_PAIRS = 1500
_MAX_STRIPS = 1024
_SLACK = 1 + 1e-9


class OrientedSearch:
    """Pairs of `(N, 5)` boxes of one label whose IoU is above `min_iou`."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, min_iou: float) -> None:
        self._rows, self._labels, self._min_iou = rows.astype(np.float64), labels, min_iou
        self._x, self._y, width, height, angle = np.ascontiguousarray(self._rows.T)
        self._along, self._across = np.maximum(width, 0) / 2, np.maximum(height, 0) / 2
        self._cos, self._sin = np.cos(angle), np.sin(angle)
        self._zoom = (1 / max(min_iou, 1e-9) - 1) * _SLACK
        cos, sin = np.abs(self._cos), np.abs(self._sin)
        extents = (self._along * cos + self._across * sin, self._along * sin + self._across * cos)
        self._reach = [np.minimum(each * self._zoom, each + each.max(initial=0)) for each in extents]

    def pairs(self) -> Pairs:
        """Indices `first < second` of every such pair."""
        everything = np.arange(len(self._rows))
        first, second = self._possible(everything, everything)
        close = self._clash(first, second)
        return first[close], second[close]

    def nms(self, limit: int | None = None) -> np.ndarray:
        """Indices of the first `limit` boxes that NMS keeps. Boxes come best first.

        The best few are settled among themselves, and those kept then thin out the rest. So nearly every overlap that
        is computed is with a box that is kept.
        """
        count = len(self._rows)
        limit = count if limit is None else limit
        alive = np.ones(count, bool)
        rest, kept, size = np.arange(count), 0, _FIRST_CHUNK
        while len(rest) and kept < limit:
            best, rest = rest[:size], rest[size:]
            self._settle(alive, *self._possible(best, best))
            best = best[alive[best]]
            kept += len(best)
            if kept < limit:
                first, second = self._possible(best, rest)
                alive[second[self._clash(first, second)]] = False
                rest = rest[alive[rest]]
            size = max(min(2 * size, _CHUNK), kept)
        return np.flatnonzero(alive)[:limit]

    def _settle(self, alive: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        """Greedy suppression over possible pairs, in place. A box that nothing threatens is kept, and goes first."""
        while len(first) > _FEW_PAIRS:
            threatened = np.zeros(len(alive), bool)
            threatened[second] = True
            later = threatened[first]
            now = np.flatnonzero(~later)
            alive[second[now[self._clash(first[now], second[now])]]] = False
            undecided = np.flatnonzero(later & alive[first] & alive[second])
            first, second = first[undecided], second[undecided]
        close = self._clash(first, second)
        alive &= survivors(len(alive), first[close], second[close])

    def _clash(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return oriented.iou(self._rows.take(first, 0), self._rows.take(second, 0)) > self._min_iou

    def _possible(self, queries: np.ndarray, others: np.ndarray) -> Pairs:
        """Pairs of a query and a later one of `others`, which include all whose IoU is above the threshold."""
        if not len(queries) or not len(others):
            return queries[:0], others[:0]
        owners, starts, counts, others = self._ranges(queries, others)
        pairs = []
        cuts = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_ONCE)) + 1
        for start, stop in pairwise([0, *cuts, len(counts)]):
            ranges, steps = expand_ranges(counts[start:stop])
            first, second = owners[start:stop][ranges], others[starts[start:stop][ranges] + steps]
            later = np.flatnonzero(first < second)
            pairs.append(self._within_bound(first[later], second[later]))
        first, second = map(np.concatenate, zip(*pairs, strict=True))
        return first, second

    def _ranges(self, queries: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """With `others` sorted by label, horizontal strip and x, the centres in a query's reach are a few ranges.

        Returns each range's query, start and length, and the sorted `others`.
        """
        x, y = self._x[others], self._y[others]
        left, top = x.min(), y.min()
        width, height = x.max() - left, y.max() - top
        query_x, query_y = self._x[queries] - left, self._y[queries] - top
        reach_x, reach_y = (reach[queries] for reach in self._reach)
        pitch = max(2 * reach_y.mean(), height / _MAX_STRIPS, 1e-9)
        strips = int(height / pitch) + 1
        keys = (self._labels[others] * strips + ((y - top) / pitch).astype(np.int64)) * (width + 2) + (x - left)
        order = np.argsort(keys)
        keys = keys[order]
        upper, lower = (((query_y + side * reach_y) / pitch).clip(0, strips - 1).astype(np.int64) for side in (-1, 1))
        owners, steps = expand_ranges(lower - upper + 1)
        origins = ((self._labels[queries] * strips + upper)[owners] + steps) * (width + 2)
        starts = np.searchsorted(keys, origins + (query_x - reach_x).clip(0, width)[owners])
        stops = np.searchsorted(keys, origins + (query_x + reach_x).clip(0, width)[owners], "right")
        return queries[owners], starts, np.maximum(stops - starts, 0), others[order]

    def _within_bound(self, a: np.ndarray, b: np.ndarray) -> Pairs:
        """The pairs that pass two upper bounds on IoU: by `b`'s centre, then by its bounds along `a`'s axes."""
        x, y, cos, sin = self._x[b] - self._x[a], self._y[b] - self._y[a], self._cos[a], self._sin[a]
        along, across = np.abs(x * cos + y * sin), np.abs(y * cos - x * sin)
        a_along, a_across = self._along[a], self._across[a]
        near = np.flatnonzero((along <= a_along * self._zoom) & (across <= a_across * self._zoom))
        a, b, cos, sin, along, across, a_along, a_across = (
            column[near] for column in (a, b, cos, sin, along, across, a_along, a_across)
        )
        b_cos, b_sin, b_along, b_across = self._cos[b], self._sin[b], self._along[b], self._across[b]
        cos, sin = np.abs(cos * b_cos + sin * b_sin), np.abs(cos * b_sin - sin * b_cos)
        length = np.minimum(a_along + b_along * cos + b_across * sin - along, 2 * a_along)
        width = np.minimum(a_across + b_along * sin + b_across * cos - across, 2 * a_across)
        a_area, b_area = 4 * a_along * a_across, 4 * b_along * b_across
        shared = np.minimum(np.maximum(length, 0) * width, b_area) * _SLACK
        close = np.flatnonzero(shared > self._min_iou * (a_area + b_area - shared))
        return a[close], b[close]
