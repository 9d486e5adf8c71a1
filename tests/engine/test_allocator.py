import platform
from pathlib import Path

import pytest
import torch

from sora_det.common.allocator import keep_freed_memory


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs glibc and transparent huge pages",
)
def test_a_large_map_lies_in_a_heap_of_huge_pages():
    keep_freed_memory()
    address = torch.empty(1 << 28).data_ptr() + (1 << 29)
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, stop = (int(each, 16) for each in first.split("-"))
        elif first == "VmFlags:" and start <= address < stop:
            flags = rest
    assert "hg" in flags
