"""SORA-DET: small-object detection in drone and satellite images."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sora_det.common.errors import UserError
    from sora_det.geometry.detections import Detections
    from sora_det.inference.detector import Detector

__version__ = "0.1.0"
__all__ = ["Detections", "Detector", "UserError"]

_HOMES = {"Detections": "geometry.detections", "Detector": "inference.detector", "UserError": "common.errors"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `sora-det --help` loads no numerical library."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
