"""Sharing a job between the processes that torchrun starts. They meet in the results folder, and never wait."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from sora_det.common.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """This process's part in the job that `job` names: it is number `rank` of `count`."""

    folder: Path
    job: str
    rank: int
    count: int

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def begin(self) -> None:
        """Take back the mark of a job that was killed. Call it at once, long before another process can finish."""
        with suppress(OSError):
            self._marker(self.rank).unlink()

    def finish(self) -> bool:
        """Whether this is the last process to finish or be stopped, which writes the files that all share."""
        with FileLock(self.folder / "finish.lock"):
            self._marker(self.rank).touch()
            markers = [self._marker(rank) for rank in range(self.count)]
            if not all(marker.exists() for marker in markers):
                return False
            for marker in markers:
                marker.unlink()
            return True

    def _marker(self, rank: int) -> Path:
        return self.folder / f"{self.job}-{rank}-of-{self.count}.finished"


def rank_and_count() -> tuple[int, int]:
    """From RANK and WORLD_SIZE; 0 of 1 unless both are set."""
    rank, count = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not count:
        return 0, 1
    if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
        raise UserError(f"RANK is {rank!r} and WORLD_SIZE is {count!r}. Unset them, or start the job with torchrun.")
    return int(rank), int(count)
