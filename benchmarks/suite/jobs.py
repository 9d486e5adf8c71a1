"""Running and timing jobs, each in a process and a folder of its own.

A job is a function in a module of this package. It does what is not to be timed and returns the work that is, or
None if it only makes an input. The work may return a few words on what it found.

Ultralytics patches other libraries, so the peers' jobs and ours are forked from two processes. These have done their
imports and nothing else: no job gains from, or suffers from, an earlier one. CUDA does not survive a fork, so a job
on a GPU gets a new process instead.
"""

from __future__ import annotations

import gc
import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from typing import Any, NamedTuple

import psutil

Work = Callable[[], object]

CORES = len(os.sched_getaffinity(0))
_MADE = "made"


@dataclass(frozen=True)
class Job:
    """`function` is "module.name". Among the arguments, a `Job` stands for its folder, and `job / name` for a file."""

    function: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, function: str, *arguments: Any, **options: Any) -> Job:
        return cls(function, arguments, tuple(sorted(options.items())))

    @property
    def on_gpu(self) -> bool:
        return dict(self.options).get("device") == "cuda"

    def __truediv__(self, name: str) -> File:
        return File(self, name)


@dataclass(frozen=True)
class File:
    job: Job
    name: str


class Result(NamedTuple):
    """Seconds on the wall, and on the processor in all threads and child processes."""

    wall: float = 0
    cpu: float = 0
    remark: str = ""
    error: str = ""


class Bench:
    """Runs each job once, after those that it needs. Inputs that an earlier run left in `folder` are used again."""

    def __init__(self, folder: Path) -> None:
        self.results: dict[Job, Result] = {}
        self._folder = folder
        self._sides: dict[str, ProcessPoolExecutor] = {}

    def __enter__(self) -> Bench:
        os.environ["OMP_NUM_THREADS"] = str(CORES)
        return self

    def __exit__(self, *_: object) -> None:
        for side in self._sides.values():
            side.shutdown(cancel_futures=True)

    def run(self, job: Job) -> Result:
        if job not in self.results:
            try:
                self.results[job] = self._run(job)
            except Exception as error:  # whatever it is, the other rows go on
                self.results[job] = Result(error=f"{type(error).__name__}: {error}")
        return self.results[job]

    def _run(self, job: Job) -> Result:
        folder = self._home(job)
        if (folder / _MADE).exists():
            return Result()
        arguments, options = self._resolve(job.arguments), dict(self._resolve(job.options))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        task = self._folder, folder, job.function, arguments, options
        if job.on_gpu:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(_call, *task).result()
        side = "peers" if job.function.startswith("peers.") else "ours"
        if side not in self._sides:
            self._sides[side] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._sides[side].submit(_fork, *task).result()

    def _home(self, job: Job) -> Path:
        return self._folder / f"{job.function}-{hashlib.sha256(repr(job).encode()).hexdigest()[:8]}"

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._resolve, value))
        if isinstance(value, File):
            return self._resolve(value.job) / value.name
        if not isinstance(value, Job):
            return value
        if error := self.run(value).error:
            raise RuntimeError(f"it needs {value.function}, which failed:\n{error}")
        return self._home(value)


class Iterations:
    """A callback for after each iteration of a training. It times `timed` of them after `warmup`, and ends the job."""

    def __init__(self, warmup: int, timed: int, batch: int) -> None:
        self._warmup, self._timed, self._batch = warmup, timed, batch
        self._done, self._start = 0, (0.0, 0.0)

    def __call__(self, *_: Any, **__: Any) -> None:
        self._done += 1
        if self._done == self._warmup:
            self._start = _clocks()
        elif self._done == self._warmup + self._timed:
            wall, cpu = (now - then for now, then in zip(_clocks(), self._start, strict=True))
            raise _Timed(Result(wall, cpu, f"{self._timed * self._batch / wall:.2f} images/s, {peak_memory()}"))

    def of(self, train: Work) -> Work:
        def work() -> None:
            train()
            raise RuntimeError(f"Training ended after {self._done} iterations, too few to time.")

        return work


class _Timed(BaseException):
    """Carries a result out through a trainer."""


def peak_memory() -> str:
    """Of the GPU if the job uses one, else of its largest process."""
    if cuda := _cuda():
        return f"{cuda.max_memory_reserved() / 2**30:.1f} GiB of {cuda.get_device_name()}"
    return f"{max(getrusage(who).ru_maxrss for who in (RUSAGE_SELF, RUSAGE_CHILDREN)) / 2**20:.1f} GiB"


def command(*words: object) -> Work:
    """The work of running a program, from its start to its exit."""
    return lambda: subprocess.run([str(word) for word in words], check=True, stdin=subprocess.DEVNULL)


def boxes(counts: list[int]) -> str:
    return f"{sum(counts) / len(counts):,.0f} boxes"


@cache
def _import(name: str, root: Path) -> Any:
    multiprocessing.set_start_method("fork", force=True)  # as in a user's program, for the loaders' workers
    module = import_module(f"{__package__}.{name}")
    if hasattr(module, "prepare"):
        module.prepare(root)
    gc.freeze()  # or collecting would copy the pages of everything that was imported
    return module


def _call(root: Path, folder: Path, function: str, arguments: tuple, options: dict[str, Any]) -> Result:
    module, name = function.split(".")
    return _measure(folder, getattr(_import(module, root), name), arguments, options)


def _fork(root: Path, folder: Path, function: str, arguments: tuple, options: dict[str, Any]) -> Result:
    _import(function.partition(".")[0], root)
    results = multiprocessing.SimpleQueue()
    process = multiprocessing.Process(target=lambda: results.put(_call(root, folder, function, arguments, options)))
    process.start()
    process.join()
    return Result(error=f"Its process ended with status {process.exitcode}.") if results.empty() else results.get()


def _measure(folder: Path, job: Callable[..., Work | None], arguments: tuple, options: dict[str, Any]) -> Result:
    os.chdir(folder)
    os.environ["SORA_DET_CACHE"] = str(folder / "cache")
    with open("log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        if (work := job(*arguments, **options)) is None:
            Path(_MADE).touch()
            return Result()
        start = _clocks()
        remark = work()
        wall, cpu = (now - then for now, then in zip(_clocks(), start, strict=True))
        return Result(wall, cpu, remark if isinstance(remark, str) else "")
    except _Timed as timed:
        return timed.args[0]
    except (Exception, SystemExit):
        return Result(error=(folder / "log").read_text(errors="replace")[-1500:] + traceback.format_exc(-4)[-1500:])
    finally:
        for worker in multiprocessing.active_children():
            worker.terminate()


def _clocks() -> tuple[float, float]:
    """Wall time once the GPU is idle, and the CPU time of this process and its children, ended or not."""
    if cuda := _cuda():
        cuda.synchronize()
    wall = time.perf_counter()
    cpu = sum(usage.ru_utime + usage.ru_stime for usage in map(getrusage, (RUSAGE_SELF, RUSAGE_CHILDREN)))
    for child in multiprocessing.active_children():
        with suppress(psutil.NoSuchProcess):
            cpu += sum(psutil.Process(child.pid).cpu_times()[:2])
    return wall, cpu


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None
