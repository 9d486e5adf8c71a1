"""Stages of a pipeline that run in threads while the caller goes on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sora_det.common.errors import UserError
from sora_det.common.pipeline import ordered_map

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[[T], R], items: Iterable[T], workers: int = 1) -> Generator[R, None, None]:
    """`ordered_map` as a generator: once it is closed, none of its threads is still at work."""
    yield from ordered_map(function, items, workers)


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
