"""COCO JSON, one file per split. SeaDronesSee is shipped in it."""

from __future__ import annotations

import codecs
import mmap
import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES, MAX_COORDINATE, MAX_TEXT_BYTES
from sora_det.common.names import normalise_name
from sora_det.common.reading import read_file
from sora_det.datasets.annotations import NO_CLASS, Kind, Split
from sora_det.datasets.index_cache import Columns, cached_columns
from sora_det.datasets.readers.folders import IMAGE_FOLDER, LABEL_FOLDER, Tree, is_inner_folder, split_word, stem
from sora_det.datasets.readers.layout import Layout, build_split, distinct_classes, rows_beyond
from sora_det.datasets.readers.text import json_line, read_start
from sora_det.geometry.boxes import from_xywh

TITLE = "COCO JSON"
SEADRONESSEE_CLASSES = ("swimmer", "boat", "jetski", "life_saving_appliances", "buoy")

_REGION_NAME = re.compile(r"ignored([-_ ]regions?)?")
_SURE_NAME = re.compile(r"instances|_annotations|.*\.coco$", re.IGNORECASE)
# Outside strings: a trailing comma, or what Python writes for a missing altitude or the like.
_LAX_JSON = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*"?)|,(?=\s*[]}])|NaN|-?Infinity')
_POOLS = {"train": "trainval", "val": "trainval", "test-dev": "test", "test-challenge": "test"}
_OTHER_TASKS = re.compile(r"captions|person_keypoints|stuff|panoptic", re.IGNORECASE)


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: object = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] = []
    annotations: list[_Annotation] | None = None


class _Names(msgspec.Struct):
    """The part of an index that is not arrays."""

    image_ids: list[int | str]
    file_names: list[str]
    classes: tuple[str, ...]
    category_ids: list[int]


def locate(tree: Tree) -> list[str]:
    """The annotation files. A folder with very many JSON files has one per image, and so is of another format."""
    listings = [tree.files(folder, ".json") for folder in tree.folders]
    paths = [path for files in listings if len(files) <= 100 for path in files]
    return [path for path in paths if tree.file or (not _OTHER_TASKS.match(stem(path)) and _is_coco(path))]


def read(tree: Tree, found: list[str]) -> Layout:
    names = _split_names(tree, found)
    splits = [_read_split(tree, name, path) for name, path in zip(names, found, strict=True)]
    spellings: dict[str, str] = {}
    for split in sorted(splits, key=lambda split: not split.name.startswith("train")):
        spellings |= {normalise_name(name): name for name in split.classes if normalise_name(name) not in spellings}
    classes = distinct_classes(list(spellings.values()), tree.root)
    if not classes:
        raise UserError(f"{found[0]}: lists no classes. Add them under `categories`.")
    format = "seadronessee" if set(spellings) == set(SEADRONESSEE_CLASSES) else "coco"
    splits = [replace(split, format=format) for split in splits]
    return Layout(format, classes, {s.name: partial(s.with_classes, classes, allow_extra=True) for s in splits})


def _split_names(tree: Tree, paths: list[str]) -> list[str]:
    """Where several files speak of one split, a plainly named one gets its name; the others go by their paths."""
    words = [tree.split_name(path, alone=len(paths) == 1) for path in paths]
    plain = [is_inner_folder(stem(path).lower().removeprefix("instances")) for path in paths]
    claims = Counter(zip(words, plain, strict=True))
    return [
        word
        if claims[word, is_plain] == 1 and (is_plain or not claims[word, True])
        else "/".join(tree.below_root(path))[: -len(".json")]
        for path, word, is_plain in zip(paths, words, plain, strict=True)
    ]


def _is_coco(path: str) -> bool:
    """Judged without parsing, so that a damaged file is reported and not passed over."""
    start = read_start(path).lstrip()
    if start.startswith("["):
        return False
    if _SURE_NAME.match(stem(path)):
        return True
    if not start.startswith("{"):
        return is_inner_folder(stem(path))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = len(data) if len(data) <= MAX_COCO_BYTES else MAX_TEXT_BYTES
        return data.find(b'"file_name"', 0, end) >= 0 and data.find(b'"images"', 0, end) >= 0


def _read_split(tree: Tree, name: str, path: str) -> Split:
    columns = cached_columns("coco", [path], partial(_read_file, path))
    names = msgspec.json.decode(columns["names"].tobytes(), type=_Names)
    return build_split(
        name,
        "coco",
        names.classes,
        names.category_ids,
        image_ids=names.image_ids,
        paths=_find_images(tree, path, names.file_names),
        labelled=bool(len(columns["boxes"])),
        **{key: columns[key] for key in ("shapes", "counts", "boxes", "labels", "kinds", "areas")},
    )


def _parse(path: str) -> _File:
    data = read_file(path, MAX_COCO_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(data, type=_File, strict=False)
        except msgspec.DecodeError as error:
            if "malformed" not in str(error):
                raise
        data = _LAX_JSON.sub(lambda match: match[1] or (b"" if match[0] == b"," else b"null"), data)
        return msgspec.json.decode(data, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: is not a COCO annotation file ({error}). Correct it, or give another.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(
            f"{path}{json_line(data, error)}: is not valid JSON in UTF-8 ({error}). Correct it or export it again."
        ) from error


def _read_file(path: str) -> Columns:
    content = _parse(path)
    rows = content.annotations or []
    if not content.images:
        raise UserError(f"{path}: lists no images. Add them under `images`, or remove the file.")
    images = sorted(content.images, key=lambda image: (isinstance(image.id, str), image.id))
    places = _places(path, "image", [image.id for image in images])
    _places(path, "category", [category.id for category in content.categories])
    classes, labels_by_id = _classes(content.categories, {row.category_id for row in rows})

    def refuse(bad: np.ndarray, fault: str) -> None:
        if bad.any():
            index = int(bad.argmax())
            raise UserError(f"{path}: annotations[{index}] {fault.format(rows[index])}.")

    owners = np.array([places.get(str(row.image_id), -1) for row in rows], np.int64)
    refuse(owners < 0, "has the image_id {0.image_id!r}, which is not among the images. Add the image or remove it")
    labels = np.array([labels_by_id.get(row.category_id, -2) for row in rows], np.int64)
    refuse(labels == -2, "has the category_id {0.category_id}, which is not among the categories. Add or correct it")
    boxes = np.array([row.bbox for row in rows], np.float64).reshape(-1, 4)
    refuse(rows_beyond(boxes, MAX_COORDINATE), "has the bbox {0.bbox}, which is not in pixels. Correct it")
    shapes = np.array([(image.height or 0, image.width or 0) for image in images], np.float64)
    if rows_beyond(shapes, MAX_COORDINATE).any():
        raise UserError(f"{path}: an image's width or height is not a number of pixels. Correct it.")
    if len(rows) and 0 < boxes.max() <= 1:
        raise UserError(f"{path}: every bbox lies within one pixel. Multiply fractions by the image's size.")
    areas = np.array([row.area for row in rows], np.float64)
    kinds = np.array([Kind.CROWD if row.iscrowd else Kind.DIFFICULT if row.ignore else 0 for row in rows], np.uint8)
    kinds[labels == NO_CLASS] = Kind.REGION
    names = _Names(
        [image.id for image in images],
        [image.file_name.replace("\\", "/") or f"{image.id}.jpg" for image in images],
        distinct_classes(list(classes.values()), path),
        list(classes),
    )
    order = np.argsort(owners, kind="stable")
    return {
        "names": np.frombuffer(msgspec.json.encode(names), np.uint8),
        "shapes": shapes,
        "counts": np.bincount(owners, minlength=len(images)),
        "boxes": from_xywh(boxes)[order],
        "labels": labels[order],
        "kinds": kinds[order],
        "areas": np.where(np.isnan(areas), boxes[:, 2:].clip(0).prod(axis=1), areas)[order],
    }


def _places(path: str, what: str, ids: list[int | str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, id_ in enumerate(ids):
        if places.setdefault(str(id_), place) != place:
            raise UserError(f"{path}: the {what} id {id_!r} is used twice. Give each {what} its own.")
    return places


def _classes(categories: list[_Category], used: set[int]) -> tuple[dict[int, str], dict[int, int]]:
    """The classes' names by id, in the order of their ids; and the label of every id that a row may have."""
    parents = {each.supercategory for each in categories if isinstance(each.supercategory, str)}
    classes: dict[int, str] = {}
    labels = {}
    for category in sorted(categories, key=lambda category: category.id):
        name = str(category.name).strip()
        if category.supercategory == "none" and name in parents and category.id not in used:
            continue  # Roboflow lists the project itself as a category
        if _REGION_NAME.fullmatch(normalise_name(name)):
            labels[category.id] = NO_CLASS
        else:
            labels[category.id] = len(classes)
            classes[category.id] = name
    return classes, labels


def _may_hold_images(name: str) -> bool:
    return bool(is_inner_folder(name) or IMAGE_FOLDER.fullmatch(name))


def _find_images(tree: Tree, path: str, file_names: list[str]) -> list[str]:
    """The images' paths, in the likeliest folder that holds most of them. Others get the path where they should be."""
    here = os.path.dirname(path)
    tops = [here, os.path.dirname(here)] if LABEL_FOLDER.search(os.path.basename(here)) else [here]
    word = split_word(stem(path)) or next(filter(None, (split_word(os.path.basename(top)) for top in tops)), None)
    folders = [each.path for top in tops for each in tree.walk(top, _may_hold_images)]
    folders += [folder.path for folder in tree.folders]
    folders += [tree[each].prefix + name for each in folders if each not in tops[1:] for name in tree[each].folders]
    # Splits often number their images alike, so another split's folder is never searched.
    words = {each: split_word(os.path.relpath(each, os.path.commonpath([each, here]))) for each in folders}
    folders = [each for each in words if word is None or words[each] in (None, word, _POOLS.get(word))]
    folders.sort(key=lambda folder: (words[folder] != word, folder != here))
    flat = len({name.rpartition("/")[2] for name in file_names}) == len(file_names)

    def find(folder: str, name: str) -> str | None:
        head, _, last = name.rpartition("/")
        if head and os.path.isabs(name) and os.path.isfile(name):
            return name
        for place in (tree.descend(folder, head.split("/")), folder if flat else None) if head else (folder,):
            if found := place and tree[place].image_finder.find(*os.path.splitext(last)):
                return found
        return None

    sample = file_names[:: len(file_names) // 50 + 1]
    hits: dict[str, int] = {}
    for folder in folders:
        hits[folder] = sum(bool(find(folder, name)) for name in sample)
        if 2 * hits[folder] >= len(sample):
            break
    best = max(hits, key=hits.__getitem__)
    return [find(best, name) or os.path.join(best, name) for name in file_names]
