"""How long a job is, roughly, before any of it is decoded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

from sora_det.common.errors import UserError
from sora_det.inference.sources import Source

_BYTES_PER_PASS = 1_000_000
"""A large photo or raster is tiled. Even uncompressed, this much of one holds more pixels than a 640 px frame."""


def estimate_passes(sources: Iterable[Source], every: int, enough: float) -> float:
    """A low estimate of the passes of a 640 px frame that these sources take. Counting stops at `enough`."""
    total = 0.0
    for source in sources:
        try:
            total += _passes(source, every)
        except (UserError, OSError):
            continue  # the job reports it
        if total >= enough:
            break
    return total


def _passes(source: Source, every: int) -> float:
    if source.is_stream:
        return math.inf
    if not source.is_video:
        return max(1, os.path.getsize(source.location) / _BYTES_PER_PASS)
    from sora_det.media.video import Video

    with Video(source.location) as video:
        return (video.length or 0) / every
