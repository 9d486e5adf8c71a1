"""Opening users' files so that none can block a command or fill the memory."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import BinaryIO

from sora_det.common.errors import UserError
from sora_det.common.limits import in_units

_CHECK_PATH = "Check the path and its permissions."
_NO_WAITING = getattr(os, "O_NONBLOCK", 0)


def open_file(path: str | Path, limit: int | None = None, *, buffering: int = -1) -> BinaryIO:
    """Open a regular file of at most `limit` bytes. An unpacked archive can also hold pipes, and links to devices."""
    try:
        file = open(path, "rb", buffering, opener=_open_at_once)  # noqa: SIM115
    except FileNotFoundError as error:
        raise UserError(f"{path}: is missing. Check the path, or restore the file.") from error
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode) and (limit is None or status.st_size <= limit):
        return file
    file.close()
    if limit is not None and status.st_size > limit:
        raise too_large(path, limit)
    raise UserError(f"{path}: is a pipe or a device, not a file. Replace or remove it.")


def read_file(path: str | Path, limit: int) -> bytes:
    with open_file(path, limit, buffering=0) as file:
        try:
            return file.read()
        except OSError as error:
            raise unreadable(path, error) from error


def read_file_or_pipe(path: Path, limit: int) -> bytes:
    """For a path that the user typed, which may be a shell's `<(...)`."""
    if not path.is_fifo():
        return read_file(path, limit)
    data = bytearray()
    with path.open("rb") as pipe:
        while block := pipe.read(1 << 20):
            data += block
            if len(data) > limit:
                raise too_large(path, limit)
    return bytes(data)


def too_large(path: str | Path, limit: int) -> UserError:
    return UserError(f"{path}: is larger than the limit of {in_units(limit)}. Check that it is the right file.")


def unreadable(path: str | Path, error: Exception) -> UserError:
    return UserError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}). {_CHECK_PATH}")


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_WAITING)
