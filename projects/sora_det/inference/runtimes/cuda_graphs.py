"""Replaying a whole pass as one CUDA graph. Launched one by one, its hundreds of small kernels leave a GPU idle.

A graph is used only once its first replay has matched an eager pass. Otherwise the work goes on eagerly.
"""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger("sora_det")

T = TypeVar("T")

MAX_SHAPES = 32
EAGER_RUNS = 2
"""A shape is captured once it has come this often, so that a folder of odd sizes pays for no captures."""
TOLERANCE = 0.03
"""Of a result's norm. Atomic sums in half precision differ from run to run; a broken graph differs by far more."""

_eager_jobs: set[str] = set()
_failed_graphs: list[Any] = []


def checked_graph(
    job: str,
    work: Callable[[], T],
    record: Callable[[], Callable[[], T]],
    observe: Callable[[Callable[[], T]], Sequence[Tensor]],
) -> Callable[[], T] | None:
    """What `record` makes, if it gives what `work` gives. Else None, with one warning, for the rest of the process.

    Args:
        job: "Training" or "Inference".
        record: captures `work`, and returns its replay.
        observe: calls what it is given, and returns copies of the results to compare.
    """
    if job in _eager_jobs:
        return None
    expected = observe(work)  # before the capture, so that the two never hold memory together
    try:
        replay = record()
        if all(_is_close(*pair) for pair in zip(expected, observe(replay), strict=True)):
            return replay
        reason = "its first replay differs from an eager pass"
    except RuntimeError as error:
        reason = "its capture failed: " + str(error).strip().partition("\n")[0][:200]
    _eager_jobs.add(job)
    logger.warning("%s goes on without a CUDA graph, which is slower and no less right (%s).", job, reason)
    return None


@dataclass(frozen=True, eq=False)
class Graph(Generic[T]):
    """Calling it replays the graph, which overwrites `result`."""

    graph: Any
    result: T
    device: torch.device

    def __call__(self) -> T:
        with torch.cuda.device(self.device):
            self.graph.replay()
        return self.result


def capture(work: Callable[[], T], device: torch.device, beside: Graph[Any] | None = None) -> Graph[T]:
    """Rehearse `work`, since libraries set themselves up per thread and stream, and capture it.

    Args:
        beside: a graph whose memory this one shares. Each result must then be copied before another graph runs.
    """
    stream, graph = _capture_stream(device), torch.cuda.CUDAGraph()
    pool = beside.graph.pool() if beside else torch.cuda.graph_pool_handle()
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        # `torch.cuda.graph` does not leave the stream when a capture fails, so it is entered here too.
        with torch.cuda.stream(stream):
            work()
            try:
                # Other threads, such as a loader's and NCCL's, go on calling CUDA meanwhile.
                with _isolated(), torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    result = work()
            except RuntimeError:
                _recover(graph, device, pool)
                raise
    return Graph(graph, result, device)


@dataclass
class _Entry:
    runs: int = 0
    slot: Tensor | None = None
    graph: Any = None


class GraphCache:
    """Runs passes on a device, and keeps a graph for each of the latest shapes that recur. For one thread at a time."""

    def __init__(self, device: torch.device, *, capture: bool) -> None:
        self._device, self._capturing = device, capture
        self._entries: dict[Hashable, _Entry] = {}

    def run(self, key: Hashable, work: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        """`work(batch)`, on the host: `(B, K, columns)`. One key and shape must always mean the same pass."""
        key = (key, batch.shape)
        entry = self._entries[key] = self._entries.pop(key, _Entry())
        if len(self._entries) > MAX_SHAPES:
            del self._entries[next(iter(self._entries))]
        if self._capturing and entry.runs == EAGER_RUNS:
            slot = batch.to(self._device, copy=True)
            on_slot = partial(work, slot)
            beside = next((each.graph for each in self._entries.values() if each.graph), None)
            entry.graph = checked_graph("Inference", on_slot, partial(capture, on_slot, self._device, beside), _columns)
            entry.slot = slot if entry.graph else None
        entry.runs += 1
        if entry.slot is None:
            return work(batch.to(self._device, non_blocking=True)).cpu()
        entry.slot.copy_(batch, non_blocking=True)
        return entry.graph().to("cpu", copy=True)


def _columns(run: Callable[[], Tensor]) -> Sequence[Tensor]:
    """Each sorted by itself, since a top-k may put rows that tie in any order."""
    return run().sort(1).values.unbind(2)


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    """A pass in float16 may overflow, and must then do so both times."""
    expected, actual = (each.float().nan_to_num(0, 0, 0) for each in (expected, actual))
    gap, size = (torch.linalg.vector_norm(each, dtype=torch.float64) for each in (actual - expected, expected))
    return bool(gap <= TOLERANCE * size + 1e-6)


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for all captures: graphs that share memory reuse it only on the stream that freed it."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Keep a capture apart from other graphs' ends.

    Destroying a graph frees its stream's cuBLAS workspace, which other graphs may still use (PyTorch's issue 193402).
    With the workspaces cleared before and after, as `torch.compile` clears them, each graph has its own in its own
    memory. The garbage collector is paused, because destroying a graph during a capture would end that capture.
    """
    collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()


def _recover(graph: Any, device: torch.device, pool: Any) -> None:
    """After a failed capture, PyTorch's allocator and random generator may believe that it is still going on."""
    _failed_graphs.append(graph)  # they may still point to it
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with contextlib.suppress(RuntimeError):  # a capture that ends well resets the generator
        scratch = torch.zeros(1, device=device)
        with torch.cuda.graph(
            torch.cuda.CUDAGraph(), stream=_capture_stream(device), capture_error_mode="thread_local"
        ):
            scratch.add_(1)
