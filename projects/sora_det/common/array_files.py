"""Arrays that a job saves for itself or for its other processes, and can work out again."""

from __future__ import annotations

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from sora_det.common.files import atomic_path


def save_arrays(path: Path, *arrays: ArrayLike) -> None:
    """Write an `.npz` file atomically."""
    with atomic_path(path) as scratch:
        np.savez(scratch, *arrays)


def load_arrays(path: Path) -> list[np.ndarray] | None:
    """None if the file is missing, or fails its checksums as it may after a power cut."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return list(arrays.values())
    except (OSError, EOFError, ValueError, BadZipFile):
        return None
