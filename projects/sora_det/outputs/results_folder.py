"""The folder that a job writes to, in which no file is ever lost."""

from __future__ import annotations

import filecmp
import hashlib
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
from sora_det.common.job_files import STATE_FOLDER, add_names_of_results, names_of_results
from sora_det.media.images import DRAWING_MARK

_log = logging.getLogger("sora_det")


class _Diverted(Exception):
    """Leaves an `atomic_path` block without replacing its file."""


class ResultsFolder:
    """A file that would be replaced by a different one is first moved to `earlier/<time>/`.

    Labels and layers are written as `editable`: people keep their own under such names, and correct ours. One that no
    job wrote, or that has changed since, stays where it is, and the new file gets `.detections` in its name. Nor is
    one added to a subfolder that no job made.

    Attributes:
        state: a hidden folder for journals, locks, and the record of what jobs wrote.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.state = self.path / STATE_FOLDER
        self._earlier: Path | None = None
        self._lock = threading.Lock()
        self._ledger = self.state / "written.txt"
        self._written: set[bytes] = set()
        self._names: set[str] = set()
        self._diverted: set[str] = set()

    @contextmanager
    def claimed(self, rank: int) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it."""
        lock = FileLock(self.state / f"rank-{rank}.lock", timeout=0)
        try:
            self.state.mkdir(parents=True, exist_ok=True)
            self._load_ledger()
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
    def writing(self, name: str, *, editable: bool = False) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` once the block succeeds."""
        path, (first, in_subfolder, _) = self.path / name, name.partition("/")
        if in_subfolder and editable and not self._own_subfolder(first):
            with self.writing(self._beside(name)) as scratch:
                yield scratch
            return
        with suppress(_Diverted), atomic_path(path) as scratch:
            yield scratch
            if os.path.lexists(path) and not (path.is_file() and filecmp.cmp(path, scratch, shallow=False)):
                if editable and not self.wrote(path):
                    with self.writing(self._beside(name)) as other:
                        scratch.replace(other)
                    raise _Diverted
                self.set_aside(path)
            if editable:
                self._record([self._fingerprint(path, scratch)])
            if DRAWING_MARK not in first or in_subfolder:
                self._add_name(first)

    def write(self, name: str, chunks: Iterable[bytes], *, editable: bool = False) -> None:
        with self.writing(name, editable=editable) as scratch, scratch.open("wb") as file:
            file.writelines(chunks)

    def wrote(self, path: Path) -> bool:
        """Whether an editable file is as a job wrote it."""
        try:
            return path.is_file() and not path.is_symlink() and self._fingerprint(path, path) in self._written
        except OSError:
            return False

    def set_aside(self, path: Path) -> None:
        with self._lock:
            if self._earlier is None:
                self._earlier = self._new_shelf()
                add_names_of_results(self.path, {"earlier"})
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

    def _own_subfolder(self, name: str) -> bool:
        """Whether a job made it, or may now. It is listed before it is made, for the other processes to see."""
        if name in self._names:
            return True
        try:
            if (self.path / name).is_dir() and name not in (names_of_results(self.path) or ()):
                return False
            self._add_name(name)
        except OSError as error:
            raise UserError(f"{self.path}: cannot be written ({error.strerror}). Choose another --out.") from error
        return True

    def _add_name(self, name: str) -> None:
        if name not in self._names:
            add_names_of_results(self.path, {name})
            self._names.add(name)

    def _beside(self, name: str) -> str:
        """`a.gpkg` becomes `a.detections.gpkg`, and `yolo/a.txt` becomes `yolo.detections/a.txt`."""
        first, slash, rest = name.partition("/")
        stem, suffix = (first, "") if slash else os.path.splitext(first)
        marked = f"{stem}{DRAWING_MARK}{suffix}"
        if marked not in self._diverted:
            self._diverted.add(marked)
            message = "%s: is yours or has your edits, which stay. The new results are in %s."
            _log.warning(message, self.path / first, self.path / marked)
        return marked + slash + rest

    def _fingerprint(self, path: Path, content: Path) -> bytes:
        fingerprint = hashlib.sha256(os.fsencode(path.relative_to(self.path).as_posix()) + b"\0")
        with content.open("rb") as file:
            while block := file.read(1 << 20):
                fingerprint.update(block)
        return fingerprint.hexdigest()[:32].encode()

    def _record(self, fingerprints: Iterable[bytes]) -> None:
        with self._lock, self._ledger.open("ab") as file:
            new = set(fingerprints) - self._written
            file.write(b"".join(b"\n" + each for each in new))
            self._written |= new

    def _load_ledger(self) -> None:
        if self._ledger.exists():
            self._written = set(self._ledger.read_bytes().split())
        else:
            files = self._files_of_first_release()
            names = {path.relative_to(self.path).parts[0] for path in files}
            add_names_of_results(self.path, names | ({"earlier"} if (self.path / "earlier").is_dir() else set()))
            self._record([self._fingerprint(path, path) for path in files])
        self._names = names_of_results(self.path) or set()

    def _files_of_first_release(self) -> list[Path]:
        """It kept no fingerprints. It wrote the summary last, so a newer file has been edited."""
        summary = self.path / "summary.json"
        if not (summary.is_file() and any(self.state.glob("*.jsonl"))):
            return []
        files = [*self.path.glob("yolo/**/*.txt"), *self.path.glob("visdrone/*.txt")]
        files += self.path.glob("classes.txt") if (self.path / "yolo").is_dir() else []
        for path in filter(Path.is_file, self.path.glob("*.geojson")):
            with path.open("rb") as file:
                start = file.read(1000)
            if b'"bbox_px":[' in start or start == b'{"type":"FeatureCollection","features":[]}':
                files.append(path)
        return [path for path in files if path.is_file() and path.stat().st_mtime_ns <= summary.stat().st_mtime_ns]
