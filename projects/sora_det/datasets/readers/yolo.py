"""YOLO: rows of `class cx cy w h` in `labels/` or beside the images, with or without a `data.yaml`."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from functools import partial

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.image_checks import header_shapes, refuse_images
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.readers.folders import (
    IMAGE_FOLDER,
    LABEL_FOLDER,
    Finder,
    Folder,
    Tree,
    is_inner_folder,
    split_word,
    stem,
)
from sora_det.datasets.readers.layout import (
    Layout,
    build_split,
    counts_per_image,
    distinct_classes,
    rows_beyond,
    warn_about,
)
from sora_det.datasets.readers.text import (
    class_list,
    look_like,
    missing_image,
    numbers,
    read_lines,
    read_rows,
    refuse_rows,
    row_files,
    split_lists,
)
from sora_det.datasets.readers.yolo_yaml import description_files, read_description

TITLE = "YOLO"
_ROW = re.compile(r"[-+\d.eE]+(\s+[-+\d.][-+\d.,eE]*){4,}")


def locate(tree: Tree) -> list[str]:
    """The folders of labels."""
    return [folder.path for folder in tree.folders if look_like(tree.files(folder, ".txt"), _ROW)]


def read(tree: Tree, found: list[str]) -> Layout:
    """A data set of plain folders."""
    folders: dict[str, Folder] = {}
    orphans = []
    for path in tree.without_copies(found):
        candidates = (tree[path], *tree.twins(path, LABEL_FOLDER, IMAGE_FOLDER), *_outer(tree, path))
        files = tree.files(tree[path], ".txt")
        labelled = (each for each in candidates if each.images and any(map(each.image_finder.find, map(stem, files))))
        if folder := next(labelled, None):
            folders[folder.path] = folder
        else:
            orphans.append(path)
    if not folders:
        raise UserError(
            f"{orphans[0]}: holds YOLO labels, which are fractions of an image's size, but their images were not "
            "found. Put them in a folder `images` beside `labels`."
        )
    warn_about(orphans, "labels without a folder of images, so not used")
    for folder in tree.folders:  # splits without labels, and folders of background images within a split
        names = tree.below_root(folder.path)
        in_images = any(IMAGE_FOLDER.search(name) and is_inner_folder(name) for name in names)
        if folder.images and in_images and is_inner_folder(names[0]) and any(map(split_word, names)):
            folders.setdefault(folder.path, folder)
    groups = tree.by_split(list(folders.values()))
    images = {name: [path for folder in group for path in folder.images] for name, group in groups.items()}
    if not tree.file and len(images) == 1:
        images = _listed_splits(tree, *images.values()) or images
    if tree.file:
        images = {name: [path for path in paths if stem(path) == stem(tree.file)] for name, paths in images.items()}
    classes = _nearby_classes(tree, found[0])
    splits = {name: partial(read_split, tree, name, paths, classes) for name, paths in images.items()}
    return Layout("yolo", classes, dict(splits)) if classes else _numbered(tree, [read() for read in splits.values()])


def read_split(tree: Tree, name: str, paths: list[str], classes: tuple[str, ...], keypoints: bool = False) -> Split:
    """The split of these images. Without `classes`, any class number is taken."""
    paired = _label_files(tree, paths)
    files = [file for file in paired if file]
    limit = len(classes) or MAX_CLASSES
    columns = cached_columns(f"yolo{limit}{'k' * keypoints}", files, partial(_read_files, files, limit, keypoints))
    shapes, faults = header_shapes(paths)
    refuse_images(name, list(faults.values()))
    rows, counts = columns["rows"], counts_per_image(paired, columns["counts"])
    boxes = np.empty((len(rows), 4))
    for axis in (0, 1):
        low, high, sides = boxes[:, axis], boxes[:, 2 + axis], np.repeat(shapes[:, 1 - axis], counts)
        np.divide(rows[:, 3 + axis], 2, out=high)  # in place: there can be millions of rows
        np.subtract(rows[:, 1 + axis], high, out=low)
        high += rows[:, 1 + axis]
        low *= sides
        high *= sides
    return build_split(
        name,
        "yolo",
        classes,
        range(len(classes)),
        paths=paths,
        shapes=shapes,
        counts=counts,
        boxes=boxes,
        labels=rows[:, 0],
        kinds=np.full(len(rows), Kind.OBJECT, np.uint8),
        labelled=bool(files),
    )


def _listed_splits(tree: Tree, paths: list[str]) -> dict[str, list[str]]:
    """Darknet keeps all images together, and lists those of each split in `train.txt` and the like."""
    above = os.path.commonpath(list({path.rpartition(os.sep)[0] or os.sep for path in paths}))
    places = [folder for folder in tree.folders if os.path.join(above, "").startswith(folder.prefix)]
    lists = {name: path for folder in places for name, path in split_lists(folder).items()}
    if not lists:
        return {}
    finder = Finder(paths)
    splits: dict[str, set[str]] = {}
    for name, listing in lists.items():
        for number, line in read_lines(listing):
            file_name = line.replace("\\", "/").rpartition("/")[2]
            path = finder.find(*os.path.splitext(file_name)) or finder.find(file_name)
            if path is None:
                raise missing_image(listing, number, line)
            splits.setdefault(name, set()).add(path)
    return {name: sorted(listed) for name, listed in splits.items()}


def _outer(tree: Tree, labels: str) -> list[Folder]:
    """The folder around `labels`: some tools put the labels in a folder among the images."""
    parent, name = os.path.split(labels)
    return [tree[parent]] if name.lower() == "labels" else []


def _label_files(tree: Tree, paths: list[str]) -> list[str | None]:
    """Each image's label file: in the `labels` folder that mirrors its own, else beside it."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(path.rpartition(os.sep)[0], []).append(path)
    paired: dict[str, str | None] = {}
    given = os.path.join(tree.root, "")
    for place, images in groups.items():
        folder = tree[place]
        inner = [tree[child]] if (child := folder.child("labels")) else []
        candidates = [*tree.twins(place, IMAGE_FOLDER, LABEL_FOLDER), folder, *inner]
        candidates.sort(
            key=lambda each: (not each.prefix.startswith(given), "labels" not in each.path.lower().split(os.sep))
        )
        for candidate in candidates:
            finder = Finder(files := row_files(candidate))
            if any(finder.find(stem(path)) for path in images):
                break
        else:
            files = row_files(candidates[0])
        owners: dict[str, str] = {}
        for path in images:
            file = paired[path] = finder.find(stem(path))
            if file and owners.setdefault(file, path) != path:
                raise UserError(f"{file}: could label both {owners[file]} and {path}. Rename or remove one image.")
        if len(images) == len(folder.images) and not tree.file:
            warn_about([file for file in files if file not in owners], "no image of that name, so not used")
    return [paired[path] for path in paths]


def _nearby_classes(tree: Tree, labels: str) -> tuple[str, ...]:
    """The names in the nearest `data.yaml` or class list at or above a folder of labels."""
    place = labels
    while True:
        if descriptions := description_files(tree[place]):
            return read_description(descriptions[0]).classes
        if path := class_list(tree[place]):
            return distinct_classes([name for _, name in read_lines(path)], path)
        parent, name = os.path.split(place)
        if len(place) <= len(tree.root) and not (
            is_inner_folder(name) or (place == labels and LABEL_FOLDER.search(name))
        ):
            return ()
        place = parent


def _numbered(tree: Tree, splits: list[Split]) -> Layout:
    logging.getLogger("sora_det").info(
        "%s has no class names, so the numbers serve. To name them, list them in classes.txt.", tree.root
    )
    ids = tuple(range(max(int(split.labels.max(initial=0)) for split in splits) + 1))
    classes = tuple(map(str, ids))
    return Layout("yolo", classes, {s.name: partial(replace, s, classes=classes, category_ids=ids) for s in splits})


def _read_files(files: list[str], class_count: int, keypoints: bool) -> Columns:
    columns = read_rows(files, 5, None, partial(_parse_line, keypoints=keypoints))
    rows = columns["rows"]
    refuse = partial(refuse_rows, files, columns["counts"])
    refuse(
        ~np.isin(rows[:, 0], range(class_count)),
        f"has a class outside 0 to {class_count - 1}. Correct the first number, or add the class to the names",
    )
    refuse(
        rows_beyond(rows[:, 1:], 2),
        "is not in fractions of the image's size. Divide x by the width and y by the height",
    )
    return columns


def _parse_line(line: str, keypoints: bool) -> list[float]:
    row = numbers(line.split())
    if len(row) == 5 or (keypoints and len(row) > 5):
        return row[:5]
    if len(row) < 7 or len(row) % 2 == 0:
        raise ValueError("should be `class cx cy w h`, or a class and a polygon's points. Correct or remove it")
    if not np.isfinite(row).all():
        raise ValueError("holds a number that is not finite. Correct or remove it")
    left, top, right, bottom = min(row[1::2]), min(row[2::2]), max(row[1::2]), max(row[2::2])
    return [row[0], (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
