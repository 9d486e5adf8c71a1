"""Keeping OpenVINO from leaving a freed signal stack behind.

On Linux, each core's CPU plug-in installs a stack for signal handlers, and puts back the one before it when it is
freed. If two are freed oldest first, that one is gone by then, and the next signal, such as Ctrl-C, is a segmentation
fault. A plug-in whose stack is no longer installed puts nothing back.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sora_det.compat.telemetry import import_silently


@contextmanager
def kept_signal_stack() -> Iterator[None]:
    """Around anything that loads the plug-in."""
    if sys.platform != "linux":
        yield
        return
    sigaltstack, before = ctypes.CDLL(None).sigaltstack, (ctypes.c_size_t * 3)()  # a stack_t
    sigaltstack(None, before)
    try:
        yield
    finally:
        sigaltstack(before, None)


def openvino_core() -> Any:
    """A core with its CPU plug-in loaded. All our code makes them here."""
    with kept_signal_stack():
        core = import_silently("openvino").Core()
        core.get_versions("CPU")
    return core
