"""OpenVINO and ONNX Runtime report their use to their makers, from the moment that they are imported."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sora_det.common.errors import UserError


def silence_telemetry() -> None:
    """For this process only: no consent file is read or written."""
    # OpenVINO falls back on a stub of its own when the sender cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def require(name: str) -> None:
    if find_spec(name) is None:
        raise UserError(f"This needs {name}, which is not installed. Run: pip install {name}")


def import_silently(name: str) -> Any:
    """One of the deployment packages, with its telemetry off. All our code imports them through here."""
    silence_telemetry()
    require(name)
    module = import_module(name)
    if name == "onnxruntime":
        module.disable_telemetry_events()  # Windows ignores the variable
    return module
