"""Stages of a pipeline that run in threads while the caller goes on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from sora_det.common.errors import UserError

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[[T], R], items: Iterable[T], workers: int = 1) -> Generator[R, None, None]:
    """`map`, in order and at most `workers` items ahead. Whatever ends it, the items already taken are finished."""
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The items, none of which is None, each made while the caller works on the one before."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def until_error(items: Iterable[T], errors: list[UserError]) -> Iterator[T]:
    """End quietly at a `UserError` and put it in `errors`, so that later stages finish what came before it."""
    try:
        yield from items
    except UserError as error:
        errors.append(error)
