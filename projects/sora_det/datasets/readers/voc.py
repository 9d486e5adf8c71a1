"""Pascal VOC: one XML file per image, with splits listed in `ImageSets/Main` or kept in folders. DIOR uses it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.index_cache import cached_columns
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
from sora_det.datasets.readers.layout import Layout, build_split, counts_per_image, distinct_classes, warn_about
from sora_det.datasets.readers.text import class_list, locate_row, missing_image, read_lines, read_start, split_lists
from sora_det.datasets.readers.voc_xml import line_of_object, read_files

TITLE = "Pascal VOC"
DIOR_CLASSES = (
    "airplane",
    "airport",
    "baseballfield",
    "basketballcourt",
    "bridge",
    "chimney",
    "dam",
    "Expressway-Service-area",
    "Expressway-toll-station",
    "golffield",
    "groundtrackfield",
    "harbor",
    "overpass",
    "ship",
    "stadium",
    "storagetank",
    "tenniscourt",
    "trainstation",
    "vehicle",
    "windmill",
)


@dataclass(frozen=True)
class _Part:
    """The images that one folder of XML files gives to one split: those in `listing`, else all."""

    annotations: Folder
    listing: str | None = None


def locate(tree: Tree) -> list[str]:
    """The folders of XML files."""
    return [
        folder.path
        for folder in tree.folders
        if "oriented" not in folder.name.lower()
        and (files := tree.files(folder, ".xml"))
        and (tree.file or any("<annotation" in read_start(path).replace("\0", "") for path in files[:20]))
    ]


def read(tree: Tree, found: list[str]) -> Layout:
    groups: dict[str, list[_Part]] = {}
    unlisted = []
    for path in tree.without_copies(found):
        listings = {} if tree.file else _listings(tree, path)
        for name, listing in listings.items():
            groups.setdefault(name, []).append(_Part(tree[path], listing))
        if not listings:
            unlisted.append(tree[path])
    for name, folders in tree.by_split(unlisted).items():
        groups.setdefault(name, []).extend(map(_Part, folders))

    first = tree.files(tree[found[0]], ".xml")[0]
    lists = list(filter(None, (class_list(tree[place]) for place in (found[0], _base(found[0]), tree.root))))
    if lists:
        names = [
            name for _, name in read_lines(lists[0]) if normalise_name(name).strip("_") not in ("background", "ignore")
        ]
        format, classes = "voc", distinct_classes(names, lists[0])
    elif "<database>DIOR<" in read_start(first) or tree[found[0]].name.lower() == "horizontal bounding boxes":
        format, classes = "dior", DIOR_CLASSES
    else:
        splits = [_read_split(tree, name, parts, "voc", None) for name, parts in groups.items()]
        spellings = {normalise_name(name): name for split in reversed(splits) for name in split.classes}
        classes = distinct_classes([spellings[key] for key in sorted(spellings)], found[0])
        if not classes:
            raise UserError(f"{found[0]}: its XML files hold no objects. List the classes in classes.txt beside them.")
        return Layout("voc", classes, {split.name: partial(_numbered, split, classes) for split in splits})
    return Layout(format, classes, {n: partial(_read_split, tree, n, p, format, classes) for n, p in groups.items()})


def _numbered(split: Split, classes: tuple[str, ...]) -> Split:
    return replace(split.with_classes(classes, allow_extra=True), category_ids=tuple(range(1, len(classes) + 1)))


def _base(annotations: str) -> str:
    """The folder that holds `Annotations`."""
    while LABEL_FOLDER.search(name := os.path.basename(annotations)) and is_inner_folder(name):
        annotations = os.path.dirname(annotations)
    return annotations


def _listings(tree: Tree, annotations: str) -> dict[str, str]:
    base = _base(annotations)
    for names in (["ImageSets", "Main"], ["ImageSets", "ImageSets", "Main"], ["ImageSets"], ["Main"], []):
        folder = tree.descend(base, names)
        if folder and (found := split_lists(tree[folder])):
            return found
    return {}


def _image_folders(tree: Tree, annotations: Folder, name: str) -> list[Folder]:
    """Where a split's images may be, the likeliest first."""
    base = tree[_base(annotations.path)]
    folders = [annotations, *tree.twins(annotations.path, LABEL_FOLDER, IMAGE_FOLDER)]
    if base is not annotations and not split_word(annotations.path[len(base.path) :]):
        tops = [base.prefix + each for each in base.folders if IMAGE_FOLDER.search(each)]
        nearby = [folder for top in tops for folder in tree.walk(top)]
        folders += sorted(nearby, key=lambda folder: split_word(folder.path[len(base.path) :]) != name)
    return [folder for folder in dict.fromkeys([*folders, base]) if folder.images]


def _pairs(tree: Tree, name: str, part: _Part) -> list[tuple[str, str | None]]:
    """Each image's path and its XML file, if it has one."""
    files = tree.files(part.annotations, ".xml")
    folders = _image_folders(tree, part.annotations, name)
    expected = (folders[0] if folders else part.annotations).prefix

    def image(key: str) -> str | None:
        for folder in folders:
            if found := folder.image_finder.find(key):
                return found
        return None

    if part.listing is None:
        pairs: dict[str, str | None] = dict.fromkeys(folders[0].images if folders and not tree.file else ())
        files = [file for file in files if not file.lower().endswith(".aux.xml")]
        pairs.update((image(key := stem(file)) or f"{expected}{key}.jpg", file) for file in files)
        return list(pairs.items())
    finder, pairs = Finder(files), {}
    for number, line in read_lines(part.listing):
        keys = (line, stem(line.split()[0].replace("\\", "/").replace("/", os.sep)))
        xml = finder.find(keys[0]) or finder.find(keys[1])
        path = image(stem(xml)) if xml else image(keys[0]) or image(keys[1])
        if not xml and not path:
            raise missing_image(part.listing, number, line)
        pairs[path or f"{expected}{stem(xml or line)}.jpg"] = xml
    return list(pairs.items())


def _read_split(tree: Tree, name: str, parts: list[_Part], format: str, classes: tuple[str, ...] | None) -> Split:
    """Without `classes`, the split gets those that it uses."""
    pairs = sorted((pair for part in parts for pair in _pairs(tree, name, part)), key=lambda pair: pair[0])
    paired = [file for _, file in pairs]
    files = [file for file in paired if file]
    if files:
        warn_about([path for path, file in pairs if not file], "no XML file, so taken to hold no objects")
    columns = cached_columns(f"voc-{name}", files, partial(read_files, files))
    names: list[str] = columns["names"].tolist()
    if classes is None:
        classes = tuple({normalise_name(each): each for each in reversed(names)}.values())
    places = {normalise_name(each): place for place, each in enumerate(classes)}
    for index, each in enumerate(names):
        if normalise_name(each) not in places:
            file, place = locate_row(files, columns["counts"], int((columns["labels"] == index).argmax()))
            raise UserError(
                f"{file}, line {line_of_object(file, place)}: the class {each!r} is not one of {', '.join(classes)}. "
                "Correct the name, or list all classes in classes.txt."
            )
    shapes = np.zeros((len(pairs), 2))
    shapes[np.array([file is not None for file in paired], bool)] = columns["shapes"]
    return build_split(
        name,
        format,
        classes,
        range(1, len(classes) + 1),
        paths=[path for path, _ in pairs],
        shapes=shapes,
        counts=counts_per_image(paired, columns["counts"]),
        boxes=columns["boxes"],
        labels=np.array([places[normalise_name(each)] for each in names], np.int64)[columns["labels"]],
        kinds=np.where(columns["difficult"], Kind.DIFFICULT, Kind.OBJECT),
        labelled=bool(files),
    )
