"""Finding a split's bad images before any time is spent on it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.datasets.index_cache import cached_per_file
from sora_det.media.images import image_shape, verify_image

_MAX_LISTED = 10


def check_images(split: Split) -> None:
    """Raise one UserError naming the images that are missing, damaged, or not of the size that is annotated."""
    refuse_images(split.name, list(image_faults(split).values()))


def image_faults(split: Split) -> dict[str, str]:
    """A message for each image that cannot be used, by path. Every file is decoded once, and again if it changes."""
    files = {path: place for place, path in enumerate(dict.fromkeys(split.paths))}
    shapes, faults = measure_files("decoded", list(files), verify_image, "Checking images")
    shapes = shapes if len(files) == len(split) else shapes[[files[path] for path in split.paths]]
    if split.windows is not None:  # a window only has to fit
        reach = (split.windows[:, :2] + split.windows[:, 2:])[:, ::-1]
        shapes = np.where((reach <= shapes).all(axis=1, keepdims=True), split.shapes, shapes)
    for index in np.flatnonzero(shapes.any(axis=1) & (shapes != split.shapes).any(axis=1)):
        path, (height, width), (said_height, said_width) = split.paths[index], shapes[index], split.shapes[index]
        faults[path] = f"{path}: is {width} x {height} px, but its annotations say {said_width} x {said_height}. " + (
            "If the boxes were drawn without the image's EXIF rotation, remove that tag; else correct the size."
            if (height, width) == (said_width, said_height)
            else "Use the image that was labelled, or scale its boxes and correct the size."
        )
    return faults


def header_shapes(paths: Sequence[str]) -> tuple[np.ndarray, dict[str, str]]:
    """int64 `(I, 2)` upright shapes, zero where there is no readable header, and a message for each of those."""
    return measure_files("shapes", paths, image_shape, "Reading image sizes", threads=1)


def refuse_images(split_name: str, faults: list[str]) -> None:
    """Raise the faults, if there are any, as one message."""
    if faults:
        more = [f"... and {len(faults) - _MAX_LISTED:,} more."] if len(faults) > _MAX_LISTED else []
        count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
        heading = f"{count} of the {split_name} split cannot be used:"
        raise UserError("\n  ".join([heading, *faults[:_MAX_LISTED], *more]))


def measure_files(
    kind: str, paths: Sequence[str], measure: Callable[[str], tuple[int, int]], label: str, threads: int | None = None
) -> tuple[np.ndarray, dict[str, str]]:
    """`measure` of every file, cached and in threads, and the messages of the UserErrors that it raised."""
    faults: dict[str, str] = {}

    def attempt(path: str) -> tuple[int, int]:
        try:
            return measure(path)
        except UserError as error:
            faults[path] = str(error)
            return 0, 0

    def compute(todo: list[str]) -> list[tuple[int, int]]:
        if threads == 1:
            return [attempt(path) for path in progress(todo, label)]
        batches = (todo[start : start + 16] for start in range(0, len(todo), 16))
        with ThreadPoolExecutor(threads or min(os.cpu_count() or 1, 8)) as pool:
            results = pool.map(lambda batch: [attempt(path) for path in batch], batches)
            try:
                return list(progress(chain.from_iterable(results), label, total=len(todo)))
            finally:
                pool.shutdown(cancel_futures=True)

    return cached_per_file(kind, paths, compute), dict(sorted(faults.items()))
