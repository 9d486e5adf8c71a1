"""Keeping freed memory in the process."""

from __future__ import annotations

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_HEAP_BYTES = 64 << 20


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, for the rest of this process.

    A training iteration on the CPU frees gigabytes that the next one asks for again. Faulting those pages back in
    takes up to a quarter of its time.
    """
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def keep_feature_maps() -> None:
    """Stop glibc from returning a prediction's maps to the system: faulting them in again takes a sixth of a pass.

    Blocks of up to half a heap come from the heaps, and with this padding a stream's empty heaps are not unmapped.
    """
    _set({_M_MMAP_THRESHOLD: _HEAP_BYTES // 2, _M_TOP_PAD: _HEAP_BYTES})


def _set(settings: dict[int, int]) -> None:
    """See mallopt(3). Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
