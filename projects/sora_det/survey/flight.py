"""From the views of a flight, each with its camera and its boxes, to distinct objects."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from sora_det.geometry.detections import Detections, concatenate
from sora_det.media.camera import MIN_HEIGHT, Camera
from sora_det.media.placing import BELOW_GROUND, DEM_REACH, StandIns, camera_centres, why_unplaced
from sora_det.media.poses import TURN, Poses
from sora_det.media.terrain import Dem, LocalFrame, Terrain
from sora_det.survey.adjustment import Alignment, adjust
from sora_det.survey.links import WRONG_HEADING
from sora_det.survey.merging import find_misses, measure, merge, vote
from sora_det.survey.pairs import Pair, Ties, choose_pairs
from sora_det.survey.sightings import place_sightings

_SITE_CELL = 2000.0
"""Metres. Photos that no chain of cells this large connects are of different sites."""
_EARTH_RADIUS = 6.371e6
_NO_HEADING = "records no heading, and its overlap with other photos does not show one. Give --heading"
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_log = logging.getLogger("sora_det")


@dataclass(frozen=True, eq=False)
class View:
    """A photo, or a frame of a video, with its N detections.

    Attributes:
        name: The name of the photo or video, as results give it.
        path: The file that holds its pixels.
        tracks: int `(N,)`, for video. Numbers above 0 each stand for one object, in all views of the flight.
    """

    name: str
    path: Path
    shape: tuple[int, int]
    camera: Camera | None
    detections: Detections
    frame: int | None = None
    tracks: np.ndarray | None = None


@dataclass(eq=False)
class Placed:
    """What became of a view. Points are longitude and latitude.

    Attributes:
        problem: Why it has no place, and the fix, as a clause that follows its name.
        site: Views of one site are near each other.
        aligned: Whether features tie it to another view.
        heading_was_wrong: Whether it faces another way than it records.
        corners: `(4, 2)`, clockwise from the top left; NaN near the horizon.
    """

    problem: str | None = None
    site: int = -1
    aligned: bool = False
    heading_was_wrong: bool = False
    footprint: np.ndarray | None = None
    corners: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Survey:
    """The M objects of a flight, best first. One without a position is a single box or track, and has NaN.

    Attributes:
        owners: `(N,)`: the object of each detection, with the views' detections in a row.
        scores: The best sighting's, lowered for each view that shows the place but has no box of the object.
        positions: `(M, 2)`, longitude and latitude.
        errors: The radius in metres that holds the true position 95 times in 100.
        missed: `(K, 6)`: an object, such a view, and the xyxy box that it lacks.
        dimensions: `(M, 3)`: length, width and heading, as `ground_dimensions` gives them. NaN unless oriented.
    """

    views: Sequence[View]
    placed: list[Placed]
    detections: Detections
    owners: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    positions: np.ndarray
    errors: np.ndarray
    missed: np.ndarray
    dimensions: np.ndarray

    @property
    def sightings(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=len(self.scores))

    @property
    def misses(self) -> np.ndarray:
        return np.bincount(self.missed[:, 0].astype(int), minlength=len(self.scores))

    @property
    def detection_views(self) -> np.ndarray:
        """`(N,)`: the view of each detection."""
        return np.repeat(np.arange(len(self.views)), np.array([len(view.detections) for view in self.views], int))


class Site(NamedTuple):
    """Views that are near each other and can be placed: their indices, cameras and recorded poses."""

    number: int
    members: np.ndarray
    cameras: list[Camera]
    poses: Poses
    frame: LocalFrame
    terrain: Terrain


def find_sites(views: Sequence[View], stand_ins: StandIns) -> Iterator[Site]:
    """Detections play no part in this."""
    cameras = (view.camera and stand_ins.fill(view.camera) for view in views)
    usable = {
        index: camera
        for index, camera in enumerate(cameras)
        if camera and not why_unplaced(camera, stand_ins, needs_heading=False)
    }
    for number, members in enumerate(_sites(usable)):
        frame, terrain, centres = _lay_out([usable[index] for index in members], stand_ins)
        if (above := centres[:, 2] - terrain.elevation(centres) >= MIN_HEIGHT).any():
            kept = [usable[index] for index in members[above]]
            yield Site(number, members[above], kept, Poses.of(kept, centres[above]), frame, terrain)


Match = Callable[[Poses, Sequence[Pair]], Ties]


def survey_views(views: Sequence[View], stand_ins: StandIns, matcher: Callable[[list[int]], Match]) -> Survey:
    """Align the views, which share their classes, and merge their detections.

    Args:
        matcher: Given the indices of one site's views, returns what finds the ties between them.
    """
    cameras = [view.camera and stand_ins.fill(view.camera) for view in views]
    # A view that records enough is in a site, which sets its place below, unless it is under the ground.
    placed = [Placed(why_unplaced(camera, stand_ins, needs_heading=False) or BELOW_GROUND) for camera in cameras]
    detections = concatenate([view.detections for view in views], views[0].detections.classes if views else ())
    counts = [len(view.detections) for view in views]
    starts = np.cumsum([0, *counts])
    tracks = np.zeros(len(detections), np.int64)
    for view, start, stop in zip(views, starts, starts[1:], strict=False):
        tracks[start:stop] = 0 if view.tracks is None else view.tracks
    owners, total = np.full(len(detections), -1), 0
    places, missed = [np.zeros((0, 6))], [np.zeros((0, 6))]
    for site, members, site_cameras, poses, frame, terrain in find_sites(views, stand_ins):
        alignment = align(site_cameras, poses, terrain, matcher(members.tolist()))
        if alignment.height_factor != 1:
            _log.info("The photos show %.1f times the recorded height, which was corrected.", alignment.height_factor)
        for index, outcome in zip(members, _outcomes(site_cameras, alignment, frame, terrain, site), strict=True):
            placed[index] = outcome
        headed = np.array([not placed[index].problem for index in members])
        rows = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in members])
        photos = np.repeat(np.arange(len(members)), np.diff(starts)[members])
        rows, photos = rows[headed[photos]], photos[headed[photos]]
        on_ground, sightings = place_sightings(alignment, terrain, photos, detections[rows], tracks[rows])
        merged = merge(sightings, alignment.shared_error)
        misses = find_misses(alignment, terrain, sightings, merged)
        misses = misses[headed[misses[:, 1].astype(int)]]
        missed.append(np.column_stack([misses[:, 0] + total, members[misses[:, 1].astype(int)], misses[:, 2:]]))
        places.append(
            np.column_stack([frame.to_degrees(merged.points[:, :2]), merged.errors, measure(sightings, merged)])
        )
        owners[rows[on_ground]] = merged.owners + total
        total += len(merged.points)
    _own_the_rest(owners, tracks, total)
    return _ranked(views, placed, detections, owners, np.concatenate(places), np.concatenate(missed))


def align(cameras: Sequence[Camera], recorded: Poses, terrain: Terrain, match: Match) -> Alignment:
    """Match and adjust. A photo that turns out to show other ground has other neighbours, and is tried again."""
    pairs = choose_pairs(recorded, terrain)
    ties = match(recorded, pairs)
    alignment = adjust(cameras, recorded, ties, terrain)
    turned = (np.abs(alignment.turns) > WRONG_HEADING) & (-recorded.rotations[:, 2, 2] < 0.94)
    turned |= alignment.height_factor > 1
    if turned.any():
        untried = set(choose_pairs(alignment.poses, terrain)) - set(pairs)
        if more := match(recorded, sorted(pair for pair in untried if turned[list(pair)].any())):
            return adjust(cameras, recorded, ties | more, terrain)
    return alignment


def _degrees(cameras: Sequence[Camera]) -> np.ndarray:
    return np.array([(each.position.longitude, each.position.latitude) for each in cameras if each.position])


def _sites(cameras: dict[int, Camera]) -> list[np.ndarray]:
    if not cameras:
        return []
    longitudes, latitudes = np.radians(_degrees(list(cameras.values()))).T
    points = np.column_stack([np.cos(longitudes), np.sin(longitudes), np.tan(latitudes)]) * np.cos(latitudes)[:, None]
    cells, cell_of = np.unique(np.round(points * _EARTH_RADIUS / _SITE_CELL), axis=0, return_inverse=True)
    first, second = KDTree(cells).query_pairs(1.8, output_type="ndarray").astype(np.int32).T
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), (len(cells),) * 2)
    sites = connected_components(graph, directed=False)[1][cell_of.ravel()]
    return np.split(np.array(list(cameras))[np.argsort(sites, kind="stable")], np.cumsum(np.bincount(sites))[:-1])


def _lay_out(cameras: Sequence[Camera], stand_ins: StandIns) -> tuple[LocalFrame, Terrain, np.ndarray]:
    """A site's frame, its terrain, and its cameras' recorded centres."""
    frame = LocalFrame(*_degrees(cameras[:1])[0])
    points = frame.to_metres(_degrees(cameras))
    frame = LocalFrame(*frame.to_degrees((points.min(axis=0) + points.max(axis=0)) / 2))
    terrain = Dem(stand_ins.dem, frame, np.ptp(points, axis=0).max() / 2 + DEM_REACH) if stand_ins.dem else Terrain()
    return frame, terrain, camera_centres(cameras, frame, terrain, stand_ins)


def _outcomes(
    cameras: Sequence[Camera], alignment: Alignment, frame: LocalFrame, terrain: Terrain, site: int
) -> list[Placed]:
    poses = alignment.poses
    footprints = frame.to_degrees(poses.footprints(terrain))
    pixels = (_CORNERS * poses.sizes[:, None]).reshape(-1, 2)
    corners = frame.to_degrees(poses.to_ground(np.repeat(np.arange(len(poses)), 4), pixels, terrain)[:, :2])
    lost = np.linalg.norm(alignment.errors[:, TURN], axis=1) > math.radians(25)
    wrong = (np.abs(alignment.turns) > WRONG_HEADING) & [camera.yaw is not None for camera in cameras]
    return [
        Placed(_NO_HEADING)
        if lost[photo]
        else Placed(
            None, site, bool(alignment.aligned[photo]), bool(wrong[photo]), footprints[photo], corners[4 * photo :][:4]
        )
        for photo in range(len(poses))
    ]


def _own_the_rest(owners: np.ndarray, tracks: np.ndarray, total: int) -> None:
    """Give each detection without a position to its track's object, or to a new one."""
    tracked = (owners >= 0) & (tracks > 0)
    known = dict(zip(tracks[tracked].tolist(), owners[tracked].tolist(), strict=True))
    for row in np.flatnonzero(owners < 0).tolist():
        owners[row] = known.setdefault(tracks[row], total) if tracks[row] > 0 else total
        total += int(owners[row] == total)


def _ranked(
    views: Sequence[View],
    placed: list[Placed],
    detections: Detections,
    owners: np.ndarray,
    places: np.ndarray,
    missed: np.ndarray,
) -> Survey:
    sightings = np.bincount(owners)
    best = np.full(len(sightings), -np.inf)
    np.maximum.at(best, owners, detections.scores)
    misses = np.bincount(missed[:, 0].astype(int), minlength=len(sightings))
    scores = best * (sightings + 1) / (sightings + 1 + misses)
    order = np.lexsort((np.unique(owners, return_index=True)[1], -scores))
    ranks = np.argsort(order)
    missed[:, 0] = ranks[missed[:, 0].astype(int)]
    places = np.vstack([places, np.full((len(order) - len(places), 6), np.nan)])[order]
    labels = vote(owners, detections.labels, detections.scores)[order]
    positions, errors, dimensions = places[:, :2], places[:, 2], places[:, 3:]
    return Survey(
        views, placed, detections, ranks[owners], labels, scores[order], positions, errors, missed, dimensions
    )
