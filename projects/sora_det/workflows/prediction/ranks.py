"""Sharing a job between the processes that torchrun starts.

They meet only in the results folder, and none waits for another's share. Each saves its work there as a single
process would, and the last to finish completes the job from what is saved. So the result is that of one process, and
a process that is lost cannot make the others hang.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal, TypeVar, get_args

from filelock import FileLock, Timeout

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.inference.sources import Source
from sora_det.outputs.journal import digest
from sora_det.outputs.results_folder import ResultsFolder

T = TypeVar("T")
_Mark = Literal["begun", "finished", "stopped"]
_log = logging.getLogger("sora_det")


class Stopped(KeyboardInterrupt):
    """A stop of one of several processes. Its text speaks for all of them, and is empty if another process will."""


class Share:
    """This process's part in a job: it is number `rank` of `count`."""

    def __init__(self, folder: ResultsFolder, sources: Sequence[Source], command: str) -> None:
        self.rank, self.count = rank_and_count()
        self._folder = folder
        self._job = digest(command, [source.location for source in sources], self.count)
        self._meeting = FileLock(folder.state / "finish.lock")
        self._held = ExitStack()
        self._last: bool | None = None
        self._lost: list[int] = []
        with suppress(OSError):  # an earlier attempt's mark goes at once, long before another process can finish
            self._unmark(self.rank)

    def of(self, items: Sequence[T]) -> Sequence[T]:
        """Every `count`-th item."""
        return items[self.rank :: self.count]

    def abandoned(self, items: Sequence[T]) -> list[T]:
        """The shares of the processes that ended early. The last process knows them."""
        return [item for rank in self._lost for item in items[rank :: self.count]]

    def runs_of(self, items: Sequence[T], runs: int = 1) -> list[T]:
        """So many runs of consecutive items, for work in which neighbours need the same data."""
        parts = min(runs, max(len(items) // self.count, 1)) * self.count
        return [item for place, item in enumerate(items) if place * parts // len(items) % self.count == self.rank]

    @contextmanager
    def working(self) -> Iterator[None]:
        """Claim the folder, and show the others that this process is alive."""
        with self._folder.claimed(self.rank), self._held:
            if self.count == 1:
                yield
                return
            with self._meeting:
                self._held.enter_context(self._life(self.rank))
                self._mark("begun")
            try:
                yield
            except KeyboardInterrupt:
                raise Stopped(self._stop_message() if self.stop() else "") from None
            except Exception:
                with suppress(UserError, OSError):
                    self.stop()
                raise

    def finish(self) -> bool:
        """Whether this process is the last, and so must complete the job, with any work that others left undone."""
        if (last := self._leave("finished")) and self._lost:
            _log.warning("%s ended early, so process %d does the rest.", self._named(self._lost), self.rank)
        return last

    def stop(self) -> bool:
        """Whether this process is the last to stop."""
        return self._leave("stopped")

    def _leave(self, mark: _Mark) -> bool:
        if self.count == 1:
            return True
        if self._last is None:
            with ExitStack() as stack:
                stack.enter_context(self._meeting)
                self._mark(mark)
                states = [self._state(rank) for rank in range(self.count)]
                self._last = "begun" not in states and (mark == "stopped" or None not in states)
                if self._last:
                    self._lost = [rank for rank, state in enumerate(states) if state not in (None, "finished", mark)]
                    for rank in range(self.count):
                        self._unmark(rank)
                    self._held.push(stack.pop_all())  # a process that starts now waits until the job is complete
                elif "begun" not in states:
                    absent = self._named(rank for rank, state in enumerate(states) if state is None)
                    _log.info("%s has not begun. The last process to finish writes the results.", absent)
        return self._last

    def _state(self, rank: int) -> str | None:
        """Its mark, if any. The system frees the lock of a process that dies, and that process is "lost"."""
        try:
            mark = (self._folder.state / f"{self._job}-{rank}.mark").read_text(errors="replace")
            if mark == "begun":
                with suppress(Timeout), self._life(rank):
                    return "lost"
        except FileNotFoundError:
            return None
        return mark if mark in get_args(_Mark) else None

    def _life(self, rank: int) -> FileLock:
        return FileLock(self._folder.state / f"{self._job}-{rank}.lock", timeout=0)

    def _mark(self, mark: _Mark) -> None:
        write_file(self._folder.state / f"{self._job}-{self.rank}.mark", mark)

    def _unmark(self, rank: int) -> None:
        (self._folder.state / f"{self._job}-{rank}.mark").unlink(missing_ok=True)

    def _named(self, ranks: Iterable[int]) -> str:
        first, *others = ranks
        return f"Process {first} of {self.count}" + (f", like {len(others)} more," if others else "")

    def _stop_message(self) -> str:
        cause = f" {self._named(self._lost)} was lost, as happens when memory runs out." if self._lost else ""
        return f"Stopped.{cause} The same command goes on from what is saved."


def rank_and_count() -> tuple[int, int]:
    """From RANK and WORLD_SIZE; 0 of 1 unless both are set."""
    rank, count = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not count:
        return 0, 1
    if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
        raise UserError(f"RANK is {rank!r} and WORLD_SIZE is {count!r}. Unset them, or start the job with torchrun.")
    return int(rank), int(count)
