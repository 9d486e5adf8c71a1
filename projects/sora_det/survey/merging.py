"""Merging sightings, which are boxes in aligned photos, into objects on the ground."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from sora_det.geometry.detections import Detections
from sora_det.media.placing import CENTRE_ERROR, box_sizes, error_radii
from sora_det.media.terrain import Terrain
from sora_det.survey.adjustment import SAMPLES, Alignment, working_pixels

GATE = 16.0
"""The largest squared Mahalanobis distance between two sightings of one object. It holds 99.97% of them."""

_NEIGHBOURS, _ROUNDS = 20, 3
_SURFACE_POINTS = 12
_ALIGNMENT_ERROR = 1.5
"""Pixels at `features.SIDE`: what pinhole cameras cannot explain, such as a rolling shutter."""
_CUT_ERROR = 0.35
"""Of the centre of a box that the photo's edge cuts, as a share of the object's size."""
_EDGE = 0.003
_SIZE_ERROR, _CLASS_COST = 0.3, 3.0
_AT_ONCE = 16384


@dataclass(frozen=True, eq=False)
class Sightings:
    """N boxes on the ground.

    Attributes:
        photos, labels, scores: `(N,)`.
        tracks: `(N,)`: sightings that share a number above 0 are known to be one object.
        points: `(N, 3)`: where the ray through the box's centre meets the surface.
        leans: `(N, 2)`, as `Poses.leans`.
        sizes: `(N,)`, metres.
        cut: bool `(N,)`: whether the box touches the photo's edge.
        blur: `(N,)`: metres by which aligned photos may still disagree there.
        relief: `(N,)`: the standard deviation of the surface's elevation there.
        shifts: float32 `(N, 2, SAMPLES)`: how `Alignment.errors` move the point.
    """

    photos: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    tracks: np.ndarray
    points: np.ndarray
    leans: np.ndarray
    sizes: np.ndarray
    cut: np.ndarray
    blur: np.ndarray
    relief: np.ndarray
    shifts: np.ndarray

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, keep: np.ndarray | slice) -> Sightings:
        return Sightings(*(getattr(self, field.name)[keep] for field in fields(self)))

    def variances(self, sizes: np.ndarray) -> np.ndarray:
        """`(N,)`: of each point along each axis under perfect poses, if its object is of the given size."""
        stretch = 1 + (self.leans**2).sum(axis=1) / 2
        return ((np.where(self.cut, _CUT_ERROR, CENTRE_ERROR) * sizes) ** 2 + self.blur**2) * stretch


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


def place_sightings(
    alignment: Alignment, terrain: Terrain, photos: np.ndarray, detections: Detections, tracks: np.ndarray
) -> tuple[np.ndarray, Sightings]:
    """Which detections have a position, and those as sightings. `photos` and `tracks` have a number for each."""
    poses, boxes = alignment.poses, detections.boxes.astype(np.float64)
    points = poses.to_ground(photos, (boxes[:, :2] + boxes[:, 2:]) / 2, terrain)
    placed = np.isfinite(points[:, 0])
    photos, boxes, points = photos[placed], boxes[placed], points[placed]
    leans, drops = poses.leans(photos, points), poses.centres[photos, 2] - points[:, 2]
    relief = terrain.elevation_error(points)
    rises = np.zeros(len(points))
    if len(alignment.surface) >= _SURFACE_POINTS:
        rises, spreads = _surface_rises(alignment.surface, terrain, points, leans, drops)
        rises, relief = rises * alignment.aligned[photos], np.where(alignment.aligned[photos], spreads, relief)
    points += np.column_stack([leans, np.ones(len(rises))]) * rises[:, None]
    shifts = np.empty((len(points), 2, SAMPLES), np.float32)
    for start in range(0, len(points), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        shifts[part] = poses.ground_errors(photos[part], points[part], alignment.errors, terrain)
    margins = np.minimum(boxes[:, :2], poses.sizes[photos] - boxes[:, 2:]).min(axis=1)
    return placed, Sightings(
        photos=photos,
        labels=detections.labels[placed],
        scores=detections.scores[placed],
        tracks=tracks[placed],
        points=points,
        leans=leans,
        sizes=box_sizes(poses, photos, boxes, points),
        cut=margins <= np.maximum(_EDGE * poses.sizes[photos].max(axis=1), 1),
        blur=_ALIGNMENT_ERROR * working_pixels(poses, photos, points),
        relief=relief,
        shifts=shifts,
    )


def _surface_rises(
    surface: np.ndarray, terrain: Terrain, points: np.ndarray, leans: np.ndarray, drops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far above the terrain the tie points around each ray lie, and their standard deviation."""
    tree, heights = KDTree(surface[:, :2]), surface[:, 2] - terrain.elevation(surface)
    rises = np.zeros(len(points))
    for _ in range(2):
        distances, nearest = tree.query(points[:, :2] + leans * rises[:, None], _SURFACE_POINTS)
        rises = np.clip(np.median(heights[nearest], axis=1), -drops, drops / 2)
    return rises, np.sqrt(((heights[nearest] - rises[:, None]) ** 2).mean(axis=1) + (0.02 * distances[:, 0]) ** 2)


def merge(sightings: Sightings, shared_error: float) -> Merged:
    """Join the likeliest two sightings first, then the next, and so on, but never two of one photo."""
    groups = _Groups(sightings)
    tracked = np.flatnonzero(sightings.tracks > 0)
    _, firsts, track_of = np.unique(sightings.tracks[tracked], return_index=True, return_inverse=True)
    for first, second in zip(tracked[firsts][track_of].tolist(), tracked.tolist(), strict=True):
        groups.join(first, second, np.inf)
    # Later rounds take one sighting of each group, since many views of one place crowd out all other neighbours.
    rows = np.arange(len(sightings))
    for _ in range(_ROUNDS):
        for first, second, reach in _candidates(sightings, rows):
            groups.join(first, second, reach)
        order = np.argsort(-groups.weights, kind="stable")
        before, rows = len(rows), order[np.unique(groups.owners()[order], return_index=True)[1]]
        if len(rows) == before:
            break
    return _locate(sightings, groups.owners(), groups.weights, shared_error)


def _candidates(sightings: Sightings, rows: np.ndarray) -> zip[tuple[int, int, float]]:
    """Pairs among `rows` that may be one object, likeliest first, with the squared distance that their gate spans."""
    if len(rows) < 2:
        return zip([], [], [], strict=True)
    points = sightings.points[rows, :2]
    others = KDTree(points).query(points, min(_NEIGHBOURS + 1, len(rows)))[1]
    codes = np.unique(
        np.minimum(rows[:, None], rows[others]) * len(sightings) + np.maximum(rows[:, None], rows[others])
    )
    first, second = np.divmod(codes, len(sightings))
    apart = sightings.photos[first] != sightings.photos[second]
    first, second = first[apart], second[apart]
    costs, reaches = np.empty(len(first)), np.empty(len(first))
    for start in range(0, len(first), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        costs[part], reaches[part] = _costs(sightings[first[part]], sightings[second[part]])
    order = np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]
    return zip(first[order].tolist(), second[order].tolist(), reaches[order].tolist(), strict=True)


def _costs(a: Sightings, b: Sightings) -> tuple[np.ndarray, np.ndarray]:
    """Twice the negative log-likelihood that `a` and `b` are one object, infinite outside the gate; and its reach."""
    larger, either_cut = np.maximum(a.sizes, b.sizes), a.cut | b.cut
    sizes = np.where(either_cut, larger, np.sqrt(a.sizes * b.sizes))
    shifts, parallax = a.shifts - b.shifts, a.leans - b.leans
    heights = _height_variances(np.maximum(a.relief, b.relief), sizes)
    covariances = shifts @ shifts.transpose(0, 2, 1) + parallax[:, :, None] * parallax[:, None] * heights[:, None, None]
    noise = a.variances(sizes) + b.variances(sizes)
    xx, xy, yy = covariances[:, 0, 0] + noise, covariances[:, 0, 1], covariances[:, 1, 1] + noise
    gaps = a.points - b.points
    x, y = (gaps[:, :2] - (a.leans + b.leans) / 2 * gaps[:, 2:]).T
    determinants = xx * yy - xy**2
    distances = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinants
    smaller_is_cut = np.where(a.sizes < b.sizes, a.cut, b.cut)
    # Few pixels make a size uncertain, and a cut box tells only that the object is no smaller.
    growth = np.log((a.sizes + a.blur) / (b.sizes + b.blur)) / _SIZE_ERROR
    distances += np.where(smaller_is_cut, np.minimum(growth**2 / 4, 4), growth**2) + _CLASS_COST * (
        a.labels != b.labels
    )
    return np.where(distances < GATE, distances + np.log(determinants), np.inf), GATE * (xx + yy)


def _height_variances(relief: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of an object's centre above the surface."""
    return relief**2 + (0.4 * sizes) ** 2


class _Groups:
    """Disjoint sets of sightings, each with its photos and its weighted mean."""

    def __init__(self, sightings: Sightings) -> None:
        spreads = np.einsum("nij,nij->n", sightings.shifts, sightings.shifts)
        self.weights = 1 / (sightings.variances(sightings.sizes) + spreads + sightings.cut * 10.0)
        self._parents = list(range(len(sightings)))
        self._photos = [{photo} for photo in sightings.photos.tolist()]
        self._totals = self.weights.tolist()
        self._means = (sightings.points[:, :2] @ (1, 1j)).tolist()

    def join(self, first: int, second: int, reach: float) -> None:
        """Unless their sets share a photo, or lie further apart than the root of `reach`, as a chain's ends would."""
        a, b = self._root(first), self._root(second)
        if (
            a == b
            or abs(self._means[a] - self._means[b]) ** 2 > reach
            or not self._photos[a].isdisjoint(self._photos[b])
        ):
            return
        if len(self._photos[a]) < len(self._photos[b]):
            a, b = b, a
        self._parents[b] = a
        self._photos[a] |= self._photos[b]
        self._photos[b].clear()
        self._totals[a] += self._totals[b]
        self._means[a] += (self._means[b] - self._means[a]) * self._totals[b] / self._totals[a]

    def owners(self) -> np.ndarray:
        return np.unique([self._root(row) for row in range(len(self._parents))], return_inverse=True)[1]

    def _root(self, row: int) -> int:
        while self._parents[row] != row:
            row = self._parents[row]
        return row


def _locate(sightings: Sightings, owners: np.ndarray, weights: np.ndarray, shared_error: float) -> Merged:
    """Each object is where its rays come nearest together, held towards the surface where they are too alike."""
    count, rows = int(owners.max(initial=-1)) + 1, np.arange(len(owners))
    shares = weights / np.bincount(owners, weights, count)[owners]
    averager = sparse.csr_array((shares.astype(np.float32), (owners, rows)), (count, len(owners)))
    exact = sparse.csr_array((shares, (owners, rows)), (count, len(owners)))
    sizes, points, leans = exact @ sightings.sizes, exact @ sightings.points, exact @ sightings.leans
    level = sightings.points[:, :2] + sightings.leans * (points[owners, 2] - sightings.points[:, 2])[:, None]
    points[:, :2] = exact @ level
    shifts = (averager @ sightings.shifts.reshape(len(owners), 2 * SAMPLES)).reshape(count, 2, SAMPLES)
    own_shifts = ((sightings.shifts - shifts[owners]) ** 2).sum(axis=(1, 2)) / 2
    variances = sightings.variances(sizes[owners])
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
