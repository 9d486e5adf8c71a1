"""How much memory this process can still take."""

from __future__ import annotations

from pathlib import Path

import psutil

# For cgroup v2 and v1: the controller's folder, its limit, its use, and the part of that use which can be reclaimed.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_memory(root: Path = Path("/")) -> int:
    """Bytes: the least of what the machine has free and what each enclosing container or Slurm job still allows."""
    free = [psutil.virtual_memory().available]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, reclaimable = _CGROUPS[controller]
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / part for part in (group, *group.parents)):
            if (folder / limit).exists() and (allowed := (folder / limit).read_text().strip()).isdecimal():
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                free.append(int(allowed) - int((folder / usage).read_text()) + int(statistics.get(reclaimable, 0)))
    return max(0, min(free))
