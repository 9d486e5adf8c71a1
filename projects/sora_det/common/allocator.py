"""Keeping freed memory in the process."""

from __future__ import annotations

import ctypes
import mmap
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -2, -3, -4
_HEAP_BYTES = 64 << 20
_HUGE_PAGED_BYTES = 4 << 30


def keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, for the rest of this process.

    A training iteration on the CPU frees gigabytes that the next one asks for again. Faulting those pages back in
    takes up to a quarter of its time.
    """
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})
    _ask_for_huge_pages()


def keep_feature_maps() -> None:
    """Stop glibc from returning a prediction's maps to the system: faulting them in again takes a sixth of a pass.

    Blocks of up to half a heap come from the heaps, and with this padding a stream's empty heaps are not unmapped.
    """
    _set({_M_MMAP_THRESHOLD: _HEAP_BYTES // 2, _M_TOP_PAD: _HEAP_BYTES})


@cache
def _ask_for_huge_pages() -> None:
    """Have the heap's next gigabytes in huge pages, which many systems give only on request and which spare the TLB.

    The block is never touched, so it takes only address space, and it stays in the heap once it is freed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    import resource  # not on Windows

    if any(
        resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ):
        return
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(_HUGE_PAGED_BYTES)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def _set(settings: dict[int, int]) -> None:
    """See mallopt(3). Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)
