"""The results as Markdown."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from suite.jobs import CORES, Job, Result

NOISE = 1.2
"""Time may grow this much faster than its job before that is marked."""

_PACKAGES = ("torch", "openvino", "onnxruntime", "ultralytics", "sahi", "pycocotools")
_COLUMNS = ("Row", "Job", "Through", "Ours, s", "Peer", "Peer, s", "Ratio", "Growth", "Remarks: ours; peer")
_PEER_PACKAGES = {"SAHI": ("sahi", "ultralytics"), "pycocotools": ("pycocotools",), "hotcoco": ("hotcoco",)}


class Row(NamedTuple):
    """`smaller` is our job of a row like this one with less to do, and how many times less."""

    name: str
    what: str
    interface: str
    ours: Job
    peer_name: str = ""
    peer: Job | None = None
    smaller: tuple[Job, float] | None = None

    def as_installed(self) -> Row:
        """This row, without its peer if that is not installed."""
        packages = _PEER_PACKAGES.get(self.peer_name.partition(",")[0], ("ultralytics",))
        if self.peer is None or all(map(find_spec, packages)):
            return self
        return self._replace(peer_name=f"{self.peer_name} (not installed)", peer=None)

    @property
    def jobs(self) -> list[Job]:
        return [job for job in (self.smaller and self.smaller[0], self.ours, self.peer) if job]


def line(row: Row, results: Mapping[Job, Result], clock: str) -> str:
    """Ratios by `clock`, "wall" or "cpu". What is behind its peer, or grows faster than its job, is bold."""
    ours, peer = results[row.ours], results.get(row.peer)
    ratio = growth = ""
    if peer and not (peer.error or ours.error):
        times = getattr(peer, clock) / getattr(ours, clock)
        ratio = _marked(f"{times:.{2 if times < 2 else 1}f}x", times < 1)
    if row.smaller and not (results[row.smaller[0]].error or ours.error):
        times = getattr(ours, clock) / getattr(results[row.smaller[0]], clock)
        growth = _marked(f"{times:.1f}x for {row.smaller[1]:g}x", times > NOISE * row.smaller[1])
    remarks = "; ".join(each.remark for each in (ours, peer) if each and each.remark)
    return _cells(
        (row.name, row.what, row.interface, _seconds(ours), row.peer_name, _seconds(peer), ratio, growth, remarks)
    )


def table(rows: Sequence[Row], results: Mapping[Job, Result], clock: str) -> str:
    wall, cpu = (sum(getattr(result, name) for result in results.values()) for name in ("wall", "cpu"))
    versions = {each.name: each.version for name in _PACKAGES for each in distributions(name=name)}
    header = (
        f"{CORES} core{'s' * (CORES > 1)} of {_processor()}; Python {platform.python_version()}, "
        f"{', '.join(f'{name} {version}' for name, version in versions.items())}. The timed work took {wall:.0f} s of "
        f"wall time and {cpu:.0f} s of CPU time. Times are wall (CPU); ratios and growth are by "
        f"{'CPU' if clock == 'cpu' else 'wall'} time."
    )
    rule = "|---|---|---|--:|---|--:|--:|--:|---|"
    return "\n".join([header, "", _cells(_COLUMNS), rule, *(line(row, results, clock) for row in rows)])


def _processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    names = (text for text in info.splitlines() if text.startswith("model name"))
    name = next(names, f":{platform.machine()}").partition(":")[2].strip()
    return f"{name}, {'with' if 'bf16' in info else 'without'} bfloat16"


def _seconds(result: Result | None) -> str:
    if result is None:
        return ""
    digits = 3 if result.cpu < 0.1 else 2 if result.cpu < 10 else 1
    return "**failed**" if result.error else f"{result.wall:.{digits}f} ({result.cpu:.{digits}f})"


def _marked(text: str, bad: bool) -> str:
    return f"**{text}**" if bad else text


def _cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
