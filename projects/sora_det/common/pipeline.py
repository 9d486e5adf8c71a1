"""Lazy stages that overlap their work. An error upstream surfaces only after every earlier result."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], workers: int, initializer: Callable[[], None] | None = None
) -> Iterator[R]:
    """`map` on a few threads, `workers` items ahead. Items are drawn, and a lone item is done, in the caller's."""
    with _errors_last(items) as sound:
        head = deque(islice(sound, 2))
        if len(head) < 2:
            yield from map(work, head)
            return
        pool = ThreadPoolExecutor(workers, "sora-det", initializer)
        pending: deque[Future[R]] = deque()
        try:
            for item in chain((head.popleft() for _ in range(2)), sound):
                pending.append(pool.submit(work, item))
                while len(pending) > workers + 1 or (pending and pending[0].done()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def batched(items: Iterable[T], kind: Callable[[T], Hashable], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of neighbouring items of one kind, each as long as its first item's `size` at most."""
    batch: list[T] = []
    with _errors_last(items) as sound:
        for item in sound:
            if batch and kind(item) != kind(batch[0]):
                yield batch
                batch = []
            batch.append(item)
            if len(batch) >= size(batch[0]):
                yield batch
                batch = []
        if batch:
            yield batch


@contextmanager
def _errors_last(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """The items up to their first error, which is raised when the block ends."""
    errors: list[Exception] = []

    def sound() -> Iterator[T]:
        try:
            yield from items
        except Exception as error:
            errors.append(error)

    yield sound()
    if errors:
        raise errors.pop()
