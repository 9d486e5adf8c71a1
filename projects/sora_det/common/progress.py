"""Showing the progress of long work."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from sora_det.common.names import one_line

T = TypeVar("T")

LOG_SECONDS = 10
_log = logging.getLogger("sora_det")


def progress(items: Iterable[T] | None, label: str, *, total: int | None = None, unit: str = "image") -> tqdm[T]:
    """On a terminal, a bar with the time left for work that lasts over a second; else a log line now and then."""
    common = {"desc": one_line(label), "total": total, "unit": unit, "leave": False}
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(items, delay=1, dynamic_ncols=True, **common)
    pace = {"delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "miniters": 1}
    return tqdm(items, file=_LogLines(), ncols=0, **pace, **common)


class _LogLines:
    """Takes the place of a bar's terminal."""

    def write(self, text: str) -> None:
        if text := text.replace("\x1b[A", "").strip():  # a bar within another moves the cursor back up
            _log.info("%s", text)

    def flush(self) -> None:
        pass
