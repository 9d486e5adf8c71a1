"""Loader workers that end with the process that they serve."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from typing import Any


def start_worker(worker_id: int) -> None:
    """Leave Ctrl-C to the training process, and follow it if it is killed.

    PyTorch's own watch leaves an orphan stuck on a full pipe for ever, holding the image cache and the folder's lock.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()


def stop_workers(loader: Any) -> None:
    """A DataLoader keeps persistent workers until it is collected, and has no public way to end them."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        iterator._shutdown_workers()
