"""Merging sightings into objects on the ground."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from sora_det.geometry.kinds import GEOMETRIES
from sora_det.media.placing import error_radii, ground_dimensions
from sora_det.media.terrain import Terrain
from sora_det.survey.adjustment import SAMPLES, Alignment
from sora_det.survey.sightings import AT_ONCE, Sightings

GATE = 16.0
"""The largest squared Mahalanobis distance between two sightings of one object. It holds 99.97% of them."""

_NEIGHBOURS, _ROUNDS = 20, 3
_CUT_ERROR = 0.2
"""Of the centre of a completed box, across the edge that cut it, as a share of the object's size."""
_HEIGHT_ERROR = 0.35
"""Of the height of an object's centre above the surface, as a share of its size."""
_SIZE_ERROR = 0.3
"""Of the logarithm of the ratio between two sightings' sizes."""
_CLASS_COST = 3.0
_STEEP_LEAN = 0.3
"""A view that leans this much counts half as much for an object's dimensions as one from straight above."""


@dataclass(frozen=True, eq=False)
class Merged:
    """M objects.

    Attributes:
        owners: `(N,)`: each sighting's object.
        points: `(M, 3)`.
        errors: `(M,)`: the radius in metres that holds the true position 95 times in 100.
        sizes: `(M,)`, metres.
    """

    owners: np.ndarray
    points: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray


def merge(sightings: Sightings, shared_error: float) -> Merged:
    """Join the likeliest two sightings first, then the next, and so on, but never two of one photo."""
    groups = _Groups(sightings)
    tracked = np.flatnonzero(sightings.tracks > 0)
    _, firsts, track_of = np.unique(sightings.tracks[tracked], return_index=True, return_inverse=True)
    for first, second in zip(tracked[firsts][track_of].tolist(), tracked.tolist(), strict=True):
        groups.join(first, second, np.inf)
    # Whole boxes, in the photos with the surest poses, tell best where an object is.
    spreads = np.einsum("nij,nij->n", sightings.shifts, sightings.shifts)
    weights = np.where(sightings.cut, 0.01, 1) / (sightings.variances(sightings.sizes) + spreads)
    # Later rounds take one sighting of each group, since many views of one place crowd out all other neighbours.
    rows, order = np.arange(len(sightings)), np.argsort(-weights, kind="stable")
    for _ in range(_ROUNDS):
        for first, second, gate in _candidates(sightings, rows):
            groups.join(first, second, gate)
        before, rows = len(rows), order[np.unique(groups.owners()[order], return_index=True)[1]]
        if len(rows) == before:
            break
    return _locate(sightings, groups.owners(), weights, shared_error)


def _candidates(sightings: Sightings, rows: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Pairs among `rows` that may be one object, likeliest first, each with the gate for joining their groups."""
    if len(rows) < 2:
        return
    points, count = sightings.points[rows, :2], len(sightings)
    others = rows[KDTree(points).query(points, min(_NEIGHBOURS + 1, len(rows)))[1]]
    codes = np.minimum(rows[:, None], others) * count + np.maximum(rows[:, None], others)
    codes = np.sort(codes[sightings.photos[others] != sightings.photos[rows, None]])
    first, second = np.divmod(codes[np.diff(codes, prepend=-1) > 0], count)
    costs, gates = np.empty(len(first)), np.empty(len(first))
    for start in range(0, len(first), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        costs[part], gates[part] = _costs(sightings[first[part]], sightings[second[part]])
    order = np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]
    yield from zip(first[order].tolist(), second[order].tolist(), gates[order].tolist(), strict=True)


def _costs(a: Sightings, b: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Twice the negative log-likelihood that `a` and `b` are one object, infinite outside `GATE`; and that gate,
    widened for what `_Groups` leaves out, which is how far the two photos' poses may disagree."""
    sizes = np.where(a.cut | b.cut, np.maximum(a.sizes, b.sizes), np.sqrt(a.sizes * b.sizes))
    parallax, noise = a.leans - b.leans, a.variances(sizes) + b.variances(sizes)
    heights = np.sqrt(_height_variances(np.maximum(a.relief, b.relief), sizes))[:, None]
    cuts = _CUT_ERROR * sizes[:, None]
    errors, shifts = np.stack([parallax * heights, a.outward * cuts, b.outward * cuts], axis=2), a.shifts - b.shifts
    disagreement = shifts @ shifts.transpose(0, 2, 1)
    (xx, xy), (_, yy) = (disagreement + errors @ errors.transpose(0, 2, 1)).transpose(1, 2, 0)
    xx, yy = xx + noise, yy + noise
    x, y = (a.completed(sizes) - b.completed(sizes) + parallax * (a.points + b.points)[:, 2:] / 2).T
    determinants = xx * yy - xy**2
    distances = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinants
    # Few pixels make a size uncertain, and a cut box tells little more than that the object is no smaller.
    growth = (np.log((a.sizes + a.blur) / (b.sizes + b.blur)) / _SIZE_ERROR) ** 2
    distances += np.where(np.where(a.sizes < b.sizes, a.cut, b.cut), np.minimum(growth / 4, 4), growth)
    distances += _CLASS_COST * (a.labels != b.labels)
    gates = GATE * (1 + np.trace(disagreement, axis1=1, axis2=2) / 2 / noise)
    return np.where(distances < GATE, distances + np.log(determinants), np.inf), gates


def _height_variances(relief: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of an object's centre above the surface."""
    return relief**2 + (_HEIGHT_ERROR * sizes) ** 2


class _Groups:
    """Disjoint sets of sightings, each with its photos and the sums that tell how nearly its rays meet."""

    def __init__(self, sightings: Sightings) -> None:
        sizes, leans, elevations = sightings.sizes, sightings.leans, sightings.points[:, 2]
        points, priors = sightings.completed(sizes), 1 / _height_variances(sightings.relief, sizes)
        weights = 1 / (sightings.variances(sizes) + sightings.cut * (2 * _CUT_ERROR * sizes) ** 2)
        products = ((a * b).sum(axis=1) for a, b in ((points, points), (points, leans), (leans, leans)))
        rays = np.column_stack([np.ones(len(sizes)), points, leans, *products]) * weights[:, None]
        self._sums = np.column_stack([rays, np.vander(elevations, 3) * priors[:, None], np.ones(len(sizes))])
        self._misfits = [0.0] * len(sightings)
        self._parents = list(range(len(sightings)))
        self._photos = [{photo} for photo in sightings.photos.tolist()]

    def join(self, first: int, second: int, gate: float) -> None:
        """Unless their sets share a photo, or the rays of both meet worse than those of each by more than `gate`."""
        a, b = self._root(first), self._root(second)
        if a == b or not self._photos[a].isdisjoint(self._photos[b]):
            return
        if len(self._photos[a]) < len(self._photos[b]):
            a, b = b, a
        sums = self._sums[a] + self._sums[b]
        misfit = _misfit(*sums.tolist())
        # Views from one side err alike, so a large set is hardly surer than a small one.
        if misfit - self._misfits[a] - self._misfits[b] <= gate * len(self._photos[b]):
            self._parents[b], self._sums[a], self._misfits[a] = a, sums, misfit
            self._photos[a] |= self._photos[b]
            self._photos[b].clear()

    def owners(self) -> np.ndarray:
        return np.unique([self._root(row) for row in range(len(self._parents))], return_inverse=True)[1]

    def _root(self, row: int) -> int:
        while self._parents[row] != row:
            row = self._parents[row]
        return row


def _misfit(*sums: float) -> float:
    """The least chi-square of a set's rays about one point, which is a quadratic in that point's elevation."""
    weight, x, y, lean_x, lean_y, squares, products, lean_squares, prior_squares, prior_sum, prior, count = sums
    constant = squares - (x * x + y * y) / weight + prior_squares / count
    linear = products - (x * lean_x + y * lean_y) / weight - prior_sum / count
    quadratic = lean_squares - (lean_x * lean_x + lean_y * lean_y) / weight + prior / count
    return constant - linear * linear / quadratic


def _locate(sightings: Sightings, owners: np.ndarray, weights: np.ndarray, shared_error: float) -> Merged:
    """Each object is where its rays come nearest together, held towards the surface where they are too alike."""
    count, rows = int(owners.max(initial=-1)) + 1, np.arange(len(owners))
    shares = weights / np.bincount(owners, weights, count)[owners]
    averager = sparse.csr_array((shares.astype(np.float32), (owners, rows)), (count, len(owners)))
    exact = sparse.csr_array((shares, (owners, rows)), (count, len(owners)))
    sizes, points, leans = exact @ sightings.sizes, exact @ sightings.points, exact @ sightings.leans
    level = sightings.completed(sizes[owners]) + sightings.leans * points[owners, 2:]
    points[:, :2] = exact @ level
    shifts = (averager @ sightings.shifts.reshape(len(owners), 2 * SAMPLES)).reshape(count, 2, SAMPLES)
    own_shifts = ((sightings.shifts - shifts[owners]) ** 2).sum(axis=(1, 2)) / 2
    variances = sightings.variances(sizes[owners]) + sightings.cut * (_CUT_ERROR * sizes[owners]) ** 2
    gaps, parallax = level - points[owners, :2], sightings.leans - leans[owners]

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values / (variances + own_shifts), count)

    heights = 1 / (total((parallax**2).sum(axis=1)) + 1 / _height_variances(exact @ sightings.relief, sizes))
    rises = -total((gaps * parallax).sum(axis=1)) * heights
    points += np.column_stack([leans, np.ones(count)]) * rises[:, None]
    # The scatter covers what moved between its sightings. Errors that the photos do not share are not averaged away,
    # because where they are large, the sightings may be of neighbours.
    scatter = exact @ ((gaps + parallax * rises[owners, None]) ** 2).sum(axis=1) / 2
    scatter = np.maximum(scatter, exact @ (variances * shares + own_shifts))
    covariances = shifts @ shifts.transpose(0, 2, 1) + leans[:, :, None] * leans[:, None] * heights[:, None, None]
    return Merged(
        owners, points, error_radii(covariances + np.eye(2) * (scatter + shared_error**2)[:, None, None]), sizes
    )


def vote(owners: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`(M,)`: the class with the highest sum of scores among each object's sightings."""
    classes = int(labels.max(initial=0)) + 1
    codes, ballots = np.unique(owners * classes + labels, return_inverse=True)
    order = np.lexsort((-np.bincount(ballots, scores + 1e-9), codes // classes))
    return codes[order[np.unique(codes[order] // classes, return_index=True)[1]]] % classes


def measure(sightings: Sightings, merged: Merged) -> np.ndarray:
    """`(M, 3)`: each object's `ground_dimensions`. NaN without oriented boxes.

    A slanting view adds an object's height to its box, and a cut box lacks a part, so both count for little.
    """
    dimensions = np.full((len(merged.points), 3), np.nan)
    if sightings.boxes.size:
        usable = np.isfinite(sightings.boxes).all(axis=1)
        weights = np.where(sightings.cut, 0.01, 1) / (_STEEP_LEAN**2 + (sightings.leans**2).sum(axis=1))
        measured, owners = np.unique(merged.owners[usable], return_inverse=True)
        means = GEOMETRIES["oriented"].mean(sightings.boxes[usable], weights[usable], owners, len(measured))
        dimensions[measured] = ground_dimensions(means)
    return dimensions


def find_misses(alignment: Alignment, terrain: Terrain, sightings: Sightings, merged: Merged) -> np.ndarray:
    """`(K, 6)`: an object, a photo that surely shows its ground but has no box of it, and the box that it lacks.

    A photo that shows the ground at under half the object's best resolution does not count.
    """
    poses, misses = alignment.poses, [np.zeros((0, 6))]
    if not len(sightings):
        return misses[0]
    finest = np.full(len(merged.points), np.inf)
    np.minimum.at(
        finest, merged.owners, poses.depths(sightings.photos, sightings.points) / poses.focal_lengths[sightings.photos]
    )
    shifts = sightings.shifts[np.unique(merged.owners, return_index=True)[1]]
    tree, outlines = KDTree(merged.points[:, :2]), poses.footprints(terrain)
    seen = np.split(
        merged.owners[np.argsort(sightings.photos)], np.cumsum(np.bincount(sightings.photos, minlength=len(poses)))
    )
    for photo, outline in enumerate(outlines):
        middle = (outline.min(axis=0) + outline.max(axis=0)) / 2
        objects = np.setdiff1d(
            tree.query_ball_point(middle, np.hypot(*(outline - middle).T).max()), seen[photo]
        ).astype(int)
        index, points = np.full(len(objects), photo), merged.points[objects]
        pixels, gsds = poses.to_pixels(index, points), poses.depths(index, points) / poses.focal_lengths[photo]
        margins = np.minimum(pixels, poses.sizes[photo] - pixels).min(axis=1) * gsds - merged.sizes[objects] / 2
        near = (margins > 0) & (gsds < 2 * finest[objects])
        doubts = poses.ground_errors(index[near], points[near], alignment.errors, terrain) - shifts[objects[near]]
        doubts = np.sqrt((doubts**2).sum(axis=(1, 2)))
        sure = margins[near] > doubts
        objects, pixels, gsds = objects[near][sure], pixels[near][sure], gsds[near][sure]
        halves = ((0.7 * merged.sizes[objects] + doubts[sure]) / gsds)[:, None]
        misses.append(np.column_stack([objects, np.full(len(objects), photo), pixels - halves, pixels + halves]))
    return np.concatenate(misses)
