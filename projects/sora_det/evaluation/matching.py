"""Matching detections to objects: the one core under every protocol and the report.

Nearly all pairs of a detection and an object are far apart. `find_pairs` lists the few that overlap by half or more,
and `assign` settles them for all images and classes at once, so work follows the number of close pairs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sora_det.common.errors import UserError
from sora_det.evaluation.columns import DetectionRows, GroundTruthRows, run_starts
from sora_det.geometry import polygons as polygon
from sora_det.geometry.boxes import expand_in_chunks, intersection

LEAST_OVERLAP = 0.5
MAX_PAIRS_PER_BOX = 200
_FREE_PAIRS = 200_000
_CHUNK = 1 << 17
_SLACK = 1e-3  # pixels; keeps a centre that rounding moved just across an edge
# A convex polygon with half its area in a strip has the centre of its bounds within this many widths of the strip.
_POLYGON_REACH = 0.5**0.5


@dataclass(frozen=True, eq=False)
class Pairs:
    """P candidate matches: a detection's row, a ground-truth row, and their overlap. All are `(P,)`."""

    detections: np.ndarray
    ground_truth: np.ndarray
    overlaps: np.ndarray

    def __len__(self) -> int:
        return len(self.detections)

    def __getitem__(self, keep: np.ndarray) -> Pairs:
        keep = np.flatnonzero(keep) if keep.dtype == bool else keep
        return Pairs(self.detections[keep], self.ground_truth[keep], self.overlaps[keep])

    def deferring(self, ignored: np.ndarray) -> Pairs:
        """The same pairs, with each detection turning to ground-truth rows marked `ignored` only after all others."""
        return self[np.argsort(2 * self.detections + ignored[self.ground_truth], kind="stable")]

    def first_choices(self) -> Pairs:
        return self[run_starts(self.detections)]


def find_pairs(
    detections: DetectionRows,
    ground_truth: GroundTruthRows,
    crowds: np.ndarray,
    *,
    later_wins: bool,
    by_class: bool = True,
) -> Pairs:
    """Every pair in one image (and class) that overlaps by at least half, by detection and then by falling overlap.

    Overlap is IoU, or for ground-truth rows marked in `crowds` the share of the detection that they cover. Rows
    that have polygons are compared by those.
    `later_wins` says which row comes first among equal overlaps.
    """
    parts = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    if not len(detections) or not len(ground_truth):
        return parts[0]

    # With either overlap at a half, the detection's centre is inside the object. Laying the images and classes side
    # by side along x makes each object's candidates one slice of the sorted centres.
    reach = _SLACK if detections.polygons is None else _SLACK + _POLYGON_REACH * ground_truth.sides
    (left, top), (right, bottom) = ground_truth.boxes[:, :2].T - reach, ground_truth.boxes[:, 2:].T + reach
    low, high = left.min() - 1, right.max() + 1
    classes = max(detections.labels.max(), ground_truth.labels.max()) + 1
    detection_shift, object_shift = (
        (rows.images * classes + by_class * rows.labels) * (high - low + 1) for rows in (detections, ground_truth)
    )
    keys = detection_shift + np.clip((detections.boxes[:, 0] + detections.boxes[:, 2]) / 2, low, high)
    order = np.argsort(keys)
    keys, centres_y = keys[order], ((detections.boxes[:, 1] + detections.boxes[:, 3]) / 2)[order]
    firsts = np.searchsorted(keys, object_shift + left, "left")
    counts = np.maximum(np.searchsorted(keys, object_shift + right, "right") - firsts, 0)

    room = _FREE_PAIRS + MAX_PAIRS_PER_BOX * len(ground_truth) + 4 * len(detections)
    for rows, steps in expand_in_chunks(counts, _CHUNK):
        steps += firsts[rows]
        y = centres_y[steps]
        inside = np.flatnonzero((y >= top[rows]) & (y <= bottom[rows]))
        rows, picks = rows[inside], order[steps[inside]]
        overlaps = _overlaps(detections, picks, ground_truth, rows, crowds[rows])
        parts.append(Pairs(picks, rows, overlaps)[overlaps >= LEAST_OVERLAP])
        room -= len(parts[-1])
        if room < 0:
            raise UserError(
                f"Objects and detections lie on top of each other by the hundred (over {MAX_PAIRS_PER_BOX} close "
                f"pairs a box), too many to score. Remove repeated annotations, and apply NMS to the detections."
            )

    pairs = Pairs(
        *(
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("detections", "ground_truth", "overlaps")
        )
    )
    return pairs[
        np.lexsort((-pairs.ground_truth if later_wins else pairs.ground_truth, -pairs.overlaps, pairs.detections))
    ]


def _overlaps(
    detections: DetectionRows, picks: np.ndarray, ground_truth: GroundTruthRows, rows: np.ndarray, crowds: np.ndarray
) -> np.ndarray:
    """The overlap of each pair. For polygons, one below `LEAST_OVERLAP` may be only an upper bound."""
    own, other = detections.box_areas[picks], ground_truth.box_areas[rows]

    def share(shared: np.ndarray) -> np.ndarray:
        whole = np.where(crowds, own, own + other - shared)
        return np.divide(shared, whole, out=np.zeros_like(shared), where=whole > 0)

    shared = intersection(detections.boxes.take(picks, axis=0), ground_truth.boxes.take(rows, axis=0))
    if detections.polygons is not None and ground_truth.polygons is not None:
        shared = np.minimum(shared, np.minimum(own, other))
        close = np.flatnonzero(share(shared) >= LEAST_OVERLAP)
        exact = polygon.intersection(detections.polygons[picks[close]], ground_truth.polygons[rows[close]])
        shared[close] = np.minimum(shared[close], exact)
    return share(shared)


def assign(pairs: Pairs, reusable: np.ndarray) -> Pairs:
    """Let each detection in turn, lowest row first, take its first pair whose object is still free.

    `pairs` are sorted by detection and then by preference, and so is the result. Ground-truth rows marked in
    `reusable` stay free. The outcome is that of the plain loop, but each round settles every detection whose first
    choice no earlier, unsettled detection could still take. Real results need a handful of rounds; a
    long chain of overlapping boxes would need one for each link, so the plain loop finishes when rounds gain little.
    """
    if not len(pairs):
        return pairs
    won = np.zeros(len(pairs), bool)
    live, detections, ground_truth = np.arange(len(pairs)), pairs.detections, pairs.ground_truth
    settled, taken = np.zeros(detections[-1] + 1, bool), np.zeros(len(reusable), bool)
    earliest = np.empty(len(reusable), np.int64)
    while len(live):
        earliest[ground_truth] = len(settled)
        np.minimum.at(earliest, ground_truth, detections)
        wins = np.flatnonzero(
            run_starts(detections) & ((earliest[ground_truth] == detections) | reusable[ground_truth])
        )
        won[live[wins]] = settled[detections[wins]] = True
        taken[ground_truth[wins]] = ~reusable[ground_truth[wins]]
        rest = np.flatnonzero(~(settled[detections] | taken[ground_truth]))
        stalled = len(rest) > 0.9 * len(live)
        live, detections, ground_truth = live[rest], detections[rest], ground_truth[rest]
        if stalled:
            break
    for pair, detection, row in zip(live.tolist(), detections.tolist(), ground_truth.tolist(), strict=True):
        if not (settled[detection] or taken[row]):
            won[pair] = settled[detection] = True
            taken[row] = not reusable[row]
    return pairs[won]
