"""Pinhole cameras over the ground: from pixels to the ground and back, and how errors of the pose carry over.

The world's axes are east, north and up, in metres. A camera's are right, down and forward. A small change of a pose
has `POSE_SIZE` numbers: the shift (3), a rotation vector in the world's axes (3), the logarithm of the focal
length's factor, and the first radial coefficient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sora_det.media.camera import MIN_DEPRESSION, Camera
from sora_det.media.terrain import Terrain

POSE_SIZE = 8
EAST, NORTH, UP, TILT_EAST, TILT_NORTH, TURN, FOCAL, RADIAL = range(POSE_SIZE)

_UNDISTORTION_STEPS = 12
_OUTLINE = np.concatenate([np.linspace(*ends, 8, endpoint=False) for ends in (
    ((0, 0), (0, 1)), ((0, 1), (1, 1)), ((1, 1), (1, 0)), ((1, 0), (0, 0))
)])  # fmt: skip


@dataclass(frozen=True, eq=False)
class Poses:
    """P cameras. Methods take `index`, int `(N,)`, which gives the camera of each of N pixels or points.

    Attributes:
        centres: `(P, 3)`.
        rotations: `(P, 3, 3)`, from the camera's axes to the world's.
        focal_lengths: `(P,)`, in pixels.
        distortions: `(P, 3)`, radial.
        sizes: `(P, 2)`, width and height.
    """

    centres: np.ndarray
    rotations: np.ndarray
    focal_lengths: np.ndarray
    distortions: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, cameras: Sequence[Camera], centres: np.ndarray) -> Poses:
        """Every camera needs a pitch and a focal length. One without a yaw faces north."""
        angles = np.array([(camera.yaw or 0.0, camera.pitch, camera.roll) for camera in cameras], np.float64)
        yaw, pitch, roll = np.radians(angles).T
        forward = np.column_stack([np.sin(yaw) * np.cos(pitch), np.cos(yaw) * np.cos(pitch), np.sin(pitch)])
        level = np.column_stack([np.cos(yaw), -np.sin(yaw), np.zeros_like(yaw)])
        right = level * np.cos(roll)[:, None] + np.cross(forward, level) * np.sin(roll)[:, None]
        return cls(
            np.asarray(centres, np.float64),
            np.stack([right, np.cross(forward, right), forward], axis=2),
            np.array([camera.focal_length for camera in cameras], np.float64),
            np.array([camera.distortion for camera in cameras], np.float64),
            np.array([camera.shape[::-1] for camera in cameras], np.float64),
        )

    def __len__(self) -> int:
        return len(self.centres)

    def changed(self, changes: np.ndarray) -> Poses:
        """The poses after `(P, POSE_SIZE)` changes."""
        from scipy.spatial.transform import Rotation

        return replace(
            self,
            centres=self.centres + changes[:, :3],
            rotations=Rotation.from_rotvec(changes[:, 3:6]).as_matrix() @ self.rotations,
            focal_lengths=self.focal_lengths * np.exp(changes[:, FOCAL]),
            distortions=self.distortions + changes[:, RADIAL, None] * (1, 0, 0),
        )

    def rays(self, index: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """`(N, 3)`: the direction of each of `(N, 2)` pixels, scaled to a depth of 1."""
        seen = ideal = (pixels - self.sizes[index] / 2) / self.focal_lengths[index, None]
        if self.distortions.any():
            for _ in range(_UNDISTORTION_STEPS):
                ideal = seen / self._stretch(index, ideal)
        return np.einsum("nij,nj->ni", self.rotations[index], np.column_stack([ideal, np.ones(len(ideal))]))

    def to_ground(self, index: np.ndarray, pixels: np.ndarray, terrain: Terrain) -> np.ndarray:
        """`(N, 3)`; NaN for a ray less than `MIN_DEPRESSION` below the horizon."""
        rays = self.rays(index, pixels)
        steep = -rays[:, 2] >= np.hypot(rays[:, 0], rays[:, 1]) * math.tan(math.radians(MIN_DEPRESSION))
        points = np.full((len(rays), 3), np.nan)
        points[steep] = terrain.intersect(self.centres[index[steep]], rays[steep])
        return points

    def to_pixels(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """`(N, 2)`; NaN for a point behind the camera, or so far aside that the lens's model does not hold."""
        local = np.einsum("nij,ni->nj", self.rotations[index], points - self.centres[index])
        ideal = local[:, :2] / np.where(local[:, 2:] > 1e-6, local[:, 2:], np.nan)
        focal_lengths, middles = self.focal_lengths[index, None], self.sizes[index] / 2
        ideal[np.hypot(*ideal.T) > 1.5 * np.hypot(*(middles / focal_lengths).T)] = np.nan
        return ideal * self._stretch(index, ideal) * focal_lengths + middles

    def footprints(self, terrain: Terrain) -> np.ndarray:
        """`(P, 32, 2)`: the outline of each camera's ground, cut off where rays come too near the horizon."""
        index = np.repeat(np.arange(len(self)), len(_OUTLINE))
        rays = self.rays(index, (_OUTLINE * self.sizes[:, None]).reshape(-1, 2))
        rays[:, 2] = np.minimum(rays[:, 2], -np.hypot(*rays[:, :2].T) * math.tan(math.radians(MIN_DEPRESSION)))
        return terrain.intersect(self.centres[index], rays)[:, :2].reshape(len(self), -1, 2)

    def depths(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """`(N,)`: metres along the optical axis."""
        return np.einsum("ni,ni->n", self.rotations[index, :, 2], points - self.centres[index])

    def jacobians(self, index: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives by the pose, for the pixels that show `points`, on level ground through each point.

        Returns:
            Those of east and north, `(N, 2, POSE_SIZE)`, and of the logarithm of the GSD, `(N, POSE_SIZE)`.
        """
        offsets, depths = points - self.centres[index], self.depths(index, points)[:, None]
        aside = offsets - self.rotations[index, :, 2] * depths
        moves = np.zeros((len(points), POSE_SIZE, 3))
        moves[:, :3] = np.eye(3)
        moves[:, 3:6] = np.cross(np.eye(3), offsets[:, None])
        moves[:, FOCAL] = -aside
        moves[:, RADIAL] = -aside * ((aside / depths) ** 2).sum(axis=1, keepdims=True)
        lengthening = -moves[..., 2] / offsets[:, 2:]
        ground = moves[..., :2] + lengthening[..., None] * offsets[:, None, :2]
        lengthening[:, FOCAL] -= 1
        return ground.transpose(0, 2, 1), lengthening

    def leans(self, index: np.ndarray, points: np.ndarray) -> np.ndarray:
        """`(N, 2)`: the metres east and north that each point's ray travels per metre that it rises."""
        offsets = points - self.centres[index]
        return offsets[:, :2] / offsets[:, 2:]

    def ground_errors(self, index: np.ndarray, points: np.ndarray, errors: np.ndarray, terrain: Terrain) -> np.ndarray:
        """`(N, 2, S)`: how far `points` move over the terrain under each of `(P, POSE_SIZE, S)` errors of the poses."""
        shifts = self.jacobians(index, points)[0] @ errors[index]
        leans, slopes = self.leans(index, points), terrain.slope(points)
        grazing = np.maximum(1 - (leans * slopes).sum(axis=1), 0.1)
        return shifts + leans[..., None] * (slopes[:, None] @ shifts) / grazing[:, None, None]

    def _stretch(self, index: np.ndarray, ideal: np.ndarray) -> np.ndarray:
        k1, k2, k3 = self.distortions[index].T
        square = (ideal**2).sum(axis=1)
        return np.clip(1 + square * (k1 + square * (k2 + square * k3)), 0.5, 2)[:, None]
