"""Where SORA-DET keeps what it can make again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$SORA_DET_CACHE`, else the user's cache folder. It may not exist yet, and can be deleted at any time."""
    if chosen := os.environ.get("SORA_DET_CACHE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("sora-det", appauthor=False)
