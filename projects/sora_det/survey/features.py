"""SIFT features of a photo, and the tie points that two photos share."""

from __future__ import annotations

import math

import cv2
import numpy as np

from sora_det.geometry.resize import fitted_shape, resize
from sora_det.media.poses import Poses

SIDE = 800
"""The long side at which features are found. Their errors are measured in pixels of this size."""
MAX_TIES, MIN_TIES = 32, 10
"""Of one pair of photos."""
FEATURE = np.dtype([("pixel", np.float32, 2), ("descriptor", np.uint8, 128)])

_KEPT, _CANDIDATES, _CONTRAST = 1800, 3600, 0.015
_CELLS = 8
_RATIO = 0.82
_TOLERANCE = 0.025
"""How far a tie may lie from where level ground would put it, as a share of the camera's height."""
_MIN_DEPRESSION = math.radians(15)
_RECTIFIED_TILT = math.radians(20)
_STILL = 5.0
"""Metres. Cameras nearer together than this may, for all that GPS tells, be at one place."""


def find_features(image: np.ndarray, poses: Poses, photo: int) -> np.ndarray:
    """`FEATURE` records, in pixels of the full photo, from its RGB or grey `image` of any size."""
    grey = resize(image, fitted_shape(image.shape[:2], min(SIDE, max(image.shape[:2]))))
    grey = cv2.cvtColor(grey, cv2.COLOR_RGB2GRAY) if grey.ndim == 3 else grey
    to_photo, mask = np.diag([*(poses.sizes[photo] / grey.shape[::-1]), 1]), None
    if -poses.rotations[photo, 2, 2] < math.cos(_RECTIFIED_TILT):
        if (rectified := _rectify(grey, to_photo, poses, photo)) is None:
            return np.zeros(0, FEATURE)
        grey, to_photo, mask = rectified
    sift = cv2.SIFT.create(_CANDIDATES, contrastThreshold=_CONTRAST, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grey, mask)
    if not keypoints:
        return np.zeros(0, FEATURE)
    points = np.array([keypoint.pt for keypoint in keypoints]) + 0.5
    kept = _spread(points, np.array([keypoint.response for keypoint in keypoints]), _KEPT)
    features = np.zeros(len(kept), FEATURE)
    features["pixel"] = cv2.perspectiveTransform(points[None, kept], to_photo)[0]
    # RootSIFT (Arandjelovic and Zisserman, 2012).
    shares = descriptors[kept] / np.maximum(descriptors[kept].sum(axis=1, keepdims=True), 1)
    features["descriptor"] = np.minimum(np.sqrt(shares) * 512 + 0.5, 255)
    return features


def find_ties(first: np.ndarray, second: np.ndarray, poses: Poses, photos: tuple[int, int]) -> np.ndarray:
    """float32 `(T, 2, 2)`: the pixels in each of two photos that show the same points. Empty if too few do.

    Only the cameras' tilts and lenses are used, so a wrong heading, height or position does no harm.
    """
    none = np.zeros((0, 2, 2), np.float32)
    if min(len(first), len(second)) < MIN_TIES:
        return none
    rows, columns = _match(first["descriptor"], second["descriptor"])
    ties = np.stack([first["pixel"][rows], second["pixel"][columns]], axis=1)
    # SIFT gives a point once for each of its directions.
    ties = ties[np.sort(np.unique(ties[:, 0].round(), axis=0, return_index=True)[1])]
    if np.linalg.norm(np.subtract(*poses.centres[list(photos), :2])) > _STILL:
        # What stays put while the camera moves is on the lens, on the drone or printed on the picture.
        ties = ties[np.hypot(*(ties[:, 0] - ties[:, 1]).T) > poses.sizes[photos[0]].max() / SIDE]
    if len(ties) < MIN_TIES:
        return none
    source, target = (level_points(poses, np.full(len(ties), photos[end]), ties[:, end]) for end in (0, 1))
    matrix, fits = cv2.estimateAffinePartial2D(source, target, ransacReprojThreshold=_TOLERANCE, maxIters=3000)
    if matrix is None or fits.sum() < MIN_TIES * 0.6 or not 0.25 < math.hypot(*matrix[0, :2]) < 4:
        return none
    # Slopes, and errors of the tilt, need a homography. Seeded so, it cannot settle on chance matches.
    near = np.hypot(*(cv2.transform(source[None], matrix)[0] - target).T) < 6 * _TOLERANCE
    _, on_plane = cv2.findHomography(source[near], target[near], cv2.RANSAC, _TOLERANCE / 2, maxIters=300)
    inliers = np.asarray(fits[:, 0], bool)
    if on_plane is not None and on_plane.sum() > inliers.sum():
        inliers[near] = on_plane[:, 0] > 0
    ties = ties[inliers]
    if len(ties) < MIN_TIES or source[inliers].std(axis=0).max() < _TOLERANCE:
        return none
    return ties[_spread(ties[:, 0], -np.arange(len(ties)), MAX_TIES)]


def level_points(poses: Poses, index: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """`(N, 2)`: where pixels' rays meet level ground one unit below the camera, east and north of it."""
    rays = poses.rays(index, pixels)
    return rays[:, :2] / np.maximum(-rays[:, 2:], 0.05)


def _match(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nearest neighbours that pass Lowe's ratio test, one to one, the most distinct first."""
    a, b = (
        each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1) for each in map(np.float32, (first, second))
    )
    cosines, rows = a @ b.T, np.arange(len(a))
    columns = cosines.argmax(axis=1)
    best = cosines[rows, columns]
    cosines[rows, columns] = -1
    ratios = np.sqrt((1.0001 - best) / (1.0001 - cosines.max(axis=1)))
    rows = np.argsort(ratios)[: np.count_nonzero(ratios < _RATIO)]
    rows = rows[np.sort(np.unique(columns[rows], return_index=True)[1])]
    return rows, columns[rows]


def _spread(points: np.ndarray, strengths: np.ndarray, count: int) -> np.ndarray:
    """The strongest point of each cell of a grid, then the second strongest of each, and so on up to `count`."""
    cells = ((points - points.min(axis=0)) * _CELLS / (np.ptp(points, axis=0) + 1)).astype(int) @ (1, _CELLS)
    order = np.lexsort((-strengths, cells))
    places = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    return order[np.lexsort((-strengths[order], places))[:count]]


def _rectify(
    grey: np.ndarray, to_photo: np.ndarray, poses: Poses, photo: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """An oblique photo's nearer ground as seen from above, the homography back to the photo, and a mask of what is
    ground. SIFT cannot match views from opposite sides without this."""
    focal, (x, y) = poses.focal_lengths[photo], poses.sizes[photo] / 2
    to_rays = poses.rotations[photo] @ np.linalg.inv([[focal, 0, x], [0, focal, y], [0, 0, 1]]) @ to_photo
    grid = np.mgrid[0 : grey.shape[1] : 17j, 0 : grey.shape[0] : 17j, 1:2].reshape(3, -1)
    rays = to_rays @ grid
    rays = rays[:, -rays[2] >= math.sin(_MIN_DEPRESSION) * np.linalg.norm(rays, axis=0)]
    if rays.shape[1] < 34:
        return None
    ground = rays[:2] / -rays[2] * [[1], [-1]]
    # Turned so that the view runs up the picture, which then has the least empty space.
    ahead = ground.mean(axis=1) / np.linalg.norm(ground.mean(axis=1))
    turn = np.array([[-ahead[1], ahead[0]], [-ahead[0], -ahead[1]]])
    ground = turn @ ground
    low, extent = ground.min(axis=1), np.ptp(ground, axis=1)
    scale = min(math.sqrt(1.3 * grey.size / extent.prod()), 2 * SIDE / extent.max())
    to_view = np.vstack([np.column_stack([turn, -low]) * scale, (0, 0, 1)]) @ np.diag([1, -1, -1]) @ to_rays
    half = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV counts from pixels' centres
    matrix, size = np.linalg.inv(half) @ to_view @ half, tuple(np.ceil(extent * scale).astype(int).tolist())
    view = cv2.warpPerspective(grey, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    mask = cv2.warpPerspective(np.full_like(grey, 255), matrix, size, flags=cv2.INTER_NEAREST)
    return view, to_photo @ np.linalg.inv(to_view), cv2.erode(mask, np.ones((7, 7), np.uint8))
