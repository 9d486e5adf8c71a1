"""Telling a machine's failures from a program's. Libraries report them as all kinds of error; this imports none."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

from sora_det.common.errors import UserError

# PyTorch's allocators, oneDNN, CUDA's libraries, OpenCV, ONNX Runtime and OpenVINO.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|bad_alloc|could not (create|execute) a primitive$"
    r"|out of memory|_ALLOC_FAILED|insufficient memory|failed to allocate",
    re.IGNORECASE,
)
_NO_SHARED_MEMORY = re.compile(r"shared memory|</torch_")
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*?\) (is killed by signal: [^.]*|exited unexpectedly)")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class LostProcessError(UserError):
    """Another process of the run has ended or is silent. The cause is known there, if anywhere."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(each, MemoryError)
        or type(each).__name__ == "OutOfMemoryError"
        or (not isinstance(each, UserError) and _NO_MEMORY.search(str(each).strip()))
        for each in causes(error)
    )


def disk_failure(error: BaseException, folder: object = "The output") -> UserError | None:
    """For a disk that is full, failing or closed to the user. An error in writing names no file: `folder` stands in."""
    if not isinstance(error, OSError) or error.errno not in (*_FULL, errno.EROFS, errno.EIO, errno.EACCES):
        return None
    if error.errno in (errno.EIO, errno.EACCES):
        check = "disk" if error.errno == errno.EIO else "permissions"
        return UserError(f"{error.filename or 'A file'}: cannot be used ({error.strerror}). Check its {check}.")
    fix = "Free some space or choose" if error.errno in _FULL else "Choose"
    return UserError(f"{error.filename or folder}: cannot be written ({error.strerror}). {fix} another folder.")


def loader_failure(error: BaseException) -> UserError | None:
    """For what befell a loader worker. PyTorch passes on a worker's error with its traceback in the text."""
    for text in map(str, causes(error)):
        if text.startswith("Caught UserError in DataLoader worker"):
            return UserError(text.rpartition("UserError: ")[2].strip())
        if "DataLoader worker" in text and _NO_SHARED_MEMORY.search(text):
            return UserError(
                "The loader workers have too little shared memory. Enlarge /dev/shm (in Docker, with --shm-size), "
                "or set train_dataloader.num_workers=0."
            )
        if found := _DEAD_WORKER.search(text):
            return UserError(
                f"A loader worker died (it {found[1].replace('is killed', 'was killed')}), most often for lack of "
                "memory. Lower train_dataloader.num_workers or train_dataloader.dataset.cache_gib."
            )
    return None
