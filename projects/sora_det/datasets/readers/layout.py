"""What a reader hands over, and the steps that all readers take to build a split."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_BOXES, MAX_BOXES_PER_IMAGE, MAX_CLASSES, MAX_NAME_LETTERS
from sora_det.common.names import for_terminal, normalise_name
from sora_det.datasets.annotations import Split, offsets_of
from sora_det.datasets.image_checks import header_shapes
from sora_det.datasets.readers.folders import stem
from sora_det.geometry.boxes import area


@dataclass(frozen=True)
class Layout:
    """A recognised data set: its format, its classes, and a function that reads each split."""

    format: str
    classes: tuple[str, ...]
    splits: dict[str, Callable[[], Split]]


def build_split(
    name: str,
    format: str,
    classes: tuple[str, ...],
    category_ids: Iterable[int],
    *,
    paths: list[str],
    shapes: np.ndarray,
    counts: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    kinds: np.ndarray,
    labelled: bool,
    image_ids: list[int | str] | None = None,
    areas: np.ndarray | None = None,
) -> Split:
    """A split from a reader's columns.

    A shape of zero is read from the image. Where there is no image either, it becomes the smallest that holds the
    boxes: that is enough to score, and `check_images` stops whatever needs the pixels.
    """
    check_box_counts(paths, counts)
    offsets = offsets_of(counts)
    shapes = shapes.astype(np.int64)
    unknown = np.flatnonzero((shapes <= 0).any(axis=1))
    shapes[unknown] = header_shapes([paths[index] for index in unknown.tolist()])[0]
    for index in np.flatnonzero((shapes <= 0).any(axis=1)).tolist():
        shapes[index] = np.ceil(boxes[offsets[index] : offsets[index + 1], :1:-1].max(axis=0, initial=0)) + 1
    return Split(
        name=name,
        format=format,
        classes=classes,
        category_ids=tuple(category_ids),
        image_ids=_ids_from_names(paths) if image_ids is None else image_ids,
        paths=paths,
        shapes=shapes,
        offsets=offsets,
        boxes=boxes,
        labels=labels.astype(np.int64, copy=False),
        kinds=kinds.astype(np.uint8, copy=False),
        areas=area(boxes) if areas is None else areas,
        labelled=labelled,
    )


def check_box_counts(paths: Sequence[str], counts: Sequence[int] | np.ndarray, earlier: int = 0) -> None:
    """Refuse too many boxes in one of these files or images, or in all of them and `earlier` ones together."""
    if np.max(counts, initial=0) > MAX_BOXES_PER_IMAGE:
        raise too_many_boxes(paths[int(np.argmax(counts))])
    if earlier + np.sum(counts) > MAX_BOXES:
        raise UserError(f"{paths[-1]}: its split has over {MAX_BOXES:,} boxes. Divide the split into parts.")


def too_many_boxes(path: str) -> UserError:
    return UserError(f"{path}: has over {MAX_BOXES_PER_IMAGE:,} boxes for one image. Cut the image into tiles.")


def counts_per_image(files: Sequence[str | None], counts: np.ndarray) -> np.ndarray:
    """Spread the row counts of the annotation files that exist over all images."""
    spread = np.zeros(len(files), np.int64)
    spread[np.array([file is not None for file in files], bool)] = counts
    return spread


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


def _ids_from_names(paths: list[str]) -> list[int | str]:
    """The files' stems; with their folders where the stems alone repeat."""
    ids: list[int | str] = [stem(path) for path in paths]
    if len(set(ids)) == len(ids):
        return ids
    start = len(os.path.join(os.path.commonpath([os.path.dirname(path) for path in paths]), ""))
    return [path[start:].rpartition(".")[0].replace(os.sep, "/") for path in paths]
