"""Sightings: the boxes of aligned photos, taken to the surface that the tie points show."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
from scipy.spatial import KDTree

from sora_det.geometry import oriented
from sora_det.geometry.detections import Detections
from sora_det.media.placing import CENTRE_ERROR, box_sizes, ground_boxes
from sora_det.media.terrain import Terrain
from sora_det.survey.adjustment import SAMPLES, Alignment, working_pixels

AT_ONCE = 16384
"""Sightings, or pairs of them, in one step of the arithmetic."""

_SURFACE_POINTS = 12
_ALIGNMENT_ERROR = 1.2
"""Pixels at `features.SIDE`: what pinhole cameras cannot explain, such as a rolling shutter."""
_POINT_SIZE = 0.03
"""The size taken for an object whose box has none, as a share of the photo's long side."""
_EDGE = 0.003
"""A box this near the photo's edge, as a share of the long side, is taken as cut."""


@dataclass(frozen=True, eq=False)
class Sightings:
    """N boxes on the ground.

    Attributes:
        photos, labels, scores: `(N,)`.
        tracks: `(N,)`: sightings that share a number above 0 are known to be one object.
        points: `(N, 3)`: where the ray through the box's centre meets the surface.
        leans: `(N, 2)`, as `Poses.leans`.
        sizes: `(N,)`, metres.
        outward: `(N, 2)`: for a box that the photo's edge cuts, the direction of the rest of its object; else 0.
        visible: `(N,)`: such a box's metres in that direction.
        blur: `(N,)`: metres by which aligned photos may still disagree there.
        relief: `(N,)`: the standard deviation of the surface's elevation there.
        shifts: float32 `(N, 2, SAMPLES)`: how `Alignment.errors` move the point.
        boxes: `(N, 5)`, as `ground_boxes` gives them, for oriented detections; else `(N, 0)`.
    """

    photos: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    tracks: np.ndarray
    points: np.ndarray
    leans: np.ndarray
    sizes: np.ndarray
    outward: np.ndarray
    visible: np.ndarray
    blur: np.ndarray
    relief: np.ndarray
    shifts: np.ndarray
    boxes: np.ndarray

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, keep: np.ndarray | slice) -> Sightings:
        return Sightings(*(getattr(self, field.name)[keep] for field in fields(self)))

    @property
    def cut(self) -> np.ndarray:
        return np.asarray(self.outward.any(axis=1))

    def variances(self, sizes: np.ndarray) -> np.ndarray:
        """`(N,)`: of each point along each axis under perfect poses, if its object is of the given size and not cut."""
        return ((CENTRE_ERROR * sizes) ** 2 + self.blur**2) * (1 + (self.leans**2).sum(axis=1) / 2)

    def completed(self, sizes: np.ndarray) -> np.ndarray:
        """`(N, 2)`: where the centres lie at elevation 0, once cut boxes are extended to objects of the given sizes."""
        hidden = np.maximum(sizes - self.visible, 0)
        return self.points[:, :2] + self.outward * hidden[:, None] / 2 - self.leans * self.points[:, 2:]


def place_sightings(
    alignment: Alignment, terrain: Terrain, photos: np.ndarray, detections: Detections, tracks: np.ndarray
) -> tuple[np.ndarray, Sightings]:
    """Which detections have a position, and those as sightings. `photos` and `tracks` have a number for each."""
    poses, boxes = alignment.poses, detections.bounds.astype(np.float64)
    are_points = (boxes[:, :2] == boxes[:, 2:]).all(axis=1)
    boxes += np.outer(are_points * _POINT_SIZE * poses.sizes[photos].max(axis=1), (-0.5, -0.5, 0.5, 0.5))
    points = poses.to_ground(photos, (boxes[:, :2] + boxes[:, 2:]) / 2, terrain)
    placed = np.isfinite(points[:, 0])
    photos, boxes, points, are_points = photos[placed], boxes[placed], points[placed], are_points[placed]
    leans, drops = poses.leans(photos, points), poses.centres[photos, 2] - points[:, 2]
    relief = terrain.elevation_error(points)
    rises = np.zeros(len(points))
    if len(alignment.surface) >= _SURFACE_POINTS:
        rises, spreads = _surface_rises(alignment.surface, terrain, points, leans, drops)
        rises, relief = rises * alignment.aligned[photos], np.where(alignment.aligned[photos], spreads, relief)
    points += np.column_stack([leans, np.ones(len(rises))]) * rises[:, None]
    shifts = np.empty((len(points), 2, SAMPLES), np.float32)
    for start in range(0, len(points), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        shifts[part] = poses.ground_errors(photos[part], points[part], alignment.errors, terrain)
    edges = np.maximum(_EDGE * poses.sizes[photos].max(axis=1, keepdims=True), 1)
    sides = (boxes[:, 2:] >= poses.sizes[photos] - edges).astype(float) - (boxes[:, :2] <= edges)
    sides[are_points | (detections.geometry == "point")] = 0
    sizes, extents = box_sizes(poses, photos, boxes, points), np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    on_ground = np.zeros((len(points), 0))
    if detections.geometry == "oriented":
        rows = detections.boxes[placed].astype(np.float64)
        on_ground = ground_boxes(poses, photos, rows, points)
        # Unlike its bounds, a box's own sides do not depend on which way the camera faces.
        sizes = np.where(are_points, sizes, box_sizes(poses, photos, oriented.unrotated(rows), points))
    visible = np.where(sides, extents, extents.max(axis=1, keepdims=True)).min(axis=1)
    outward = np.einsum("nij,nj->ni", poses.rotations[photos, :, :2], sides)
    outward = outward[:, :2] - leans * outward[:, 2:]
    return placed, Sightings(
        photos=photos,
        labels=detections.labels[placed],
        scores=detections.scores[placed],
        tracks=tracks[placed],
        points=points,
        leans=leans,
        sizes=sizes,
        outward=outward,
        visible=visible * poses.depths(photos, points) / poses.focal_lengths[photos],
        blur=_ALIGNMENT_ERROR * working_pixels(poses, photos, points),
        relief=relief,
        shifts=shifts,
        boxes=on_ground,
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
