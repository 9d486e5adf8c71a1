"""The folder that a job writes to, in which no file is ever lost."""

from __future__ import annotations

import filecmp
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path

_log = logging.getLogger("sora_det")


class ResultsFolder:
    """A file that would be replaced by a different one is first moved to `earlier/<time>/`.

    Attributes:
        state: a hidden folder for journals and locks.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.state = self.path / ".sora-det"
        self._earlier: Path | None = None
        self._lock = threading.Lock()

    @contextmanager
    def claimed(self, rank: int) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it."""
        lock = FileLock(self.state / f"rank-{rank}.lock", timeout=0)
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"{self.path}: another job is writing there. Wait, or choose another --out.") from None
        except OSError as error:
            raise UserError(f"{self.path}: cannot be written ({error.strerror}). Choose another --out.") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` once the block succeeds."""
        path = self.path / name
        with atomic_path(path) as scratch:
            yield scratch
            if os.path.lexists(path) and not (path.is_file() and filecmp.cmp(path, scratch, shallow=False)):
                self.set_aside(path)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with self.writing(name) as scratch, scratch.open("wb") as file:
            file.writelines(chunks)

    def set_aside(self, path: Path) -> None:
        with self._lock:
            if self._earlier is None:
                self._earlier = self._new_shelf()
                _log.info("Files that this run replaces are moved to %s.", self._earlier)
        target = self._earlier / path.relative_to(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)

    def _new_shelf(self) -> Path:
        (self.path / "earlier").mkdir(exist_ok=True)
        now = time.strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            shelf = self.path / "earlier" / (now if attempt == 1 else f"{now}_{attempt}")
            with suppress(FileExistsError):
                shelf.mkdir()
                break
        return shelf
