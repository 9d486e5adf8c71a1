"""Which photos to match, and matching them so that a stopped job goes on."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from sora_det.common.errors import UserError
from sora_det.common.pipeline import ordered_map
from sora_det.common.progress import progress
from sora_det.media.poses import Poses
from sora_det.media.terrain import Terrain
from sora_det.survey.features import FEATURE, find_features, find_ties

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

    def __init__(self, store: sqlite3.Connection, keys: Sequence[str], read: Callable[[int], np.ndarray]) -> None:
        self._store, self._keys, self._read = store, keys, read

    def __call__(self, poses: Poses, pairs: Sequence[Pair]) -> Ties:
        names = {(a, b): self._keys[a] + self._keys[b] for a, b in pairs}
        missing = [pair for pair in pairs if self._get("ties", names[pair]) is None]
        photos = sorted({photo for pair in missing for photo in pair})
        photos = [photo for photo in photos if self._get("features", self._keys[photo]) is None]
        found = ordered_map(lambda photo: self._find_features(poses, photo), photos, _WORKERS)
        for photo, features in zip(progress(photos, "features"), found, strict=True):
            if features is not None:
                self._put("features", self._keys[photo], features)

        def match(job: tuple[Pair, list[bytes | None]]) -> np.ndarray | None:
            pair, (first, second) = job
            if first is None or second is None:
                return None
            return find_ties(np.frombuffer(first, FEATURE), np.frombuffer(second, FEATURE), poses, pair)

        jobs = ((pair, [self._get("features", self._keys[photo]) for photo in pair]) for pair in missing)
        for pair, ties in zip(
            progress(missing, "matching", unit="pair"), ordered_map(match, jobs, _WORKERS), strict=True
        ):
            if ties is not None:
                self._put("ties", names[pair], ties)
        stored = ((pair, self._get("ties", name)) for pair, name in names.items())
        return {pair: np.frombuffer(ties, np.float32).reshape(-1, 2, 2) for pair, ties in stored if ties}

    def _find_features(self, poses: Poses, photo: int) -> np.ndarray | None:
        try:
            return find_features(self._read(photo), poses, photo)
        except UserError as error:
            _log.warning("Placed by its metadata alone: %s", error)
            return None

    def _get(self, table: str, key: str) -> bytes | None:
        row = self._store.execute(f"SELECT value FROM {table} WHERE key = ?", [key]).fetchone()
        return row and row[0]

    def _put(self, table: str, key: str, value: np.ndarray) -> None:
        self._store.execute(f"REPLACE INTO {table} VALUES (?, ?)", [key, value.tobytes()])


@contextmanager
def open_store(folder: Path) -> Iterator[sqlite3.Connection]:
    """A `Matcher`'s store. The features, 0.25 MB a photo, are removed once the block succeeds; the ties stay."""
    ties, features = folder / "ties-1.sqlite", folder / "features-1.sqlite"
    try:
        with closing(sqlite3.connect(ties, isolation_level=None)) as store:
            store.execute("ATTACH ? AS scratch", [str(features)])
            for schema, table in (("main", "ties"), ("scratch", "features")):
                store.execute(f"PRAGMA {schema}.synchronous = OFF")
                store.execute(f"CREATE TABLE IF NOT EXISTS {schema}.{table} (key TEXT PRIMARY KEY, value BLOB)")
            yield store
    except sqlite3.Error as error:
        raise UserError(
            f"{folder}: the matches cannot be kept there ({error}). Free some space, or delete its .sqlite files."
        ) from error
    features.unlink()
