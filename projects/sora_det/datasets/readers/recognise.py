"""Telling a data set's format from its files."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from functools import partial

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Split
from sora_det.datasets.readers import coco, visdrone, voc, yolo
from sora_det.datasets.readers.folders import Tree, is_inner_folder
from sora_det.datasets.readers.layout import Layout
from sora_det.datasets.readers.yolo_yaml import Description, description_files, read_description

# Where conversions lie beside the original, the format that keeps the most comes first.
_READERS = (visdrone, voc, coco, yolo)
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")


def recognise(path: str) -> Layout:
    """The data set at an absolute path."""
    if not os.path.exists(path):
        raise UserError(f"{path}: does not exist. Give a data set's folder, its data.yaml or its annotation file.")
    if path.lower().endswith(_ARCHIVES) and os.path.isfile(path):
        raise UserError(f"{path}: is an archive. Unpack it and give the folder.")
    tree = Tree(path) if os.path.isdir(path) else Tree(os.path.dirname(path), path)
    layout = _from_description(tree) or _from_annotations(tree) or _from_above(tree)
    if layout is None:
        packed = tree[path].files(*_ARCHIVES)
        raise UserError(
            f"{path}: holds no annotations in VisDrone, COCO JSON, YOLO or Pascal VOC format. "
            + (f"Unpack {packed[0]} first." if packed else "Give the folder that holds both images and annotations.")
        )
    return layout


def _from_description(tree: Tree) -> Layout | None:
    if tree.file:
        files = [tree.file] if tree.file.lower().endswith((".yaml", ".yml")) else []
    else:
        folder = tree[tree.root]
        for _ in range(2):  # unpacked into a folder of its own
            if not description_files(folder) and len(folder.folders) == 1:
                folder = tree[folder.prefix + folder.folders[0]]
        files = description_files(folder)
        if files and not yolo.locate(tree) and any(reader.locate(tree) for reader in _READERS):
            return None  # it describes labels that were never converted
    if len(files) > 1:
        raise UserError(f"{tree.root}: has several data files: {', '.join(files)}. Give the one to use.")
    if not files:
        return None
    description = read_description(files[0])
    if not description.splits:
        if tree.file:
            raise UserError(f"{tree.file}: names no images. Add `train` and `val`, or give the data set's folder.")
        return None
    # Exports name a test folder even when they hold none.
    absent = [
        name
        for name, entries in description.splits.items()
        if name == "test" and len(description.splits) > 1 and not any(description.place(tree, each) for each in entries)
    ]
    names = [name for name in description.splits if name not in absent]
    return Layout("yolo", description.classes, {name: partial(_described, tree, description, name) for name in names})


def _described(tree: Tree, description: Description, name: str) -> Split:
    return yolo.read_split(tree, name, description.images(tree, name), description.classes, description.keypoints)


def _from_annotations(tree: Tree) -> Layout | None:
    candidates = [(reader, found) for reader in _READERS if (found := reader.locate(tree))]
    if not candidates:
        return None
    reader, found = candidates[0]
    for other, places in candidates[1:]:
        mixed = places[0] in found or places[0] == tree.root
        how = f"move the {reader.TITLE} ones away" if mixed else f"give {places[0]}"
        logging.getLogger("sora_det").info(
            "Reading %s as %s. To use its %s annotations, %s.", tree.root, reader.TITLE, other.TITLE, how
        )
    return reader.read(tree, found)


def _from_above(tree: Tree) -> Layout | None:
    """For a folder of images such as `images/val`: the splits that use it, of the data set that it lies in."""
    place, prefix = tree.root, os.path.join(tree.root, "")
    while not tree.file and is_inner_folder(os.path.basename(place)) and any(each.images for each in tree.folders):
        place = os.path.dirname(place)
        above = Tree(place, parts_only=True)
        if layout := _from_description(above) or _from_annotations(above):
            splits = [read() for read in layout.splits.values()]
            inside = {s.name: partial(replace, s) for s in splits if all(path.startswith(prefix) for path in s.paths)}
            return replace(layout, splits=dict(inside)) if inside else None
    return None
