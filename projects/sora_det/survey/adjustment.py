"""Adjusting all poses together, so that tie points meet on the ground. The metadata are priors only.

This is bundle adjustment without unknowns for the points. Both rays of a tie are taken to the ground, and a point
above or below it shows as a gap in one known direction, along which the gap therefore counts for little. Weights are
robust (Cauchy), and each Gauss-Newton step is one sparse factorisation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from sora_det.media.camera import Camera
from sora_det.media.placing import metadata_errors
from sora_det.media.poses import EAST, FOCAL, NORTH, POSE_SIZE, TURN, UP, Poses
from sora_det.media.terrain import Terrain
from sora_det.survey.features import MAX_TIES, MIN_TIES, SIDE, level_points
from sora_det.survey.links import WRONG_HEADING, Links, first_headings, height_factor, wrapped
from sora_det.survey.pairs import Ties

SAMPLES = 64

_TIE_ERROR = 1.0
"""Pixels at `features.SIDE`."""
_RELIEF = 0.03
"""The standard deviation of a tie's height above the ground, as a share of the camera's."""
_LOOSENESS = (30, 15, 8, 4, 2, 1, 1, 1, 1, 1, 1, 1)
"""The factor on the ties' errors in each step. Early steps must not take the priors' own errors for outliers."""
_CAUCHY = 3.0
_PAIRS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Alignment:
    """P adjusted photos.

    Attributes:
        errors: float32 `(P, POSE_SIZE, SAMPLES)`: draws of all poses' errors together, scaled so that
            `errors @ errors.T` is their covariance. Photos that are tied err alike. It leaves out `shared_error`.
        shared_error: The standard deviation along each axis, in metres, of a shift of the whole flight.
        aligned: bool `(P,)`: whether a photo is tied to another.
        turns: `(P,)`: radians anticlockwise from the recorded heading.
        height_factor: What the recorded heights were multiplied by, if they were plainly wrong; else 1.
        surface: `(T, 3)`: the tie points whose elevation the rays tell.
    """

    poses: Poses
    errors: np.ndarray
    shared_error: float
    aligned: np.ndarray
    turns: np.ndarray
    height_factor: float
    surface: np.ndarray


def adjust(cameras: Sequence[Camera], recorded: Poses, ties: Ties, terrain: Terrain) -> Alignment:
    """A photo without ties keeps its recorded pose, corrected by what the flight's photos are found to share."""
    heights = recorded.centres[:, 2] - terrain.elevation(recorded.centres)
    links = Links.of(ties)
    factor = height_factor(cameras, recorded, heights, links)
    recorded, heights = recorded.changed(np.outer(heights * (factor - 1), np.eye(POSE_SIZE)[UP])), heights * factor
    links, turns = first_headings(cameras, recorded, heights, links)
    mapping, deviations, shared_error = _unknowns(cameras, heights)
    own_turns = np.arange(len(recorded)) * 6 + TURN
    headless = np.array([camera.yaw is None for camera in cameras]) | (np.abs(turns) > WRONG_HEADING)
    tied = np.isin(np.arange(len(recorded)), links.photos)
    deviations[own_turns[headless & (tied | (turns == 0))]] = math.pi
    means = np.zeros(len(deviations))
    means[own_turns] = np.where(headless, 0, -turns)

    poses = start = recorded.changed(np.eye(POSE_SIZE)[TURN] * turns[:, None])
    values = np.zeros(len(deviations))
    elevations = _first_elevations(poses, links, terrain)
    for looseness in _LOOSENESS:
        blocks, gradients, points = _linearise(poses, links, elevations, looseness)
        elevations = terrain.elevation(points.reshape(-1, 4)[:, :2]).reshape(elevations.shape)
        precisions = 1 / (deviations**2 + ((values - means) / (2 * _CAUCHY)) ** 2)
        columns = (links.photos[..., None] * POSE_SIZE + np.arange(POSE_SIZE)).reshape(-1, 2 * POSE_SIZE)
        gather = sparse.eye_array(mapping.shape[0], format="csr")[columns.ravel()] @ mapping
        diagonal = sparse.bsr_array((blocks, np.arange(len(links)), np.arange(len(links) + 1)), (columns.size,) * 2)
        solver = splu(
            sparse.csc_array(gather.T @ diagonal.tocsr() @ gather + sparse.diags_array(precisions)),
            "MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        step = solver.solve(-(gather.T @ gradients.ravel()) - precisions * (values - means))
        values += step
        poses = start.changed((mapping @ values).reshape(-1, POSE_SIZE))
        if looseness == 1 and np.abs(step / deviations).max() < 0.02:
            break

    # A draw from N(0, H) taken through the inverse of H is a draw of the solution's error.
    rng = np.random.default_rng(0)
    sizes, axes = np.linalg.eigh(blocks)
    roots = (axes * np.sqrt(np.maximum(sizes, 0))[:, None]).astype(np.float32)
    draws = (roots @ rng.standard_normal((len(links), 2 * POSE_SIZE, SAMPLES), np.float32)).reshape(-1, SAMPLES)
    draws = gather.T @ draws + np.sqrt(precisions)[:, None] * rng.standard_normal((len(values), SAMPLES))
    errors = (mapping @ solver.solve(draws) / math.sqrt(SAMPLES)).reshape(-1, POSE_SIZE, SAMPLES).astype(np.float32)
    agrees = points[..., 3] > 0.5
    aligned = np.isin(np.arange(len(recorded)), links.photos[agrees.sum(axis=1) >= MIN_TIES / 2])
    turns = wrapped(turns + (mapping @ values)[TURN::POSE_SIZE])
    surface = points[agrees & np.isfinite(points[..., 2])][:, :3]
    return Alignment(poses, errors, shared_error, aligned, turns, factor, surface)


def _unknowns(cameras: Sequence[Camera], heights: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, float]:
    """Six unknowns for each photo, then those that the photos of one lens share.

    Returns:
        The matrix that takes them to changes of the poses; their priors' standard deviations; and that of a shift
        of the whole flight, which no picture can show and which is therefore no unknown.
    """
    own, shared = np.array([metadata_errors(*each) for each in zip(cameras, heights, strict=True)]).swapaxes(0, 1)
    shared_error = float(np.median(shared[:, EAST]))
    shared[:, [EAST, NORTH]] = 0
    lenses = np.array([(*camera.shape, round(math.log(camera.focal_length or 1) * 20)) for camera in cameras])
    lenses = np.unique(lenses, axis=0, return_inverse=True)[1].ravel()
    # Seen from above, a lower flight with a wider lens gives the same pictures, and small biases in many photos add
    # up along that valley. So the shared height is an offset, not a factor, and the lens's prior grows with the flight.
    counts = np.bincount(lenses)
    shared[:, UP] = (np.bincount(lenses, shared[:, UP]) / counts)[lenses]
    shared[:, FOCAL] /= np.sqrt(np.maximum(counts / 10, 1))[lenses]
    photos, numbers = np.nonzero(shared)
    mapping = sparse.hstack(
        [
            sparse.kron(sparse.eye_array(len(cameras)), np.eye(POSE_SIZE, 6)),
            sparse.coo_array(
                (shared[photos, numbers], (photos * POSE_SIZE + numbers, lenses[photos] * POSE_SIZE + numbers))
            ),
        ],
        format="csr",
    )
    mapping.eliminate_zeros()
    return mapping, np.concatenate([own[:, :6].ravel(), np.ones(mapping.shape[1] - 6 * len(cameras))]), shared_error


def _first_elevations(poses: Poses, links: Links, terrain: Terrain) -> np.ndarray:
    """`(Q, MAX_TIES)`: to begin with, the ground at the middle of each pair's ties."""
    middles = poses.to_ground(links.photos[:, 0], links.pixels[:, :, 0].mean(axis=1), terrain)[:, 2]
    middles = np.where(np.isnan(middles), terrain.elevation(poses.centres[links.photos[:, 0]]), middles)
    return np.repeat(middles[:, None], MAX_TIES, axis=1)


def _linearise(
    poses: Poses, links: Links, elevations: np.ndarray, looseness: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair's block of the normal equations and of the gradient; and `(Q, MAX_TIES, 4)`, each tie's east, north,
    elevation (NaN where its rays are too alike to tell) and weight."""
    blocks = np.zeros((len(links), 2 * POSE_SIZE, 2 * POSE_SIZE))
    gradients, ties = np.zeros(blocks.shape[:2]), np.zeros((len(links), MAX_TIES, 4))
    for first in range(0, len(links), _PAIRS_AT_ONCE):
        part = slice(first, first + _PAIRS_AT_ONCE)
        ends = [_TieEnds.of(poses, *links[part].end(end), elevations[part].ravel()) for end in (0, 1)]
        gaps, parallax = ends[0].points - ends[1].points, ends[0].leans - ends[1].leans
        # Gaps count in pixels. In metres, the fit would gain by shrinking the whole flight.
        jacobians = np.concatenate(
            [
                sign * end.shifts - gaps[..., None] * end.growth[:, None] / 2
                for sign, end in zip((1, -1), ends, strict=True)
            ],
            axis=2,
        )
        noise = np.hypot(ends[0].pixel, ends[1].pixel) * _TIE_ERROR * looseness
        spread = np.maximum(np.hypot(*parallax.T), 1e-9)
        along = np.where(spread[:, None] > 1e-9, parallax / spread[:, None], (1, 0))
        whiten = np.stack([along, along[:, ::-1] * (-1, 1)], axis=1)
        whiten[:, 0] /= np.hypot(noise, _RELIEF * ends[0].drop * spread)[:, None]
        whiten[:, 1] /= noise[:, None]
        residuals = (whiten @ gaps[..., None])[..., 0]
        # A treetop is an outlier along the parallax only, but a false match in both directions.
        weights = links.real[part].reshape(-1, 1) / (1 + (residuals / _CAUCHY) ** 2)
        weights[:, 0] *= weights[:, 1]
        weights[:, 1] *= np.minimum(8 * weights[:, 0], 1)
        rows = (whiten @ jacobians).reshape(-1, 2 * MAX_TIES, 2 * POSE_SIZE)
        weighted = (rows * weights.reshape(-1, 2 * MAX_TIES, 1)).transpose(0, 2, 1)
        blocks[part], gradients[part] = weighted @ rows, (weighted @ residuals.reshape(-1, 2 * MAX_TIES, 1))[..., 0]
        rise = np.where(noise < _RELIEF * ends[0].drop * spread, -(gaps * along).sum(axis=1) / spread, np.nan)
        middles = (ends[0].points + ends[1].points + (ends[0].leans + ends[1].leans) * np.nan_to_num(rise)[:, None]) / 2
        ties[part] = np.column_stack([middles, elevations[part].ravel() + rise, weights[:, 1]]).reshape(-1, MAX_TIES, 4)
    return blocks, gradients, ties


@dataclass(frozen=True, eq=False)
class _TieEnds:
    """N rays at given elevations: the `drop` to there, and the metres that a `pixel` at `features.SIDE` spans."""

    points: np.ndarray
    leans: np.ndarray
    shifts: np.ndarray
    growth: np.ndarray
    drop: np.ndarray
    pixel: np.ndarray

    @classmethod
    def of(cls, poses: Poses, index: np.ndarray, pixels: np.ndarray, elevations: np.ndarray) -> _TieEnds:
        outward, drop = level_points(poses, index, pixels), np.maximum(poses.centres[index, 2] - elevations, 0.5)
        points = poses.centres[index] + np.column_stack([outward, -np.ones(len(drop))]) * drop[:, None]
        pixel = working_pixels(poses, index, points)
        return cls(points[:, :2], -outward, *poses.jacobians(index, points), drop, pixel)


def working_pixels(poses: Poses, index: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(N,)`: the metres that a pixel at `features.SIDE` spans at each point."""
    angles = np.maximum(poses.sizes.max(axis=1) / SIDE, 1) / poses.focal_lengths
    return np.abs(poses.depths(index, points)) * angles[index]
