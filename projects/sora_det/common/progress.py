"""Progress bars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T] | None, label: str, *, total: int | None = None, unit: str = "image") -> tqdm[T]:
    """A bar with the time left, on standard error, for work that lasts over a second and has a terminal."""
    return tqdm(items, desc=label, total=total, unit=unit, delay=1, leave=False, disable=None, dynamic_ncols=True)
