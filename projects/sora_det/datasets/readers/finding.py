"""Finding the annotations in a data set's folders, and their images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from sora_det.common.errors import UserError
from sora_det.datasets.index_cache import caching
from sora_det.datasets.readers import coco, csv_table, cvat, dota, label_studio, labelme, mot, visdrone, voc, yolo
from sora_det.datasets.readers.class_lists import ClassLists
from sora_det.datasets.readers.folders import IMAGE_FOLDER, LABEL_FOLDER, Folder, Tree
from sora_det.datasets.readers.image_search import find_images
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.pairing import Pairing, settle
from sora_det.datasets.readers.source import Format, LabelSource, UnreadFormat
from sora_det.datasets.readers.text import label_files
from sora_det.datasets.readers.unread import unread_format
from sora_det.datasets.readers.yolo_yaml import Description

FORMATS = (
    mot.FORMAT,
    visdrone.VIDEO,
    visdrone.FORMAT,
    dota.FORMAT,
    cvat.FORMAT,
    label_studio.FORMAT,
    voc.FORMAT,
    coco.FORMAT,
    labelme.FORMAT,
    csv_table.FORMAT,
    yolo.FORMAT,
)
"""A file belongs to the first that claims it. Of conversions, the first is read: it keeps the most."""

_BY_SUFFIX = (voc.FORMAT, coco.FORMAT, csv_table.FORMAT)
_CACHED_FILES = 200


def claim_files(tree: Tree, folders: Sequence[Folder], formats: Sequence[Format]) -> list[LabelSource]:
    """What these folders hold in these formats, judged by the starts of a few files."""
    sources: list[LabelSource] = []
    for folder in folders:
        for suffix in dict.fromkeys(format.suffix for format in formats):
            if not (files := tree.files(folder, suffix)):
                continue
            files = files if tree.file else label_files(folder, files)
            if suffix == ".txt" and unread_format(files):
                continue
            for format in (each for each in FORMATS if each.suffix == suffix):
                if not (claimed := format.claim(tree, folder, files) if files else []):
                    continue
                files = sorted(set(files) - set(claimed)) if len(claimed) < len(files) else []
                if format in formats and format.per_image:
                    sources.append(LabelSource(format, folder.path, claimed))
                elif format in formats:
                    sources += (LabelSource(format, file, [file]) for file in claimed)
    if tree.file and not sources and not unread_format([tree.file]):  # for its reader to say what is wrong with it
        for format in (each for each in _BY_SUFFIX if each in formats and tree.file.lower().endswith(each.suffix)):
            sources.append(LabelSource(format, tree.root if format.per_image else tree.file, [tree.file]))
    return sorted(sources, key=lambda source: FORMATS.index(source.format))


def described_folders(tree: Tree, description: Description) -> list[Folder]:
    """The folders of the images that a `data.yaml` names, wherever they are, and those where labels may lie."""
    places: dict[str, None] = {}
    for name in description.present(tree):
        with suppress(UserError):  # raised when the split is read
            places |= dict.fromkeys(image.rpartition(os.sep)[0] for image in description.images(tree, name))
    folders = [tree[place] for place in places]
    tops = {os.path.dirname(description.path), *places}
    for place in places:
        folders += tree.twins(place, IMAGE_FOLDER, LABEL_FOLDER)
        above = [place, os.path.dirname(place), os.path.dirname(os.path.dirname(place))]
        tops.update([os.path.dirname(each) for each in above if IMAGE_FOLDER.search(os.path.basename(each))][:1])
    for top in sorted(tops):
        for name in tree[top].folders:
            child = tree[top].prefix + name
            folders += tree.walk(child) if LABEL_FOLDER.search(name) else [tree[child]]
    return list(dict.fromkeys(folders))


def match_images(
    tree: Tree,
    labels: Tree,
    folders: Sequence[Folder],
    sources: list[LabelSource],
    usual: Format | None,
    ledger: Ledger,
) -> list[LabelSource]:
    """Find each source's images among `folders`, and return those that can be used.

    Args:
        labels: the tree that the sources are in; another than `tree` if the user named them.
        usual: the format of folders whose files are all empty or damaged, so that these do not go unnoticed.
    """
    chosen = labels is not tree
    pairing = Pairing(tree, folders, chosen=chosen)
    for source in (each for each in sources if each.format.per_image):
        source.images = pairing.by_place(source.path, source.files)
        source.found = any(source.images)
    sources = _read_tables(tree, labels, sources, ledger)
    if usual and not labels.file:
        claimed = {source.folder for source in sources if source.format.suffix == usual.suffix}
        labelled = {image for source in sources for image in source.images}
        for folder in (each for each in (labels.folders if chosen else folders) if each.path not in claimed):
            if (files := label_files(folder, folder.files(usual.suffix))) and not unread_format(files):
                images = pairing.by_place(folder.path, files)
                fresh = any(images) and labelled.isdisjoint(filter(None, images))
                if fresh or (folder.name.lower() == "annotations" and not any(images) and not usual.numbered):
                    sources.append(LabelSource(usual, folder.path, files, images, any(images)))
    pairing.by_name(sources, ledger)
    for source in (each for each in sources if each.format.per_image):
        settle(labels, source, ledger)
    return sources


def _read_tables(tree: Tree, labels: Tree, sources: list[LabelSource], ledger: Ledger) -> list[LabelSource]:
    """Read the files that list many images. One that cannot serve is an error only if it is all there is."""
    kept, refusals = [], []
    class_lists = ClassLists(labels)
    with caching(len(sources) <= _CACHED_FILES):
        for source in sources:
            if not source.format.per_image:
                try:
                    source.class_list = (
                        class_lists.nearest(source.folder, yaml=False) if source.format is mot.FORMAT else None
                    )
                    table = source.table = source.format.read(source.files, source.class_list)
                    if len(table.header.unlabelled) == len(table.counts):
                        raise UnreadFormat(
                            f"{source.path}: holds no annotations yet. Label its images, and export them."
                        )
                except UnreadFormat as error:
                    refusals.append(error)
                    ledger.leave("unused_labels", "Files that cannot serve as labels", [str(error)])
                    ledger.use(source.files)
                    continue
                find_images(tree, source, table.header, ledger, chosen=labels is not tree)
                ledger.use([source.class_list.path] if source.class_list else [])
            kept.append(source)
    if refusals and not kept:
        raise refusals[0]
    return kept
