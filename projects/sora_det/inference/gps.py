"""Where a photo was taken, from its EXIF data."""

from __future__ import annotations

from pathlib import Path

from sora_det.media.camera import Position, read_camera

__all__ = ["Position", "gps_position"]


def gps_position(path: str | Path) -> Position | None:
    """The camera's position. None if the photo has none, or a damaged one, or was taken without a fix."""
    camera = read_camera(path)
    return camera.position if camera else None
