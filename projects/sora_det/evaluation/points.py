"""Matching detected points to labelled ones within a radius, as Ventura et al. (2024) do. A box is its centre."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split
from sora_det.evaluation.columns import Rows, gather_ground_truth, run_starts
from sora_det.evaluation.matching import MAX_PAIRS_PER_BOX

DEFAULT_RADIUS_PIXELS = (10, 30)
MAX_LINKED_POINTS = 10_000

_FREE_PAIRS = 200_000
_SLACK = 1e-9  # keeps a pair that rounding moved just beyond the radius


@dataclass(frozen=True, eq=False)
class Radius:
    """How far a detection may lie from its object.

    Attributes:
        unit: "m" if every image's GSD is known, else "px".
        scales: `(I,)`, units per pixel of each image.
    """

    value: float
    unit: str
    scales: np.ndarray

    def __str__(self) -> str:
        return f"{self.value:g} {self.unit}"


@dataclass(frozen=True, eq=False)
class PointPairs:
    """P candidate matches, by detection and then by distance: rows of both sets, and a distance in m or px."""

    detections: np.ndarray
    ground_truth: np.ndarray
    distances: np.ndarray

    def __len__(self) -> int:
        return len(self.detections)

    def __getitem__(self, keep: np.ndarray) -> PointPairs:
        return PointPairs(self.detections[keep], self.ground_truth[keep], self.distances[keep])


def with_gsd(split: Split, gsd: float | None) -> Split:
    """The split with the user's metres per pixel for every image, if they gave one."""
    return split if gsd is None else replace(split, gsds=np.full(len(split), gsd, np.float64))


def choose_radius(split: Split, value: float | None = None) -> Radius:
    """`value`, or half the median spacing of the objects, held to `DEFAULT_RADIUS_PIXELS` and rounded to one digit."""
    if value is not None and not 0 < value < math.inf:
        raise UserError(f"The radius is {value:g}; it must be a number above 0.")
    gsds = split.gsds
    unit, scales = ("m", gsds) if gsds is not None and np.isfinite(gsds).all() else ("px", np.ones(len(split)))
    if value is None:
        pixel = float(np.median(scales)) if len(split) else 1
        least, most = (pixel * each for each in DEFAULT_RADIUS_PIXELS)
        objects = gather_ground_truth(split)
        objects = objects[objects.kinds == Kind.OBJECT]
        spacing = math.inf
        if len(objects):
            from scipy.spatial import KDTree

            places = _places(objects, scales, 2 * most, by_class=False)
            spacing = float(np.median(KDTree(places).query(places, k=2)[0][:, 1]))
        value = float(f"{np.clip(spacing / 2, least, most):.1g}")
    return Radius(value, unit, scales)


def find_point_pairs(detections: Rows, objects: Rows, radius: Radius, *, by_class: bool = True) -> PointPairs:
    """Every pair in one image (and class) that is no further apart than the radius."""
    from scipy.spatial import KDTree

    reach = radius.value * (1 + _SLACK)
    first, second = (KDTree(_places(rows, radius.scales, reach, by_class)) for rows in (detections, objects))
    room = _FREE_PAIRS + MAX_PAIRS_PER_BOX * (len(detections) + len(objects))
    if len(detections) * len(objects) > room and first.count_neighbors(second, reach) > room:
        raise UserError(
            f"Within {radius} of a point lie over {MAX_PAIRS_PER_BOX} others, too many to score. "
            "Give a smaller --radius, or remove repeated points."
        )
    close = first.sparse_distance_matrix(second, reach, output_type="ndarray")
    return PointPairs(close["i"], close["j"], close["v"])[np.lexsort((close["j"], close["v"], close["i"]))]


def true_positives(pairs: PointPairs, detections: int) -> np.ndarray:
    """A mask of the detections that make the largest matching grow when they are added one by one, lowest row first.

    With rows by falling score, its running sum is the protocol's number of pairs at every threshold at once.
    """
    starts = np.flatnonzero(run_starts(pairs.detections))
    objects = pairs.ground_truth.tolist()
    near = {
        row: objects[start:stop]
        for row, (start, stop) in zip(pairs.detections[starts].tolist(), pairwise([*starts, len(pairs)]), strict=True)
    }
    hits = np.zeros(detections, bool)
    owner: dict[int, int] = {}
    full: set[int] = set()  # objects from which no free one can be reached, now or later
    for row in near:
        # Breadth-first search for an augmenting path. `came` leads from an object back towards `row`.
        came: dict[int, int | None] = {each: None for each in near[row] if each not in full}
        queue = deque(came)
        while queue and queue[0] in owner:
            taken = queue.popleft()
            further = [each for each in near[owner[taken]] if each not in came and each not in full]
            came |= dict.fromkeys(further, taken)
            queue += further
        if not queue:
            full.update(came)
            continue
        place = queue[0]
        while (before := came[place]) is not None:
            owner[place], place = owner[before], before
        owner[place], hits[row] = row, True
    return hits


def closest_matching(pairs: PointPairs, radius: Radius) -> PointPairs:
    """As many pairs as possible, one to one, and of those matchings the one of least total distance."""
    if not len(pairs):
        return pairs
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    shift = pairs.detections.max() + 1
    nodes = shift + pairs.ground_truth.max() + 1
    graph = coo_array((np.ones(len(pairs), bool), (pairs.detections, shift + pairs.ground_truth)), (nodes, nodes))
    clusters = connected_components(graph, directed=False)[1][pairs.detections]
    alone = np.bincount(clusters)[clusters] == 1
    chosen, rest = [np.flatnonzero(alone)], np.flatnonzero(~alone)
    rest = rest[np.argsort(clusters[rest], kind="stable")]
    for start, stop in pairwise([*np.flatnonzero(run_starts(clusters[rest])), len(rest)]):
        members = rest[start:stop]
        rows, columns = (
            np.unique(each[members], return_inverse=True)[1] for each in (pairs.detections, pairs.ground_truth)
        )
        shape = rows.max() + 1, columns.max() + 1
        if shape[0] * shape[1] > MAX_LINKED_POINTS**2:
            raise UserError(
                f"Steps of {radius} link over {MAX_LINKED_POINTS:,} points of one image, too many to pair. "
                "Give a smaller --radius."
            )
        # One more pair is worth more than all distances together.
        costs = np.zeros(shape)
        costs[rows, columns] = pairs.distances[members] - radius.value * (min(shape) + 1)
        partner = np.full(shape[0], -1)
        picked_rows, picked_columns = linear_sum_assignment(costs)
        partner[picked_rows] = picked_columns
        chosen.append(members[partner[rows] == columns])
    return pairs[np.sort(np.concatenate(chosen))]


def _places(rows: Rows, scales: np.ndarray, reach: float, by_class: bool) -> np.ndarray:
    """`(N, 4)` coordinates in which points of different images (and classes) are out of each other's reach."""
    apart = 2 * reach * np.stack([rows.images, by_class * rows.labels], axis=1)
    return np.concatenate([rows.centres() * scales[rows.images, None], apart], axis=1)
