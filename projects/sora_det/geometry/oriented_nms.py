"""Finding the oriented boxes that overlap, and exact greedy NMS that computes few overlaps.

The bounds of slanting boxes overlap far more often than the boxes do, so the search goes by centres. If the IoU of two
boxes is above t, each has its centre within the other scaled by z = 1 / t - 1.

- If B's centre is d beyond A's along an axis on which A reaches a < d, at most a / (a + d) of B lies in A, since B is
  symmetric and thins out from its centre. That gives the rule for z of 1 or more.
- Mirror A about B's centre. Each point of A that the copy does not cover is outside B, or else its image is in B and
  outside A. So less than z of A is uncovered, which for z below 1 gives the rule and cuts off its corners.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sora_det.geometry import oriented
from sora_det.geometry.boxes import expand_in_chunks, expand_ranges
from sora_det.geometry.nms import Pairs, survivors

_FIRST_CHUNK = 256
_CHUNK_PAIRS = 6000
_CROWDED = 5
"""With more kept neighbours than this for each box, the nearest are tried first."""
_PAIRS_AT_ONCE, _OVERLAPS_AT_ONCE = 1 << 13, 1 << 12
_FLOAT32_ERROR = 1e-5
"""Of a shared area, as a share of the squared sum of both boxes' half sides. It is a hundred times the worst seen."""
_FEW_PAIRS = 3000
_MAX_STRIPS = 1024
_SLACK = 1 + 1e-9


class _Neighbours(NamedTuple):
    """R ranges of the boxes in `order`. Range r has `counts[r]` of them from `starts[r]`, all near `queries[r]`."""

    queries: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    order: np.ndarray
    zoom: float


class OrientedSearch:
    """Pairs of `(N, 5)` boxes of one label whose IoU is above `min_iou`."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, min_iou: float) -> None:
        self._rows, self._labels, self._min_iou = rows.astype(np.float64), labels.astype(np.int64), min_iou
        self._x, self._y, width, height, angle = np.ascontiguousarray(oriented.canonical(self._rows).T)
        self._along, self._across = np.maximum(width, 0) / 2, np.maximum(height, 0) / 2
        self._cos, self._sin = np.cos(angle), np.sin(angle)
        self._zoom = (1 / max(min_iou, 1e-9) - 1) * _SLACK
        cos, sin = np.abs(self._cos), np.abs(self._sin)
        self._extents = np.stack([self._along * cos + self._across * sin, self._along * sin + self._across * cos])
        self._greatest = self._extents.max(1, keepdims=True, initial=0)

    def pairs(self) -> Pairs:
        """Indices `first < second` of every such pair."""
        everything = np.arange(len(self._rows))
        first, second = self._possible(self._neighbours(everything, everything, self._zoom))
        close = self._clash(first, second)
        return first[close], second[close]

    def nms(self, limit: int | None = None) -> np.ndarray:
        """Indices of the first `limit` boxes that NMS keeps. Boxes come best first.

        A chunk of the best is settled first, and those kept then thin out the rest. So nearly every overlap that is
        computed is with a box that is kept.
        """
        count = len(self._rows)
        limit = count if limit is None else limit
        alive = np.ones(count, bool)
        rest, kept, size = np.arange(count), 0, _FIRST_CHUNK
        while len(rest) and kept < limit:
            among = self._neighbours(rest[:size], rest[:size], self._zoom)
            # A smaller chunk spares the pairs among boxes that will be suppressed, so it pays only where most are.
            most_go = 2 * kept <= count - len(rest)
            if most_go and among.counts.sum() > _CHUNK_PAIRS and size > kept / 2:
                size //= 2
                continue
            best, rest = rest[:size], rest[size:]
            self._settle(alive, *self._possible(among))
            best = best[alive[best]]
            kept += len(best)
            if kept < limit:
                rest = self._thin_out(alive, best, rest)
            size *= 2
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

    def _thin_out(self, alive: np.ndarray, kept: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """Those of `rest` that no box of `kept` suppresses. The others are marked in `alive`."""
        if (neighbours := self._neighbours(kept, rest, self._zoom)).counts.sum() > _CROWDED * len(rest):
            self._suppress(alive, self._neighbours(kept, rest, min(self._zoom / 3, 1)))
            neighbours = self._neighbours(kept, rest[alive[rest]], self._zoom)
        self._suppress(alive, neighbours)
        return rest[alive[rest]]

    def _suppress(self, alive: np.ndarray, neighbours: _Neighbours) -> None:
        first, second = self._possible(neighbours)
        alive[second[self._clash(first, second)]] = False

    def _clash(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """bool: whether each pair's IoU is above the threshold. float32 decides all but those within its rounding."""
        close = np.empty(len(first), bool)
        for start in range(0, len(first), _OVERLAPS_AT_ONCE):
            a, b = first[start : start + _OVERLAPS_AT_ONCE], second[start : start + _OVERLAPS_AT_ONCE]
            x, y, cos, sin = self._x[b] - self._x[a], self._y[b] - self._y[a], self._cos[a], self._sin[a]
            b_cos, b_sin = self._cos[b], self._sin[b]
            halves = self._along[a], self._across[a], self._along[b], self._across[b]
            pose = x * cos + y * sin, y * cos - x * sin, cos * b_cos + sin * b_sin, cos * b_sin - sin * b_cos
            pairs = np.array([*halves, *pose], np.float32)
            needed = 4 * (pairs[0] * pairs[1] + pairs[2] * pairs[3]) * (self._min_iou / (1 + self._min_iou))
            excess = oriented.relative_intersection(pairs) - needed
            doubtful = np.flatnonzero(~(np.abs(excess) > _FLOAT32_ERROR * pairs[:4].sum(0) ** 2))
            if len(doubtful):
                excess[doubtful] = oriented.iou(self._rows[a[doubtful]], self._rows[b[doubtful]]) > self._min_iou
            close[start : start + _OVERLAPS_AT_ONCE] = excess > 0
        return close

    def _neighbours(self, queries: np.ndarray, others: np.ndarray, zoom: float) -> _Neighbours:
        """Those of `others` whose centre lies near enough to touch a query, and about within it scaled by `zoom`.

        Sorted by label, horizontal strip and x, they are a few ranges for each query.
        """
        if not len(queries) or not len(others):
            return _Neighbours(queries[:0], queries[:0], queries[:0], others, zoom)
        x, y = self._x[others], self._y[others]
        left, top = x.min(), y.min()
        width, height = x.max() - left, y.max() - top
        query_x, query_y, extents = self._x[queries] - left, self._y[queries] - top, self._extents.take(queries, 1)
        reach_x, reach_y = np.minimum(extents * zoom, extents + self._greatest)
        # Narrow strips hold fewer needless neighbours, and wide ones need fewer searches.
        expected = 4 * len(others) * reach_x.mean() * reach_y.mean() / max(width * height, 1e-9)
        pitch = max(2 * reach_y.mean() / np.clip(np.sqrt(expected) / 3, 1, 10), height / _MAX_STRIPS, 1e-9)
        strips = int(height / pitch) + 1
        keys = (self._labels[others] * strips + ((y - top) / pitch).astype(np.int64)) * (width + 2) + (x - left)
        order = np.argsort(keys)
        keys = keys[order]
        upper, lower = (((query_y + side * reach_y) / pitch).clip(0, strips - 1).astype(np.int64) for side in (-1, 1))
        owners, steps = expand_ranges(np.maximum(lower - upper + 1, 0))
        strip, queries, query_x, reach_x = upper[owners] + steps, queries[owners], query_x[owners], reach_x[owners]
        # A slanting query crosses only a short stretch of each strip.
        cos, sin = self._cos[queries], self._sin[queries]
        sin = np.copysign(np.maximum(np.abs(sin), 1e-6), sin)
        middle = query_x + ((strip + 0.5) * pitch - query_y[owners]) * cos / sin
        across = np.minimum(self._across[queries] * zoom, self._across[queries] + np.hypot(*self._greatest))
        stretch = (across + pitch / 2 * np.abs(cos) + 2e-6 * reach_x) / np.abs(sin)
        origins = (self._labels[queries] * strips + strip) * (width + 2)
        starts = np.searchsorted(keys, origins + np.maximum(query_x - reach_x, middle - stretch).clip(0, width))
        stops = np.searchsorted(keys, origins + np.minimum(query_x + reach_x, middle + stretch).clip(0, width), "right")
        return _Neighbours(queries, starts, np.maximum(stops - starts, 0), others[order], zoom)

    def _possible(self, neighbours: _Neighbours) -> Pairs:
        """The pairs of a query and a later neighbour that bounds on their IoU do not rule out."""
        queries, starts, counts, order, zoom = neighbours
        pairs = []
        for ranges, steps in expand_in_chunks(counts, _PAIRS_AT_ONCE):
            first, second = queries[ranges], order[starts[ranges] + steps]
            later = np.flatnonzero(first < second)
            pairs.append(self._within_bounds(first[later], second[later], zoom))
        first, second = map(np.concatenate, zip(*pairs, strict=True))
        return first, second

    def _within_bounds(self, a: np.ndarray, b: np.ndarray, zoom: float) -> Pairs:
        """The pairs that pass the module's rule for z = `zoom`, and then a test of `b`'s bounds along `a`'s axes."""
        x, y, cos, sin = self._x[b] - self._x[a], self._y[b] - self._y[a], self._cos[a], self._sin[a]
        along, across = np.abs(x * cos + y * sin), np.abs(y * cos - x * sin)
        a_along, a_across = self._along[a], self._across[a]
        if zoom < 1:
            covered = np.maximum(a_along - along, 0) * (a_across - across)
            near = np.flatnonzero(covered > (1 - zoom) * a_along * a_across)
        else:
            near = np.flatnonzero((along <= a_along * zoom) & (across <= a_across * zoom))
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
