"""The ties of all pairs of photos, and the heights and headings that they give as a first guess."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.sparse.linalg import spsolve

from sora_det.media.camera import Camera
from sora_det.media.placing import GPS_ERROR, HEADING_ERROR, SHARED_HEADING_ERROR
from sora_det.media.poses import Poses
from sora_det.survey.features import MAX_TIES, level_points
from sora_det.survey.pairs import Ties

WRONG_HEADING = math.radians(30)
"""A recorded heading that is further than this from what the pictures show is taken as wrong, and has no weight."""
WRONG_HEIGHT = 1.3
"""Likewise a factor on a flight's heights, as after a take-off from a cliff."""

_TURN_ERROR = math.radians(1.5)
"""Of the turn between two photos."""


@dataclass(frozen=True, eq=False)
class Links:
    """The ties of Q pairs, padded to `MAX_TIES` each by repeats that are not `real`."""

    photos: np.ndarray
    pixels: np.ndarray
    real: np.ndarray

    @classmethod
    def of(cls, ties: Ties) -> Links:
        pixels = np.array([np.resize(each, (MAX_TIES, 2, 2)) for each in ties.values()]).reshape(-1, MAX_TIES, 2, 2)
        real = np.arange(MAX_TIES) < np.array([len(each) for each in ties.values()])[:, None]
        return cls(np.array(list(ties), np.int64).reshape(-1, 2), pixels, real)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, keep: np.ndarray | slice) -> Links:
        return Links(self.photos[keep], self.pixels[keep], self.real[keep])

    def end(self, end: int) -> tuple[np.ndarray, np.ndarray]:
        """The photo and the pixel of every tie at one end."""
        return np.repeat(self.photos[:, end], MAX_TIES), self.pixels[:, :, end].reshape(-1, 2)


def _similarities(poses: Poses, links: Links) -> tuple[np.ndarray, np.ndarray]:
    """For each link, the factor that takes the second photo's `level_points` to the first's, and the second camera's
    place among the first's. Both are complex numbers, so that a product turns and scales."""
    first, second = ((level_points(poses, *links.end(end)) @ (1, 1j)).reshape(-1, MAX_TIES) for end in (0, 1))
    first_middle, second_middle = first.mean(axis=1), second.mean(axis=1)
    first, second = first - first_middle[:, None], second - second_middle[:, None]
    factors = (first * second.conj()).sum(axis=1) / (np.abs(second) ** 2).sum(axis=1)
    return factors, first_middle - factors * second_middle


def height_factor(cameras: Sequence[Camera], poses: Poses, heights: np.ndarray, links: Links) -> float:
    """What all heights must be multiplied by to fit the distances flown. It is 1 unless they are plainly wrong."""
    a, b = links.photos.T
    gps_errors = np.array([camera.position_error or GPS_ERROR for camera in cameras])
    by_gps = np.hypot(*(poses.centres[a, :2] - poses.centres[b, :2]).T)
    baselines = np.abs(_similarities(poses, links)[1])
    telling = (by_gps > 3 * np.hypot(gps_errors[a], gps_errors[b])) & (baselines > 0.03)
    if telling.sum() < max(3, len(links) / 4):
        return 1.0
    factor = float(np.median(by_gps[telling] / (baselines * heights[a])[telling]))
    return 1.0 if 1 / WRONG_HEIGHT < factor < WRONG_HEIGHT else factor


def first_headings(
    cameras: Sequence[Camera], poses: Poses, heights: np.ndarray, links: Links
) -> tuple[Links, np.ndarray]:
    """The links that GPS bears out, and the turn of each photo from its recorded heading, as a first guess.

    Ties give the turn between two photos, and so the shape of each connected group. A group is then turned as a
    whole to fit its GPS track and its recorded headings, any of which may be wrong.
    """
    factors, baselines = _similarities(poses, links)
    a, b = links.photos.T
    baselines, track = baselines * heights[a], poses.centres[:, :2] @ (1, 1j)
    gps_errors = np.array([camera.position_error or GPS_ERROR for camera in cameras])
    by_pictures, by_gps = np.abs(baselines), np.abs(track[b] - track[a])
    slack = 5 * np.hypot(gps_errors[a], gps_errors[b]) + 0.1 * heights[a] + 0.6 * np.maximum(by_pictures, by_gps)
    sound = (np.abs(by_pictures - by_gps) < slack) & (np.abs(np.log(np.abs(factors) * heights[a] / heights[b])) < 0.8)
    links, factors, baselines = links[sound], factors[sound], baselines[sound]

    graph = sparse.csr_array((np.ones(len(links)), tuple(links.photos.T.astype(np.int32))), (len(poses),) * 2)
    groups = connected_components(graph, directed=False)[1]
    roots = np.unique(groups, return_index=True)[1]
    precisions = 1 / np.maximum(gps_errors[a] ** 2 + gps_errors[b] ** 2, 2)
    turns = _agreed_turns(links, factors, baselines, (track[b] - track[a])[sound], precisions[sound], roots, len(poses))
    steps = baselines * np.exp(1j * turns[links.photos[:, 0]])
    link_of = {pair: link for link, pair in enumerate(map(tuple, links.photos.tolist()))}
    places, has_heading = np.zeros(len(poses), complex), np.array([camera.yaw is not None for camera in cameras])
    for root in roots[np.bincount(groups) > 1]:
        members, parents = breadth_first_order(graph, root, directed=False)
        for photo, parent in zip(members[1:].tolist(), parents[members[1:]].tolist(), strict=True):
            step = steps[link_of[parent, photo]] if parent < photo else -steps[link_of[photo, parent]]
            places[photo] = places[parent] + step
        shape, flown = places[members] - places[members].mean(), track[members] - track[members].mean()
        agreement = (flown * shape.conj() / np.maximum(gps_errors[members], 1) ** 2).sum()
        turns[members] += _best_turn(agreement, turns[members[has_heading[members]]])
    turns = wrapped(turns)
    _follow_strips(cameras, turns, np.isin(np.arange(len(poses)), links.photos))
    return links, turns


def _agreed_turns(
    links: Links,
    factors: np.ndarray,
    baselines: np.ndarray,
    flown: np.ndarray,
    precisions: np.ndarray,
    roots: np.ndarray,
    count: int,
) -> np.ndarray:
    """Turns that fit all links at once, since along a chain of links their errors add up.

    With a complex number for each turn, this is linear least squares. The steps `flown` by GPS keep far parts of a
    flight from drifting, and a faint pull on each group's root settles a group that did not move.
    """
    a, b = links.photos.T
    rotations, pick = factors / np.abs(factors), sparse.eye_array(count, format="csr")
    differences = pick[b] - sparse.diags_array(rotations) @ pick[a]
    pulls, targets = np.zeros(count), np.zeros(count, complex)
    pulls[roots] = targets[roots] = 1e-3
    np.add.at(pulls, a, precisions * np.abs(baselines) ** 2)
    np.add.at(targets, a, precisions * flown * baselines.conj())
    misses = np.zeros(len(links))
    for _ in range(4):
        weights = sparse.diags_array(1 / (_TURN_ERROR**2 + misses**2))
        system = sparse.csc_array(differences.conj().T @ weights @ differences + sparse.diags_array(pulls))
        turns = np.angle(spsolve(system, targets))
        misses = wrapped(turns[b] - turns[a] - np.angle(rotations))
    return turns


def _best_turn(agreement: complex, turns: np.ndarray) -> float:
    """The likeliest turn of a group, given its `agreement` with GPS, and its photos' turns from their headings."""
    candidates = np.radians(np.arange(360))
    misses, deviation = np.abs(wrapped(candidates[:, None] + turns)), math.hypot(HEADING_ERROR, SHARED_HEADING_ERROR)
    right, reverse = (np.exp(-((each / deviation) ** 2) / 2) for each in (misses, math.pi - misses))
    headings = np.log(right + 0.1 * reverse + 0.005).sum(axis=1)
    # Headings go wrong by whole strips, so many of them weigh little more than a few.
    likelihoods = (agreement * np.exp(-1j * candidates)).real + headings * min(1, 4 / max(len(turns), 1))
    return float(candidates[likelihoods.argmax()])


def _follow_strips(cameras: Sequence[Camera], turns: np.ndarray, tied: np.ndarray) -> None:
    """Turn a photo without ties like the photo before or after it, if both record one heading and that is wrong."""
    settled, photos = tied.copy(), list(range(len(cameras)))
    for order in (photos, photos[::-1]):
        for before, photo in pairwise(order):
            yaws = cameras[before].yaw, cameras[photo].yaw
            if settled[before] and not settled[photo] and yaws[0] is not None and yaws[1] is not None:
                settled[photo] = abs(wrapped(math.radians(yaws[0] - yaws[1]))) < WRONG_HEADING
                if settled[photo] and abs(turns[before]) > WRONG_HEADING:
                    turns[photo] = turns[before]


def wrapped(angles: Any) -> Any:
    return (angles + math.pi) % (2 * math.pi) - math.pi
