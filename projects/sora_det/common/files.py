"""Writing files so that a crash never leaves half of one."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from sora_det.common.errors import UserError


@contextmanager
def atomic_path(path: str | Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block succeeds.

    The scratch path keeps the suffix, for writers that choose a format by it. `durable` waits for the disk
    before the swap, so that the file also survives a power cut.
    """
    path = Path(path)
    scratch = path.with_name(f".{path.stem[:48]}.{os.urandom(4).hex()}.part{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            if durable:
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        cause = "a file has the name of its folder" if isinstance(error, FileExistsError) else error.strerror or error
        fix = "Free some space or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise UserError(f"{path}: cannot be written ({cause}). {fix} another folder.") from error


def write_file(path: str | Path, content: str | bytes, *, durable: bool = False) -> None:
    """Write bytes, or text as UTF-8, atomically."""
    with atomic_path(path, durable=durable) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def free_name(path: Path) -> Path:
    """The first of `path`, `path_2`, `path_3` and so on that does not exist."""
    names = (path if number == 1 else path.with_name(f"{path.name}_{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def common_folder(paths: Iterable[str]) -> str:
    """The longest path that all of `paths` start with; "" if they lie on different drives."""
    try:
        return os.path.commonpath(list(paths))
    except ValueError:
        return ""
