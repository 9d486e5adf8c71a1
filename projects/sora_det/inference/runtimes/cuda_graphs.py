"""Replaying a whole pass as one CUDA graph. Launched one by one, its hundreds of small kernels leave a GPU idle."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Pass = Callable[[Tensor], Tensor]

MAX_SHAPES = 32
EAGER_RUNS = 2
"""A shape is captured once it has come this often, so that a folder of odd sizes pays for no captures."""


@dataclass
class _Entry:
    work: Pass
    runs: int = 0
    replay: Pass | None = None


class GraphCache:
    """Runs passes on a device, and keeps a graph for each of the latest shapes that recur. For one thread at a time."""

    def __init__(self, device: torch.device, *, capture: bool) -> None:
        self._device, self._capturing = device, capture
        self._entries: dict[Hashable, _Entry] = {}

    def run(self, key: Hashable, prepare: Callable[[], Pass], batch: Tensor) -> Tensor:
        """The result, on the host, of the pass that `prepare` makes. One key and shape always mean the same pass."""
        key = (key, batch.shape)
        entry = self._entries.pop(key) if key in self._entries else _Entry(prepare())
        self._entries[key] = entry
        if len(self._entries) > MAX_SHAPES:
            del self._entries[next(iter(self._entries))]
        if self._capturing and entry.runs == EAGER_RUNS:
            entry.replay = self._capture(entry.work, batch.to(self._device, copy=True))
        entry.runs += 1
        result = entry.replay(batch) if entry.replay else entry.work(batch.to(self._device, non_blocking=True))
        return result.to("cpu", copy=True)

    def _capture(self, work: Pass, slot: Tensor) -> Pass:
        # Graphs may share their memory, because each one's result is copied out before the next one runs.
        # Freed memory is reused only on the stream that freed it.
        shared = next((entry.replay for entry in self._entries.values() if isinstance(entry.replay, _Graph)), None)
        with torch.cuda.device(slot.device):
            stream, pool = (shared.stream, shared.graph.pool()) if shared else (torch.cuda.Stream(), None)
            return _Graph(slot, stream, *capture(lambda: work(slot), stream, pool))


def capture(work: Callable[[], T], stream: Any, pool: Any = None) -> tuple[Any, T]:
    """A graph of `work`, and the result that each replay overwrites.

    It is rehearsed first, since libraries set themselves up per thread and stream, and may not during a capture.
    """
    gc.collect()  # collecting an old graph in the middle would end the capture
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a loader's and NCCL's, go on calling CUDA meanwhile.
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        return graph, work()


@dataclass
class _Graph:
    slot: Tensor
    stream: Any
    graph: Any
    result: Tensor

    def __call__(self, batch: Tensor) -> Tensor:
        with torch.cuda.device(self.slot.device):
            self.slot.copy_(batch, non_blocking=True)
            self.graph.replay()
        return self.result
