"""Which photos to match, and matching them so that a stopped job goes on."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.spatial import KDTree

from sora_det.common.errors import UserError
from sora_det.common.pipeline import ordered_map
from sora_det.common.progress import progress
from sora_det.media.poses import Poses
from sora_det.media.terrain import Terrain
from sora_det.survey.features import find_features, find_ties
from sora_det.survey.store import Store

Pair = tuple[int, int]
Ties = dict[Pair, np.ndarray]
"""For photos `first < second`, what `find_ties` gives."""

_NEIGHBOURS, _SECTORS = 96, 8
_WORKERS = min(os.cpu_count() or 1, 6)
_log = logging.getLogger("sora_det")


def choose_pairs(poses: Poses, terrain: Terrain) -> list[Pair]:
    """A few neighbours of each photo, so that the work grows no faster than the flight.

    They are the next photo, and the nearest in each direction, which links strips however dense each strip is.
    Nearness is that of the ground in view, and for oblique photos also that of the cameras, as headings may be wrong.
    """
    heights = poses.centres[:, 2] - terrain.elevation(poses.centres)
    axes = poses.rotations[:, :, 2]
    sines = np.maximum(-axes[:, 2], 0.5)
    targets = poses.centres[:, :2] + axes[:, :2] * (heights / sines)[:, None]
    radii = np.hypot(*poses.sizes.T) / 2 / poses.focal_lengths * heights / sines
    pairs = {(photo, photo + 1) for photo in range(len(poses) - 1)} | _nearest_by_direction(targets, radii)
    if (sines < 0.94).any():
        pairs |= _nearest_by_direction(poses.centres[:, :2], radii)
    return sorted(pairs)


def _nearest_by_direction(points: np.ndarray, radii: np.ndarray) -> set[Pair]:
    if len(points) < 2:
        return set()
    distances, others = KDTree(points).query(points, min(_NEIGHBOURS, len(points)))
    offsets = points[others] - points[:, None]
    sectors = np.round(np.arctan2(offsets[..., 1], offsets[..., 0]) / (2 * np.pi) * _SECTORS) % _SECTORS
    photos = np.arange(len(points))
    usable = (distances < 0.75 * (radii[:, None] + radii[others])) & (others != photos[:, None])
    pairs: set[Pair] = set()
    for sector in range(_SECTORS):
        fits = usable & (sectors == sector)
        ends = np.column_stack([photos, others[photos, fits.argmax(axis=1)]])[fits.any(axis=1)]
        pairs.update(zip(ends.min(axis=1).tolist(), ends.max(axis=1).tolist(), strict=True))
    return pairs


class Matcher:
    """Finds the ties of pairs of photos. Features and ties are kept on disk, under the photos' `keys`.

    Args:
        keys: One for each photo, which changes whenever its pixels or its camera do.
        read: Gives a photo's pixels, at `features.SIDE` or larger. It is called in threads.
    """

    def __init__(self, store: Store, keys: Sequence[str], read: Callable[[int], np.ndarray]) -> None:
        self._store, self._keys, self._read = store, keys, read
        self._unreadable: set[int] = set()

    def __call__(self, poses: Poses, pairs: Sequence[Pair]) -> Ties:
        self.match(poses, pairs)
        stored = ((pair, self._store.ties(self._name(pair))) for pair in pairs)
        return {pair: ties for pair, ties in stored if ties is not None and len(ties)}

    def unmatched(self, pairs: Iterable[Pair]) -> list[Pair]:
        return [pair for pair in pairs if not self._store.has_ties(self._name(pair))]

    def find_features(self, poses: Poses, photos: Iterable[int]) -> None:
        """Store those that are missing."""
        missing = [photo for photo in photos if not self._store.has_features(self._keys[photo])]
        for _ in progress(
            ordered_map(lambda photo: self._features(poses, photo), missing, _WORKERS), "features", total=len(missing)
        ):
            pass

    def match(self, poses: Poses, pairs: Iterable[Pair]) -> None:
        """Store the ties that are missing."""
        missing = self.unmatched(pairs)
        self.find_features(poses, photos_of(missing))

        def match(pair: Pair) -> np.ndarray | None:
            first, second = (self._features(poses, photo) for photo in pair)
            return None if first is None or second is None else find_ties(first, second, poses, pair)

        matched = ordered_map(match, missing, _WORKERS)
        for pair, ties in zip(progress(missing, "matching", unit="pair"), matched, strict=True):
            if ties is not None:
                self._store.put_ties(self._name(pair), ties)

    def _features(self, poses: Poses, photo: int) -> np.ndarray | None:
        """From the store if they are there by now, as another process may have put them."""
        if (features := self._store.features(self._keys[photo])) is not None or photo in self._unreadable:
            return features
        try:
            features = find_features(self._read(photo), poses, photo)
        except UserError as error:
            _log.warning("Placed by its metadata alone: %s", error)
            self._unreadable.add(photo)
            return None
        self._store.put_features(self._keys[photo], features)
        return features

    def _name(self, pair: Pair) -> str:
        return self._keys[pair[0]] + self._keys[pair[1]]


def photos_of(pairs: Iterable[Pair]) -> list[int]:
    return sorted({photo for pair in pairs for photo in pair})
