"""Which files and folders are results of a job. Readers ask, so that they never take predictions for labels."""

from __future__ import annotations

import os
from pathlib import Path

STATE_FOLDER = ".sora-det"
"""The hidden folder that marks a folder with results."""
_NAMES = "names"


def names_of_results(folder: str | Path) -> set[str] | None:
    """The names, directly in `folder`, of what jobs made there. None if no job has kept a list."""
    try:
        return set(map(os.fsdecode, Path(folder, STATE_FOLDER, _NAMES).read_bytes().split(b"\0")))
    except OSError:
        return None


def add_names_of_results(folder: Path, names: set[str]) -> None:
    """One append, so that several processes can add at once."""
    with (folder / STATE_FOLDER / _NAMES).open("ab") as file:
        file.write(b"".join(b"\0" + os.fsencode(name) for name in sorted(names)))
