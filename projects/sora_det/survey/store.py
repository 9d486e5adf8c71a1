"""Keeping features and ties on disk, so that a stopped survey goes on and processes can share one."""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from sora_det.common.array_files import load_arrays, save_arrays
from sora_det.common.errors import UserError

_TIES, _FEATURES = "ties-1", "features"


class Store:
    """Features by photo and ties by pair. No file has two writers at once, which a network disk would not bear."""

    def __init__(self, folder: Path, ties: sqlite3.Connection, settled: set[str]) -> None:
        self._features, self._ties, self._settled = folder / _FEATURES, ties, settled

    def has_features(self, key: str) -> bool:
        return (self._features / f"{key}.npz").exists()

    def features(self, key: str) -> np.ndarray | None:
        arrays = load_arrays(self._features / f"{key}.npz")
        return arrays[0] if arrays else None

    def put_features(self, key: str, features: np.ndarray) -> None:
        save_arrays(self._features / f"{key}.npz", features)

    def has_ties(self, key: str) -> bool:
        return key in self._settled or self.ties(key) is not None

    def ties(self, key: str) -> np.ndarray | None:
        row = self._ties.execute("SELECT value FROM ties WHERE key = ?", [key]).fetchone()
        return row and np.frombuffer(row[0], np.float32).reshape(-1, 2, 2)

    def put_ties(self, key: str, ties: np.ndarray) -> None:
        self._ties.execute("REPLACE INTO ties VALUES (?, ?)", [key, ties.tobytes()])


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """With the ties of all processes. The features, 0.25 MB a photo, are removed once the block succeeds."""
    with _table(folder / f"{_TIES}.sqlite") as ties:
        for path in sorted(folder.glob(f"{_TIES}.*.sqlite")):
            with _table(path) as share, ties:
                ties.execute("BEGIN")
                ties.executemany("REPLACE INTO ties VALUES (?, ?)", share.execute("SELECT key, value FROM ties"))
            path.unlink()
        yield Store(folder, ties, set())
    shutil.rmtree(folder / _FEATURES, ignore_errors=True)


@contextmanager
def open_share(folder: Path, rank: int) -> Iterator[Store]:
    """For one of several processes. Of the ties that `open_store` has gathered, it knows only that they exist."""
    with _table(folder / f"{_TIES}.sqlite") as ties:
        settled = {key for (key,) in ties.execute("SELECT key FROM ties")}
    with _table(folder / f"{_TIES}.{rank}.sqlite") as ties:
        yield Store(folder, ties, settled)


@contextmanager
def _table(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("CREATE TABLE IF NOT EXISTS ties (key TEXT PRIMARY KEY, value BLOB)")
            yield connection
    except sqlite3.Error as error:
        raise UserError(
            f"{path.parent}: the matches cannot be kept there ({error}). Free some space, or delete its .sqlite files."
        ) from error
