"""Remembering what was read from a data set's files, for as long as they stay the same.

Entries are `.npz` files of plain arrays in the cache folder, since the data itself may be read-only. Each is
swapped in whole, so ranks that index at the same time can at worst repeat each other's work. Writing one
removes those that have gone unused the longest.
"""

from __future__ import annotations

import hashlib
import logging
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain
from pathlib import Path

import numpy as np

from sora_det import __version__
from sora_det.common.cache import cache_folder
from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path

Columns = dict[str, np.ndarray]

# File systems keep time in ticks: of up to 10 ms, or of up to 2 s where they keep no fractions. A file that is
# younger than a tick could change again unnoticed, so it is not cached yet.
_FINE_TICK_NS, _COARSE_TICK_NS = 30_000_000, 2_000_000_000
_LAYOUT_VERSION = 3

KEPT_DAYS, KEPT_ENTRIES, KEPT_BYTES = 60, 1000, 4 << 30

_caching = ContextVar("caching", default=True)


@contextmanager
def caching(wanted: bool) -> Iterator[None]:
    """Turns `cached_columns` off, for more small files than are worth an entry each."""
    token = _caching.set(wanted)
    try:
        yield
    finally:
        _caching.reset(token)


def cached_columns(kind: str, paths: Sequence[str], read: Callable[[], Columns]) -> Columns:
    """`read()`, or what it returned before if none of the files that it reads has changed."""
    if not paths or not _caching.get():
        return read()
    stamps, settled = _stamps(paths)
    fingerprint = np.frombuffer(hashlib.sha256(_joined(paths) + stamps.tobytes()).digest(), np.uint8)
    entry = _entry(kind, f"{paths[0]} {len(paths)}")  # train and trainval start with the same file
    columns = _load(entry)
    if np.array_equal(columns.pop("fingerprint", ()), fingerprint):
        return columns
    columns = read()
    if settled.all():
        _store(entry, {"fingerprint": fingerprint, **columns})
    return columns


def cached_per_file(
    kind: str, paths: Sequence[str], compute: Callable[[list[str]], Sequence[tuple[int, int]]]
) -> np.ndarray:
    """int64 `(I, 2)`: two numbers for each file, computed only for files that are new or have changed.

    `compute` gives `(0, 0)` for a file that it fails on, and is asked about that file again next time.
    """
    values = np.zeros((len(paths), 2), np.int64)
    if not paths:
        return values
    stamps, settled = _stamps(paths)
    entry = _entry(kind, os.path.dirname(paths[0]))
    old = _load(entry)
    unchanged = old and old["paths"].tobytes() == _joined(paths) and np.array_equal(old["stamps"], stamps)
    if unchanged and old["values"].any(axis=1).all():
        return old["values"]
    known = {path: row for row, path in enumerate(os.fsdecode(old["paths"].tobytes()).split("\0"))} if old else {}
    if known:
        rows = np.array([known.pop(path, -1) for path in paths])
        same = (rows >= 0) & (old["stamps"][rows] == stamps).all(axis=1)
        values[same] = old["values"][rows[same]]
    todo = np.flatnonzero(~values.any(axis=1))
    if len(todo):
        values[todo] = compute([paths[index] for index in todo.tolist()])
    if (settled[todo] & values[todo].any(axis=1)).any():
        new = {"stamps": stamps, "values": values * settled[:, None]}
        if known:  # files of the same folder that another split asked about
            new = {name: np.concatenate([column, old[name][list(known.values())]]) for name, column in new.items()}
        _store(entry, {"paths": np.frombuffer(_joined([*paths, *known]), np.uint8), **new})
    return values


def _stamps(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each file's identity, and whether it can be trusted.

    Unlike the modification time, the change time cannot be set back by `cp -p`, `rsync` or `unzip`.
    """
    now = time.time_ns()
    stamps = np.fromiter(chain.from_iterable(map(_stamp, paths)), np.int64).reshape(-1, 4)
    times = stamps[:, 1:3]
    ticks = np.where(times % 1_000_000_000, _FINE_TICK_NS, _COARSE_TICK_NS)
    return stamps, (stamps[:, 0] >= 0) & (np.abs(now - times) >= ticks).all(axis=1)


def _stamp(path: str) -> tuple[int, int, int, int]:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return -1, 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino & (1 << 63) - 1


def _joined(paths: Sequence[str]) -> bytes:
    return os.fsencode("\0".join(paths))


def _entry(kind: str, place: str) -> Path:
    key = hashlib.sha256(_joined([__version__, str(_LAYOUT_VERSION), place])).hexdigest()[:24]
    return cache_folder() / "index" / f"{kind}-{key}.npz"


def _load(entry: Path) -> Columns:
    """Nothing, unless the entry is whole."""
    columns = {}
    try:
        with zipfile.ZipFile(entry) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    columns[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                    if member.read(1):  # its checksum is compared only at its end
                        return {}
        if columns.pop("arrays") != len(columns):
            return {}
    except Exception:  # a damaged archive raises nearly any kind
        return {}
    with suppress(OSError):
        os.utime(entry)
    return columns


def _store(entry: Path, columns: Columns) -> None:
    try:
        with atomic_path(entry) as scratch:
            np.savez(scratch, arrays=len(columns), **columns)  # type: ignore[arg-type]
        _prune(entry)
    except UserError as error:
        logging.getLogger("sora_det").info(
            "The index is not cached (%s). Set SORA_DET_CACHE to a folder that can be written.", error.__cause__
        )


def _prune(newest: Path) -> None:
    """Other processes may be reading and pruning too; at worst they index their files again."""
    entries = []
    for path in newest.parent.glob("*.npz"):
        with suppress(OSError):
            status = path.stat()
            entries.append((path == newest, status.st_mtime, status.st_size, path))
    oldest, size = time.time() - KEPT_DAYS * 86400, 0
    for count, (is_newest, used, length, path) in enumerate(sorted(entries, reverse=True), 1):
        size += length
        if not is_newest and (used < oldest or count > KEPT_ENTRIES or size > KEPT_BYTES):
            with suppress(OSError):
                path.unlink()
