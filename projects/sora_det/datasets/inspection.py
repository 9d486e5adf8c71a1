"""What a data set holds, and what in it would spoil training or its scores."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.image_checks import measure_files
from sora_det.datasets.objects import Objects
from sora_det.geometry.boxes import area
from sora_det.geometry.resize import PAD_MULTIPLE

LEAST_SIDE = 4
"""Pixels at the network's input: the stride of its finest level. A narrower box falls between its anchors."""

_TOLERATED_SHARE = 0.1
_LARGEST_ADVISED_SIZE = 1920
_MAX_EXAMPLES = 10


@dataclass(frozen=True)
class Problem:
    """`count` cases of one `kind` in the `splits` named, and the first few of them."""

    kind: str
    splits: tuple[str, ...]
    count: int
    message: str
    examples: tuple[str, ...]


def count(split: Split, objects: Objects) -> dict[str, object]:
    """A split's numbers, as plain data."""
    per_class = np.bincount(objects.labels, minlength=len(split.classes)).tolist()
    per_image = np.bincount(objects.images, minlength=len(split))
    return {
        "images": len(split),
        "objects": len(objects.labels),
        "ignored": int(np.count_nonzero(split.kinds != Kind.OBJECT)),
        "images_without_objects": int(np.count_nonzero(per_image == 0)),
        "most_objects_in_an_image": int(per_image.max(initial=0)),
        "labelled": split.labelled,
        "classes": dict(zip(split.classes, per_class, strict=True)),
    }


def split_problems(split: Split, objects: Objects, bad_images: list[str], size: int) -> list[Problem]:
    """What is wrong within one split, at the input size `size`. `bad_images` are the messages of `image_faults`."""

    def in_images(kind: str, images: np.ndarray, message: str) -> Problem:
        examples = tuple(split.paths[image] for image in np.unique(images)[:_MAX_EXAMPLES])
        return Problem(kind, (split.name,), len(images), message, examples)

    def listing(kind: str, cases: list[str], message: str) -> Problem:
        return Problem(kind, (split.name,), len(cases), message, tuple(cases[:_MAX_EXAMPLES]))

    dropped, clipped = split.flaws()
    dropped |= area(split.boxes) <= 0  # ignored rows too
    repeated, relabelled = _repeated_boxes(objects)
    small = objects.images[objects.short_sides(size) < LEAST_SIDE]
    absent = np.flatnonzero((np.bincount(objects.labels, minlength=len(split.classes)) == 0) & split.labelled)
    problems = [
        listing("unusable_images", bad_images, "Images that stop training and testing"),
        in_images("duplicate_boxes", repeated, "Boxes that repeat another of the same class"),
        in_images("conflicting_boxes", relabelled, "Boxes that repeat another with a different class"),
        in_images("boxes_without_area", split.owners[dropped], "Boxes without area, which training drops"),
        in_images("boxes_past_the_edge", split.owners[clipped], "Boxes past the image's edge, which training clips"),
        in_images("small_boxes", small, f"Boxes under {LEAST_SIDE} px wide or high at input size {size}"),
        listing("classes_without_objects", [split.classes[label] for label in absent], "Classes without objects"),
    ]
    return [problem for problem in problems if problem.count]


def repeated_images(splits: Sequence[Split]) -> list[Problem]:
    """Images that occur twice in a split, or in two splits: the same bytes, under any name."""
    entries = [(split.name, path) for split in splits for path in split.paths]
    within: dict[tuple[str, ...], list[str]] = {}
    for group in _same_content([path for _, path in entries]):
        firsts: dict[str, str] = {}
        for name, path in (entries[index] for index in group):
            if name in firsts:
                within.setdefault((name,), []).append(f"{firsts[name]} = {path}")
            firsts.setdefault(name, path)
        for one, other in combinations(firsts, 2):
            within.setdefault((one, other), []).append(f"{firsts[one]} = {firsts[other]}")
    kinds = {
        1: ("duplicate_images", "Images that are copies of another"),
        2: ("shared_images", "Images in both splits, which flatters the scores"),
    }
    return [
        Problem(kinds[len(names)][0], names, len(pairs), kinds[len(names)][1], tuple(pairs[:_MAX_EXAMPLES]))
        for names, pairs in within.items()
    ]


def size_advice(objects: Sequence[Objects], size: int) -> list[str]:
    """Which input size, or tiling, would keep nine boxes in ten wide enough."""
    own = np.concatenate([each.short_sides() for each in objects])
    if not len(own):
        return []
    long_sides = np.concatenate([each.long_sides for each in objects])

    def small(at: int) -> float:
        return float(np.mean(own * at / long_sides < LEAST_SIDE))

    finding = f"At size {size}, {small(size):.1%} of the boxes are under {LEAST_SIDE} px wide or high."
    if small(size) <= _TOLERATED_SHARE:
        return [f"{finding} This size suits the data."]
    needed = np.quantile(LEAST_SIDE * long_sides / own, 1 - _TOLERATED_SHARE, method="higher")
    better = int(np.ceil(min(needed, _LARGEST_ADVISED_SIZE) / PAD_MULTIPLE)) * PAD_MULTIPLE
    advice = [finding]
    if small(better) < small(size):
        advice.append(
            f"With `--size {better}` that is {small(better):.1%}, for about {(better / size) ** 2:.1f} times the work."
        )
    typical = int(np.median(long_sides[own * size / long_sides < LEAST_SIDE]))
    if typical >= 2 * size and (untouched := np.mean(own < LEAST_SIDE)) < small(size):
        advice.append(
            f"Their images are typically {typical} px long. At full resolution it is {untouched:.1%}: "
            f"test and predict in tiles, with `--tile {size}`."
        )
    return advice


def _repeated_boxes(objects: Objects) -> tuple[np.ndarray, np.ndarray]:
    """The image of each box that equals an earlier one to a tenth of a pixel: of its class, and of another."""
    corners = np.rint(objects.boxes * 10).astype(np.int64)
    starts, ends = corners[:, 0] << 32 | corners[:, 1], corners[:, 2] << 32 | corners[:, 3]
    order = np.lexsort((objects.labels, ends, starts, objects.images))
    images = objects.images[order]
    same = (np.diff(images) == 0) & (np.diff(starts[order]) == 0) & (np.diff(ends[order]) == 0)
    same_class = np.diff(objects.labels[order]) == 0
    return images[1:][same & same_class], images[1:][same & ~same_class]


def _same_content(paths: list[str]) -> Iterator[list[int]]:
    """Groups of indices of equal files. Only files that share their length with another are read."""
    lengths = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
    repeats = Counter(lengths)
    suspects = [index for index, length in enumerate(lengths) if length and repeats[length] > 1]
    digests, _ = measure_files("digests", [paths[index] for index in suspects], _digest, "Comparing images")
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, digest in zip(suspects, digests.tolist(), strict=True):
        groups.setdefault(tuple(digest), []).append(index)
    return (group for digest, group in groups.items() if len(group) > 1 and any(digest))


def _digest(path: str) -> tuple[int, int]:
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
    first, second = np.frombuffer(digest.digest(), np.int64)[:2].tolist()
    return first, second
