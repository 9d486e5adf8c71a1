"""From a path to a data set: its annotations, their images, the classes and the splits, in that order."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sora_det.common.errors import UserError
from sora_det.datasets.gis.files import is_layer_file
from sora_det.datasets.options import DataOptions
from sora_det.datasets.readers import visdrone, yolo
from sora_det.datasets.readers.building import build_layout, note_remarks, unlabelled_split
from sora_det.datasets.readers.class_lists import ClassLists
from sora_det.datasets.readers.finding import FORMATS, claim_files, described_folders, match_images
from sora_det.datasets.readers.folders import IMAGE_TYPES, UNNAMED, Tree, is_inner_folder, split_word
from sora_det.datasets.readers.layout import Layout
from sora_det.datasets.readers.ledger import ARCHIVES, LAYER_SUFFIXES, Ledger
from sora_det.datasets.readers.rivals import without_rivals
from sora_det.datasets.readers.source import sample
from sora_det.datasets.readers.splitting import Members, Splitter
from sora_det.datasets.readers.unread import unread_format
from sora_det.datasets.readers.yolo_yaml import Description, description_files, read_description

_TITLES = "VisDrone, COCO JSON, YOLO, Pascal VOC, DOTA, CVAT, Label Studio, LabelMe, MOT, CSV or a GIS layer"


def recognise(path: str, options: DataOptions) -> Layout:
    """The data set at an absolute path."""
    tree = Tree(path).at(path)
    if options.labels and not os.path.exists(options.labels) and os.path.isdir(path):
        name = os.path.basename(options.labels)  # such as labelTxt-v1.5, of which each split has one
        if layout := _read(tree, replace(options, labels=None), named=name):
            return layout
    for given in filter(None, (path, options.labels)):
        if not os.path.exists(given):
            raise UserError(f"{given}: does not exist. Give a data set's folder, its data.yaml or its annotation file.")
        if given.lower().endswith(ARCHIVES) and os.path.isfile(given):
            raise UserError(f"{given}: is an archive. Unpack it and give the folder.")
    file = options.labels or tree.file
    if options.label_format == "gis" or (file and os.path.isfile(file) and is_layer_file(file)):
        return _read_layers(tree, options)
    layout = _read(tree, options)
    if layout is None and options.label_format is None and _has_layers(tree, options):
        return _read_layers(tree, options)
    layout = layout or _withheld(tree) or _from_above(tree, options)
    if layout and (options.area or options.label_field):
        option = "--area" if options.area else "--label-field"
        raise UserError(f"{path}: is in the format {layout.format}, and {option} is only for GIS layers. Leave it out.")
    if layout is None:
        raise _nothing_found(tree.at(options.labels) if options.labels else tree, options)
    return layout


def _has_layers(tree: Tree, options: DataOptions) -> bool:
    """A raster that is given alone may have its layer beside it."""
    labels = tree.at(options.labels) if options.labels else tree
    if labels.file and not labels.file.lower().endswith(IMAGE_TYPES):
        return False
    files = (path for folder in labels.folders for path in sample(folder.files(*LAYER_SUFFIXES)))
    return any(os.path.isfile(path) and is_layer_file(path) for path in files)


def _read_layers(tree: Tree, options: DataOptions) -> Layout:
    from sora_det.datasets.gis.reader import read_gis

    splits, notes, files = read_gis(tree.file or tree.root, options)
    ledger = Ledger(tree, chosen=bool(options.labels))
    ledger.notes = notes
    ledger.use(files)
    readers = {name: partial(replace, split) for name, split in splits.items()}
    return Layout("gis", next(iter(splits.values())).classes, dict(readers), ledger.report)


def _read(tree: Tree, options: DataOptions, part: Tree | None = None, named: str | None = None) -> Layout | None:
    """With `part`, only the images in that folder of the tree are wanted; with `named`, only labels of that name."""
    labels = tree.at(options.labels) if options.labels else tree
    formats = [format for format in FORMATS if options.label_format in (None, format.name)]
    description = _description(tree) if yolo.FORMAT in formats else None
    folders = list(dict.fromkeys([*tree.folders, *(described_folders(tree, description) if description else ())]))
    if description and tree.file and labels is tree:
        sources = claim_files(tree.at(tree.root), folders, formats)
    else:
        sources = claim_files(labels, folders if labels is tree else labels.folders, formats)
    if named and not (sources := [each for each in sources if named in tree.below_root(each.path)]):
        return None
    if description and sources and not any(source.format is yolo.FORMAT for source in sources) and not tree.file:
        description = None  # it describes labels that were never converted
    ledger = Ledger(part or tree, chosen=bool(options.labels or options.label_format or named))
    if description:
        for source in (each for each in sources if each.format is not yolo.FORMAT):
            what, fix = f"{source.format.title} annotations", f"add --label-format {source.format.name}"
            message = f"{what} that are not used, since the data file names YOLO labels. To use them, {fix}"
            ledger.notes.add("unused_labels", message, source.files, problem=source.format.name != "visdrone")
            ledger.use(source.files)
        sources = [source for source in sources if source.format is yolo.FORMAT]
        if tree.file:
            tree = Tree(tree.root, parts_only=True)
            labels = labels if options.labels else tree
    elif not sources:
        return None
    usual = yolo.FORMAT if description else next((each.format for each in sources if each.format.per_image), None)
    sources = match_images(tree, labels, folders, sources, None if named else usual, ledger)
    if not description and not any(any(source.images) or source.background for source in sources):
        raise UserError(
            f"{sources[0].path}: holds YOLO labels, which are fractions of an image's size, but their images were not "
            "found. Put images of the same names in a folder `images` beside `labels`, or give their folder with "
            "--data and the labels with --labels."
        )
    sources = [each for each in sources if any(each.images) or each.background]
    sources = without_rivals(tree, sources, ledger, oriented=bool(options.oriented))
    class_lists = ClassLists(labels)
    class_lists.assign(sources, description, ledger)
    for table in filter(None, (source.table for source in sources)):
        note_remarks(table, ledger)
    splits = Splitter(tree, labels, class_lists, ledger, options.unlabelled).split(sources, description)
    if part and not (splits := _within(splits, part)):
        return None
    return build_layout(tree.root, splits, ledger, description, skip_empty=options.unlabelled == "skip")


def _description(tree: Tree) -> Description | None:
    """The `data.yaml` that was given or lies at the root, if it names images."""
    if tree.file:
        files = [tree.file] if tree.file.lower().endswith((".yaml", ".yml")) else []
    else:
        folder = tree[tree.root]
        for _ in range(2):  # unpacked into a folder of its own
            if not description_files(folder) and len(folder.folders) == 1:
                folder = tree[folder.prefix + folder.folders[0]]
        files = description_files(folder)
    if len(files) > 1:
        raise UserError(f"{tree.root}: has several data files: {', '.join(files)}. Give the one to use.")
    description = read_description(files[0]) if files else None
    if description and not description.splits and tree.file:
        raise UserError(f"{tree.file}: names no images. Add `train` and `val`, or give the data set's folder.")
    return description if description and description.splits else None


def _withheld(tree: Tree) -> Layout | None:
    """VisDrone's test-challenge, which has only images."""
    folders = [folder for folder in tree.folders if folder.images and folder.name.lower() == "images"]
    folders = [each for each in folders if visdrone.is_shipped(each) and not tree[each.path[:-6]].child("annotations")]
    splits = {split_word(os.path.basename(each.path[:-7])) or UNNAMED: each.images for each in folders}
    readers = {name: partial(unlabelled_split, name, "visdrone", visdrone.CLASSES, splits[name]) for name in splits}
    return Layout("visdrone", visdrone.CLASSES, dict(readers)) if readers and not tree.file else None


def _from_above(tree: Tree, options: DataOptions) -> Layout | None:
    """For a folder of images such as `images/val` or `images/day2`: its part of the data set that it lies in."""
    if tree.file or options.labels or not any(folder.images for folder in tree.folders):
        return None
    place = tree.root
    while any(is_inner_folder(os.path.basename(each)) for each in (place, os.path.dirname(place))):
        place = os.path.dirname(place)
        if layout := _read(Tree(place, parts_only=True), options, tree):
            return layout
    return None


def _within(splits: dict[str, Members], part: Tree) -> dict[str, Members]:
    def inside(images: Sequence[str | None]) -> list[int]:
        return [index for index, image in enumerate(images) if image and image.startswith(prefix)]

    prefix, kept = os.path.join(part.root, ""), {}
    for name, members in splits.items():
        records = {s: sorted(set(each) & set(inside(s.images))) for s, each in members.records.items()}
        background = [members.background[index] for index in inside(members.background)]
        if any(records.values()) or background:
            kept[name] = Members({source: each for source, each in records.items() if each}, background=background)
    return kept


def _nothing_found(tree: Tree, options: DataOptions) -> UserError:
    for folder in tree.folders:
        for suffix in (".geojson", ".json", ".txt", ".csv"):
            for file in tree.files(folder, suffix)[:3]:
                if known := unread_format([file]):
                    return UserError(known.refusal(file))
    packed = [] if tree.file else tree[tree.root].files(*ARCHIVES)
    results = [] if tree.file else [path for path in tree[tree.root].passed_over if not path.endswith(".jpg")]
    if packed:
        fix = f"Unpack {packed[0]} first."
    elif results:
        fix = f"{results[0]} holds results; to take them as labels, give it with --labels."
    elif strays := [
        path for folder in tree.folders for path in tree.files(folder, ".json", ".xml", ".csv", ".txt")[:1]
    ]:
        fix = f"{strays[0]} is none of these, or is damaged. Give the folder that holds both images and annotations."
    else:
        fix = "Give the folder that holds both images and annotations."
    formats = f"the format {options.label_format}" if options.label_format else _TITLES
    return UserError(f"{tree.file or tree.root}: holds no annotations in {formats}. {fix}")
