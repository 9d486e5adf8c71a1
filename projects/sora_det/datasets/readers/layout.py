"""A recognised data set, and the limits that every reader keeps to."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_BOXES, MAX_BOXES_PER_IMAGE, MAX_CLASSES, MAX_NAME_LETTERS
from sora_det.common.names import for_terminal, normalise_name
from sora_det.datasets.annotations import Split
from sora_det.datasets.notes import Note


@dataclass(frozen=True)
class Layout:
    """A data set's format and classes, a function that reads each split, and one that gives the notes so far."""

    format: str
    classes: tuple[str, ...]
    splits: dict[str, Callable[[], Split]]
    notes: Callable[[], list[Note]] = list


def check_box_counts(paths: Sequence[str], counts: Sequence[int] | np.ndarray, earlier: int = 0) -> None:
    """Refuse too many boxes in one of these files or images, or in all of them and `earlier` ones together."""
    if np.max(counts, initial=0) > MAX_BOXES_PER_IMAGE:
        raise too_many_boxes(paths[int(np.argmax(counts))])
    if earlier + np.sum(counts) > MAX_BOXES:
        raise UserError(f"{paths[-1]}: its split has over {MAX_BOXES:,} boxes. Divide the split into parts.")


def too_many_boxes(path: str) -> UserError:
    return UserError(f"{path}: has over {MAX_BOXES_PER_IMAGE:,} boxes for one image. Cut the image into tiles.")


def rows_beyond(table: np.ndarray, limit: float) -> np.ndarray:
    """Which rows hold a NaN or a number further than `limit` from zero."""
    if table.min(initial=0) >= -limit and table.max(initial=0) <= limit:
        return np.zeros(len(table), bool)
    return ~np.asarray((np.abs(table) <= limit).all(axis=1))


def distinct_classes(names: Sequence[str], source: str) -> tuple[str, ...]:
    """Class names as listed in the file `source`, stripped, and refused if they cannot be told apart or written."""
    check_class_count(len(names), source)
    classes: dict[str, str] = {}
    for name in map(str.strip, names):
        if len(name) > MAX_NAME_LETTERS:
            raise UserError(f"{source}: the class {name[:40]!r}... has over {MAX_NAME_LETTERS:,} letters. Shorten it.")
        if name.encode(errors="ignore").decode() != name:
            raise UserError(f"{source}: the class {name!r} is not valid Unicode. Write its letters without escapes.")
        if not name or normalise_name(name) in classes:
            fault = f"two classes are called {name!r}" if name else "a class has no name"
            raise UserError(f"{source}: {fault}. Give each class a name of its own.")
        classes[normalise_name(name)] = name
    return tuple(classes.values())


def check_class_count(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"{source}: has too many classes: the limit is {MAX_CLASSES:,}. Merge some.")


def warn_about(paths: Sequence[str], what: str) -> None:
    """Report files that may be a mistake but need not be."""
    if paths:
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        logging.getLogger("sora_det").warning("%s%s: %s.", for_terminal(paths[0]), more, what)
