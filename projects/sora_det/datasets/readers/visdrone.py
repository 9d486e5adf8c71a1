"""VisDrone-DET: `images/<stem>.jpg` beside `annotations/<stem>.txt`, in one folder per split."""

from __future__ import annotations

import os
import re
from functools import partial

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COORDINATE
from sora_det.datasets.annotations import NO_CLASS, Kind, Split
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.readers.folders import IMAGE_FOLDER, LABEL_FOLDER, Folder, Tree, stem
from sora_det.datasets.readers.layout import (
    Layout,
    build_split,
    counts_per_image,
    rows_beyond,
    warn_about,
)
from sora_det.datasets.readers.text import look_like, numbers, read_rows, refuse_rows, row_files

TITLE = "VisDrone"
CLASSES = (
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
)
CATEGORIES = ("ignored regions", *CLASSES, "others")
"""The names of the numbers in its files."""

_REGION, _OTHERS = 0, 11
_ROW = re.compile(r"[-+\d.eE]+(\s*[,;]\s*[-+\d.eE]+){5,}")
_SHIPPED_NAME = re.compile(r"visdrone.*det", re.IGNORECASE)


def locate(tree: Tree) -> list[str]:
    """The folders of annotations, and the image folders of splits that have none."""
    found = tree.without_copies([folder.path for folder in tree.folders if _holds_annotations(tree, folder)])
    if found:  # a split must not vanish because its files are all empty or all wrong
        found += [
            folder.path
            for folder in tree.folders
            if folder.name.lower() == "annotations" and folder.path not in found and row_files(folder)
        ]
    paired = {folder.path for path in found for folder in _image_folders(tree, tree[path])}
    for folder in () if tree.file else tree.folders:
        if folder.images and folder.path not in paired and folder.name.lower() == "images":
            twins = tree.twins(folder.path, IMAGE_FOLDER, LABEL_FOLDER)
            if (found or _is_shipped(folder)) and not any(twin.files(".txt", ".xml", ".json") for twin in twins):
                found.append(folder.path)
    return found


def read(tree: Tree, found: list[str]) -> Layout:
    groups = tree.by_split([tree[path] for path in found])
    return Layout("visdrone", CLASSES, {name: partial(_read_split, tree, name, each) for name, each in groups.items()})


def _holds_annotations(tree: Tree, folder: Folder) -> bool:
    files, names = tree.files(folder, ".txt"), tree.below_root(folder.path)
    if files and folder.name.lower() == "annotations" and _is_shipped(folder):
        return True
    # Result files have the same columns, so below the root only its name or its images mark a folder as ground truth.
    likely = not names or any(map(LABEL_FOLDER.search, names)) or folder.images
    return bool(likely and look_like(files, _ROW))


def _is_shipped(folder: Folder) -> bool:
    return bool(_SHIPPED_NAME.search(os.path.basename(os.path.dirname(folder.path))))


def _image_folders(tree: Tree, folder: Folder) -> list[Folder]:
    return [each for each in (*tree.twins(folder.path, LABEL_FOLDER, IMAGE_FOLDER), folder) if each.images][:1]


def _read_split(tree: Tree, name: str, folders: list[Folder]) -> Split:
    pairs: dict[str, str | None] = {}
    for folder in [each for each in folders if each.files(".txt")] or folders:
        images = (_image_folders(tree, folder) or [folder])[0]
        pairs.update(dict.fromkeys(() if tree.file else images.images))
        expected = images.prefix if images.images else os.path.join(os.path.dirname(folder.path), "images", "")
        for text in [tree.file] if tree.file else row_files(folder):
            image = images.image_finder.find(key := stem(text)) or f"{expected}{key}.jpg"
            if pairs.get(image):
                raise UserError(f"{image}: both {pairs[image]} and {text} annotate it. Remove one of them.")
            pairs[image] = text
    paths = sorted(pairs)
    files = [file for path in paths if (file := pairs[path])]
    if files:
        warn_about([path for path in paths if not pairs[path]], "no annotation file, so taken to hold no objects")
    columns = cached_columns("visdrone", files, partial(_read_files, files))
    rows = columns["rows"]
    boxes = rows[:, :4].astype(np.float64)
    for axis in (0, 1):  # in place: there can be millions of rows
        boxes[:, 2 + axis] += rows[:, axis]
    score, category = rows[:, 4], rows[:, 5].astype(np.uint8)
    kinds = np.full(len(rows), Kind.OBJECT, np.uint8)
    kinds[(score == 0) | (category == _OTHERS)] = Kind.FLAGGED
    kinds[category == _REGION] = Kind.REGION
    return build_split(
        name,
        "visdrone",
        CLASSES,
        range(1, _OTHERS),
        paths=paths,
        shapes=np.zeros((len(paths), 2)),
        counts=counts_per_image([pairs[path] for path in paths], columns["counts"]),
        boxes=boxes,
        labels=np.array([NO_CLASS, *range(len(CLASSES)), NO_CLASS])[category],
        kinds=kinds,
        labelled=bool(files),
    )


def _read_files(files: list[str]) -> Columns:
    columns = read_rows(files, 8, ",", _parse_line)
    rows = columns["rows"][:, :6]
    refuse = partial(refuse_rows, files, columns["counts"])
    refuse(rows_beyond(rows, MAX_COORDINATE), "holds a number that is not a pixel position. Correct it")
    refuse(
        (rows[:, 4] != 0) & (rows[:, 4] != 1),
        "has a score other than 0 or 1, as result files do. Give the ground truth as the data",
    )
    refuse(~np.isin(rows[:, 5], range(_OTHERS + 1)), "has a category outside 0 to 11. Correct the sixth number")
    small = rows.astype(np.int32)  # whole numbers, as shipped, take half the room in the cache
    return {"rows": small if np.array_equal(small, rows) else rows, "counts": columns["counts"]}


def _parse_line(line: str) -> list[float]:
    fields = line.split(",")
    if len(fields) not in (6, 8):
        raise ValueError("should be left,top,width,height,score,category,truncation,occlusion. Correct or remove it")
    return [*numbers(fields), 0, 0][:8]
