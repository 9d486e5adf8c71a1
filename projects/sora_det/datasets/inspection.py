"""What a data set holds, and what in it would spoil training or its scores."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from sora_det.datasets.angles import count_rotated
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.identity import same_bytes
from sora_det.datasets.notes import MAX_EXAMPLES, Note
from sora_det.datasets.objects import Objects
from sora_det.geometry.boxes import area
from sora_det.geometry.resize import PAD_MULTIPLE

LEAST_SIDE = 4
"""Pixels at the network's input: the stride of its finest level. A narrower box falls between its anchors."""

_TOLERATED_SHARE = 0.1
_LARGEST_ADVISED_SIZE = 1920


def count(split: Split, objects: Objects) -> dict[str, object]:
    """A split's numbers, as plain data."""
    per_class = np.bincount(objects.labels, minlength=len(split.classes)).tolist()
    per_image = np.bincount(objects.images, minlength=len(split))
    return {
        "images": len(split),
        "objects": len(objects.labels),
        "rotated": count_rotated(split),
        "ignored": int(np.count_nonzero(split.kinds != Kind.OBJECT)),
        "images_without_objects": int(np.count_nonzero(per_image == 0)),
        "most_objects_in_an_image": int(per_image.max(initial=0)),
        "labelled": split.labelled,
        "geometry": split.geometry,
        "classes": dict(zip(split.classes, per_class, strict=True)),
    }


def split_problems(split: Split, objects: Objects, bad_images: list[str], size: int) -> list[Note]:
    """What is wrong within one split, at the input size `size`. `bad_images` are the messages of `image_faults`."""

    def in_images(kind: str, images: np.ndarray, message: str) -> Note:
        examples = tuple(split.paths[image] for image in np.unique(images)[:MAX_EXAMPLES])
        return Note(kind, (split.name,), len(images), message, examples)

    def listing(kind: str, cases: list[str], message: str) -> Note:
        return Note(kind, (split.name,), len(cases), message, tuple(cases[:MAX_EXAMPLES]))

    dropped, clipped = split.flaws()
    are_boxes = split.geometry != "point"
    dropped |= are_boxes & (area(split.boxes) <= 0)  # ignored rows too
    clipped &= are_boxes and split.format != "gis"  # a layer's shapes go on into the next raster or block
    lost = "Boxes without area" if are_boxes else "Points outside their image"
    repeated, relabelled = _repeated_boxes(objects)
    small = objects.images[are_boxes & (objects.short_sides(size) < LEAST_SIDE)]
    expected = split.labelled and (split.known is None or split.known.any(axis=0))
    absent = np.flatnonzero((np.bincount(objects.labels, minlength=len(split.classes)) == 0) & expected)
    problems = [
        listing("unusable_images", bad_images, "Images that stop training and testing"),
        in_images("duplicate_boxes", repeated, "Boxes that repeat another of the same class"),
        in_images("conflicting_boxes", relabelled, "Boxes that repeat another with a different class"),
        in_images("boxes_without_area", split.owners[dropped], f"{lost}, which training drops"),
        in_images("boxes_past_the_edge", split.owners[clipped], "Boxes past the image's edge, which training clips"),
        in_images("small_boxes", small, f"Boxes under {LEAST_SIDE} px wide or high at input size {size}"),
        listing("classes_without_objects", [split.classes[label] for label in absent], "Classes without objects"),
    ]
    return [problem for problem in problems if problem.count]


def repeated_images(splits: Sequence[Split]) -> list[Note]:
    """Images that occur twice in a split, or in two splits: the same bytes, under any name."""
    entries = [
        (split.name, path, split.window(index) or (0, 0, *split.shapes[index, ::-1].tolist()))
        for split in splits
        for index, path in enumerate(split.paths)
    ]
    within: dict[tuple[str, ...], list[str]] = {}
    for group in same_bytes([path for _, path, _ in entries]):
        windows: dict[tuple[int, ...], dict[str, str]] = {}  # two blocks of one raster are no copies
        for name, path, window in (entries[index] for index in group):
            firsts = windows.setdefault(window, {})
            if name in firsts:
                within.setdefault((name,), []).append(f"{firsts[name]} = {path}")
            firsts.setdefault(name, path)
        for firsts in windows.values():
            for one, other in combinations(firsts, 2):
                within.setdefault((one, other), []).append(f"{firsts[one]} = {firsts[other]}")
    kinds = {
        1: ("duplicate_images", "Images that are copies of another"),
        2: ("shared_images", "Images in both splits, which flatters the scores"),
    }
    return [
        Note(kinds[len(names)][0], names, len(pairs), kinds[len(names)][1], tuple(pairs[:MAX_EXAMPLES]))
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
    if objects.oriented is not None:  # two boxes that cross may have the same bounds
        corners[:, 0] += (np.sin(2 * objects.oriented[:, 4]) < -0.1) << 30
    starts, ends = corners[:, 0] << 32 | corners[:, 1], corners[:, 2] << 32 | corners[:, 3]
    order = np.lexsort((objects.labels, ends, starts, objects.images))
    images = objects.images[order]
    same = (np.diff(images) == 0) & (np.diff(starts[order]) == 0) & (np.diff(ends[order]) == 0)
    same_class = np.diff(objects.labels[order]) == 0
    return images[1:][same & same_class], images[1:][same & ~same_class]
