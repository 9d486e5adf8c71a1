"""Which images make up each split: by a `data.yaml`, by lists such as `train.txt`, or by the names of folders."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from sora_det.common.errors import UserError
from sora_det.datasets.readers.class_lists import ClassLists
from sora_det.datasets.readers.folders import (
    UNNAMED,
    Finder,
    Tree,
    is_inner_folder,
    is_plain_split,
    split_word,
    stem,
    stems,
    without_split,
)
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.pairing import base_of, shared_start
from sora_det.datasets.readers.source import LabelSource
from sora_det.datasets.readers.text import missing_image, read_lines, split_lists
from sora_det.datasets.readers.yolo_yaml import Description

_LIST_FOLDERS = (["ImageSets", "Main"], ["ImageSets", "ImageSets", "Main"], ["ImageSets"], ["Main"])
_BACKGROUND_FOLDER = re.compile(r"(?<![a-z])(backgrounds?|bg|negatives?|neg|empty)(?![a-z])", re.IGNORECASE)
_FEW_IMAGES, _BACKGROUND_SHARE = 5, 0.2
_AS_BACKGROUND = "If they hold no objects, add --unlabelled background"


@dataclass
class Members:
    """A split's records by source, its images that have none, and the error that reading it must raise, if any."""

    records: dict[LabelSource, list[int]] = field(default_factory=dict)
    unlabelled: list[str] = field(default_factory=list)
    background: list[str] = field(default_factory=list)
    failure: UserError | None = None


class Splitter:
    """Sorts a tree's images into splits. `labels` is the tree of the sources, and `unlabelled` the option."""

    def __init__(
        self, tree: Tree, labels: Tree, class_lists: ClassLists, ledger: Ledger, unlabelled: str | None
    ) -> None:
        self._tree, self._class_lists, self._ledger, self._unlabelled = tree, class_lists, ledger, unlabelled
        self._labels = tree if tree.holds(labels.root) else labels
        self._splits: dict[str, Members] = defaultdict(Members)
        self._listed: set[str] = set()  # folders whose images belong to a split only if a list says so

    def split(self, sources: Sequence[LabelSource], described: Description | None) -> dict[str, Members]:
        if described:
            self._follow(described.path, sources, self._described(described))
        else:
            self._by_names(self._by_lists(self._by_descriptions(sources)), sources)
        for name, members in list(self._splits.items()):
            self._settle(name, members)
            if not (members.records or members.background or members.failure):
                del self._splits[name]
        return dict(self._splits)

    def _described(self, description: Description) -> dict[str, Callable[[], list[str]]]:
        self._ledger.use([description.path, *description.lists(self._tree)])
        return {name: partial(description.images, self._tree, name) for name in description.present(self._tree)}

    def _by_descriptions(self, sources: Sequence[LabelSource]) -> list[LabelSource]:
        """Follow the `data.yaml` of each export that lies below the root, unless its paths are out of date."""
        groups: dict[str, list[LabelSource]] = defaultdict(list)
        for source in sources:
            path = source.class_list.path if source.class_list and source.format.numbered else ""
            groups[path if path.lower().endswith((".yaml", ".yml")) and self._tree.holds(path) else ""].append(source)
        rest = groups.pop("", [])
        for path, group in groups.items():
            description = self._class_lists.description(os.path.dirname(path))
            if description and self._fits(description):
                self._follow(path, group, self._described(description))
            else:
                rest += group
        return rest

    def _fits(self, description: Description) -> bool:
        """Whether it names images, all of which are there, below its own folder."""
        try:
            splits = [description.images(self._tree, name) for name in description.present(self._tree)]
        except UserError:
            return False
        inside = os.path.join(os.path.dirname(description.path), "")
        return bool(splits) and all(image.startswith(inside) for images in splits for image in images)

    def _by_lists(self, sources: Sequence[LabelSource]) -> list[LabelSource]:
        """Follow VOC's `ImageSets` and Darknet's `train.txt`, where the folders do not tell the splits apart."""
        found: dict[str, dict[str, str]] = {}
        groups: dict[str, list[LabelSource]] = defaultdict(list)
        for source in sources:
            place = ""
            for each in self._list_folders(source) if source.format.per_image and not self._labels.file else ():
                if each not in found:
                    lists = split_lists(self._tree[each])
                    found[each] = {name: path for name, path in lists.items() if _lists_images(path, sources)}
                if found[each]:
                    place = each
                    break
            groups[place].append(source)
        rest = groups.pop("", [])
        for place, group in groups.items():
            self._ledger.use(found[place].values())
            if len({split_word(source.path[len(self._labels.root) :]) for source in group} - {None}) > 1:
                rest += group
                continue
            images = dict.fromkeys(image for source in group for image in source.images if image)
            images |= dict.fromkeys(
                image for folder in self._image_folders(group) for image in self._tree[folder].images
            )
            finder = Finder(list(images))
            self._follow(place, group, {n: partial(_listed, path, finder) for n, path in found[place].items()})
        return rest

    def _list_folders(self, source: LabelSource) -> Iterable[str]:
        place, labels = base_of(source.path), self._labels
        while True:
            yield from filter(None, (labels.descend(place, names) for names in _LIST_FOLDERS))
            yield place
            if not labels.holds(place) or place == labels.root:
                return
            place = os.path.dirname(place)

    def _image_folders(self, sources: Iterable[LabelSource]) -> list[str]:
        """Those of the sources' images, and those beside them that are named for a split, as `JPEGImages-test` is."""
        folders = dict.fromkeys(folder for source in sources for folder in source.by_folder())
        parents = {os.path.dirname(folder) for folder in folders}
        return [
            *folders,
            *(self._tree[p].prefix + n for p in parents for n in self._tree[p].folders if is_inner_folder(n)),
        ]

    def _follow(self, origin: str, sources: Sequence[LabelSource], lists: dict[str, Callable[[], list[str]]]) -> None:
        owners = {image: (source, index) for source in sources for index, image in enumerate(source.images) if image}
        unlisted = dict(owners)
        for name, images in lists.items():
            members = self._splits[name]
            try:
                for image in images():
                    if owner := owners.get(image):
                        members.records.setdefault(owner[0], []).append(owner[1])
                        unlisted.pop(image, None)
                    else:
                        members.unlabelled.append(image)
            except UserError as error:  # the other splits can still be used
                members.failure = error
        self._ledger.use([source.files[index] for source, index in unlisted.values() if not source.table])
        self._listed.update(folder for source in sources for folder in source.by_folder())
        self._ledger.leave("unused_images", f"Labelled images that no split in {origin} includes", list(unlisted))

    def _by_names(self, sources: Sequence[LabelSource], everything: Sequence[LabelSource]) -> None:
        tree = self._tree
        parts = [(source, *part) for source in sources for part in self._parts(source)]
        naming = _Naming(tree, [names for _, names, _ in parts], alone=len(sources) == len(everything))
        for source, names, records in parts:
            self._splits[naming.of(names)].records.setdefault(source, []).extend(records)
        for name in list(self._splits):
            self._set_apart(name)

        owned: set[str | None] = set().union(*(each for s in everything for each in (s.images, s.background)))
        owned.update(image for members in self._splits.values() for image in members.unlabelled)
        splits: dict[str, set[str]] = defaultdict(set)
        for name, members in self._splits.items():
            for source, records in members.records.items():
                members.background += source.background
                own = set(records) if len(records) < len(source.images) else None
                for folder, inside in source.by_folder().items():
                    splits[folder].update([name] if own is None or not own.isdisjoint(inside) else [])
        nearby = [folder for source in sources if source.format.per_image for folder in source.by_folder()]
        for path in () if tree.file else dict.fromkeys([*(folder.path for folder in tree.folders), *nearby]):
            if path not in self._listed and (images := [image for image in tree[path].images if image not in owned]):
                name = min(splits[path]) if len(splits[path]) == 1 else naming.of(tree.below_root(path))
                is_split = name != naming.fallback and all(map(is_inner_folder, tree.below_root(path)[1:]))
                if name in self._splits or (is_split and not splits[path]):
                    self._splits[name].unlabelled += images

    def _parts(self, source: LabelSource) -> list[tuple[list[str], list[int]]]:
        """Groups of a source's records, each with the names that may tell its split, the most telling last."""
        tree, subsets = self._tree, source.table.header.subsets if source.table else []
        own = self._labels.below_root(source.path if source.format.per_image else source.path.rpartition(".")[0])
        parts: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for folder, records in source.by_folder().items():
            near = tree.below_root(folder) if tree.holds(folder) and not any(map(split_word, own)) else []
            for record in records if subsets else ():
                parts[(*near, *own, subsets[record])].append(record)
            if not subsets:
                parts[(*near, *own)] += records
        return [(list(names), records) for names, records in parts.items()]

    def _set_apart(self, name: str) -> None:
        """Of files that list the same images for one split, a plainly named one stays; others go by their paths."""
        members = self._splits[name]
        listed = members.records.items() if len(members.records) > 1 else ()
        images = {s: {s.images[record] for record in records} for s, records in listed if s.table}
        repeats = Counter(image for each in images.values() for image in each)
        rivals = [source for source, each in images.items() if any(repeats[image] > 1 for image in each)]
        plain = [source for source in rivals if is_plain_split(stem(source.path))]
        for source in rivals:
            if [source] != plain:
                own = "/".join(self._labels.below_root(source.path)).rpartition(".")[0]
                self._splits[f"{own}{source.format.suffix}" if own == name else own].records[source] = (
                    members.records.pop(source)
                )

    def _settle(self, name: str, members: Members) -> None:
        """Decide, folder by folder, whether the images without labels hold no objects or are yet to be labelled."""
        ledger, waiting = self._ledger, []
        if not all(source.table and source.table.header.withheld for source in members.records):
            for source, records in list(members.records.items()):
                if source.table and (source.table.header.unlabelled or source.table.header.withheld):
                    header = source.table.header
                    undone = set(records if header.withheld else header.unlabelled)
                    waiting += [source.images[record] or "" for record in records if record in undone]
                    members.records[source] = [record for record in records if record not in undone]
        members.records = {source: sorted(records) for source, records in members.records.items() if records}
        for source, records in members.records.items():
            ledger.use(source.files if source.table else [source.files[record] for record in records])
            ledger.use(source.images)
        ledger.use([*members.unlabelled, *members.background, *waiting])
        if not members.records:
            members.background = members.unlabelled
            if not name.startswith("test"):
                ledger.notes.add("unlabelled_split", "Images without any labels", members.unlabelled, split=name)
            return
        labelled = Counter(
            (source.images[record] or "").rpartition(os.sep)[0]
            for source, records in (members.records.items() if members.unlabelled else ())
            if source.format.per_image
            for record in records
            if not (source.images[record] or "").lower().endswith(".vrt")  # the rasters beside it are its parts
        )
        folders: dict[str, list[str]] = defaultdict(list)
        for image in members.unlabelled:
            folders[image.rpartition(os.sep)[0]].append(image)
        empty: list[str] = []
        strays = "/".join(stems([file for source in members.records for file in source.strays])).lower()
        for folder, images in folders.items():
            # A label file whose name holds the image's, as a1_label.txt does, was probably meant for it.
            doubtful = strays and (len(strays) > 10_000 or any(name.lower() in strays for name in stems(images)))
            few = (
                not doubtful
                and len(images) <= labelled[folder]
                and (len(images) < _FEW_IMAGES or len(images) <= _BACKGROUND_SHARE * (len(images) + labelled[folder]))
            )
            by_name = not labelled[folder] and _BACKGROUND_FOLDER.search(os.path.basename(folder))
            (empty if (few or by_name) and self._unlabelled != "skip" else waiting).extend(images)
        if self._unlabelled == "background":
            empty, waiting = empty + waiting, []
        members.background += empty
        message = "Images without labels, taken to hold no objects"
        if self._unlabelled is None:
            message += ". To leave them out, add --unlabelled skip"
        ledger.notes.add("background_images", message, empty, split=name, problem=False)
        message = f"Images without labels, which are left out. {_AS_BACKGROUND}"
        ledger.notes.add("unlabelled_images", message, waiting, split=name, problem=self._unlabelled is None)


class _Naming:
    """Reads splits from names. `train_station` is a split only if the other names bear that out."""

    def __init__(self, tree: Tree, paths: Sequence[Sequence[str]], *, alone: bool) -> None:
        worded = [{name for name in names if split_word(name)} for names in paths]
        self._loose = all(worded) or any(is_plain_split(name) for names in worded for name in names)
        self._patterns = Counter(
            pattern for pattern, _ in {(without_split(n), split_word(n)) for w in worded for n in w}
        )
        self.fallback = UNNAMED
        if alone and not any(self.of(names) != UNNAMED for names in paths):  # only then does the root's name count
            self._loose = False
            parent, last = os.path.split(tree.root)
            above = split_word(os.path.basename(parent)) if is_inner_folder(last) else None
            self.fallback = split_word(last) or above or UNNAMED

    def of(self, names: Sequence[str]) -> str:
        plain = list(filter(is_plain_split, names))
        loose = [name for name in names if self._loose or self._patterns[without_split(name)] > 1]
        return split_word("/".join(plain)) or split_word("/".join(loose)) or self.fallback


def _lists_images(path: str, sources: Sequence[LabelSource]) -> bool:
    """False for the labels of an image called `train`."""
    return not any(path in source.files for source in sources if source.folder == os.path.dirname(path))


def _listed(listing: str, finder: Finder) -> list[str]:
    images = []
    for number, line in read_lines(listing):
        found: Sequence[str] = ()
        for text in (line.replace("\\", "/"), line.split()[0].replace("\\", "/")):
            name = text.rpartition("/")[2]
            if found := finder.matches(name) or finder.matches(os.path.splitext(name)[0]):
                break
        if len(found) > 1:  # as much of the path as tells them apart
            paths = [path.replace(os.sep, "/") for path in found]
            shared = [max(shared_start(text[::-1], p[::-1]) for p in (path, path.rpartition(".")[0])) for path in paths]
            found = [path for path, length in zip(found, shared, strict=True) if length == max(shared)]
        if len(found) > 1:
            raise UserError(f"{listing}, line {number}: could mean {found[0]} or {found[1]}. Write its folder too.")
        if not found:
            raise missing_image(listing, number, line)
        images.append(found[0])
    return list(dict.fromkeys(images))
