"""Finding the list that names a folder's classes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES
from sora_det.common.names import normalise_name
from sora_det.datasets.readers.folders import LABEL_FOLDER, Tree, is_inner_folder
from sora_det.datasets.readers.layout import distinct_classes
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.source import ClassList, LabelSource
from sora_det.datasets.readers.text import class_list_files, read_lines
from sora_det.datasets.readers.yolo_yaml import Description, description_files, read_description


def class_names(folder: str | Path) -> tuple[str, ...]:
    """The names that YOLO labels in `folder` or its `labels` are numbered by; none if nothing lists them."""
    tree = Tree(os.path.abspath(folder))
    found = ClassLists(tree).nearest(tree[tree.root].child("labels") or tree.root, yaml=True)
    return found.names if found else ()


class ClassLists:
    """The class lists and `data.yaml` files of a tree, each read once."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._plain: dict[str, ClassList | None] = {}
        self._descriptions: dict[str, Description | None] = {}

    def assign(self, sources: Sequence[LabelSource], described: Description | None, ledger: Ledger) -> None:
        """Give each source the nearest list. `described` is the `data.yaml` at the root, which governs all."""
        for source in sources:
            if source.format.per_image:
                places = [source.folder, *[os.path.dirname(image) for image in source.images[:1] if image]]
                found = (self.nearest(place, yaml=source.format.numbered and not described) for place in places)
                source.class_list = next(filter(None, found), None)
                ledger.use([source.class_list.path] if source.class_list else [])
        numbered = [source for source in sources if source.format.numbered]
        if described:
            self._obey(numbered, described, ledger)
        nameless = [source for source in numbered if not source.class_list]
        if nameless and (named := next((s for s in sources if s.class_list or not s.format.numbered), None)):
            raise UserError(
                f"{nameless[0].path}: nothing names the class numbers of its labels, though {named.path} has names. "
                "List them in a classes.txt beside the labels, or choose one of the two with --labels."
            )

    def nearest(self, folder: str, *, yaml: bool) -> ClassList | None:
        """The first list at or above a folder. With `yaml`, a `data.yaml` counts, and wins within its folder."""
        for place in self._upwards(folder):
            plain = self.plain(place)
            if yaml and (description := self.description(place)):
                own = _list_of(description)
                if plain and _reordered(plain, own):
                    raise _conflict(plain, own)
                return own
            if plain:
                return plain
        return None

    def nearest_description(self, folder: str) -> Description | None:
        return next(filter(None, map(self.description, self._upwards(folder))), None)

    def plain(self, place: str) -> ClassList | None:
        if place not in self._plain:
            paths = class_list_files(self._tree[place])
            lists = [ClassList(path, distinct_classes(_names_in(path), path)) for path in paths]
            lists.sort(key=lambda each: (os.path.basename(each.path).lower() != "classes.txt", -len(each.names)))
            if other := next((each for each in lists[1:] if not _agree(lists[0], each)), None):
                raise _conflict(lists[0], other)
            self._plain[place] = lists[0] if lists else None
        return self._plain[place]

    def description(self, place: str) -> Description | None:
        if place not in self._descriptions:
            files = description_files(self._tree[place])
            self._descriptions[place] = read_description(files[0]) if files else None
        return self._descriptions[place]

    def _obey(self, sources: Sequence[LabelSource], described: Description, ledger: Ledger) -> None:
        """A `data.yaml` may rename the classes of the lists below it, but they must all number them alike."""
        own = _list_of(described)
        lists: list[ClassList] = []
        for source in sources:
            nearer = self.nearest_description(source.folder)
            lists += filter(None, [source.class_list, _list_of(nearer) if nearer and nearer.path != own.path else None])
            grown = (
                source.class_list and _agree(source.class_list, own) and len(source.class_list.names) > len(own.names)
            )
            source.class_list = source.class_list if grown else own
        for each in lists:
            if _reordered(each, own):
                raise _conflict(each, own)
            if not _agree(each, lists[0]):
                raise _conflict(each, lists[0])
        if renamed := next((each for each in lists if not _agree(each, own)), None):
            ledger.notes.say("classes", f"The classes are named as in {own.path}, not as in {renamed.path}.")

    def _upwards(self, folder: str) -> Iterator[str]:
        """Up to the root, and past it while the folders are named as parts of a data set."""
        place = folder
        while True:
            yield place
            parent, name = os.path.split(place)
            inner = is_inner_folder(name) or (place == folder and LABEL_FOLDER.search(name))
            below_labels = is_inner_folder(os.path.basename(parent))
            if parent == place or not (inner or below_labels or (self._tree.holds(place) and place != self._tree.root)):
                return
            place = parent


def _names_in(path: str) -> list[str]:
    """Its lines, without their numbers if they are written as `0 car` or `0: car`."""
    lines = [line for _, line in read_lines(path)]
    names = [re.sub(rf"^{number}\s*[\s:,]\s*", "", line) for number, line in enumerate(lines[:MAX_CLASSES])]
    return names if len(lines) <= MAX_CLASSES and all(map(str.__ne__, names, lines)) else lines


def _list_of(description: Description) -> ClassList:
    return ClassList(description.path, description.classes, description.keypoints)


def _agree(one: ClassList, other: ClassList) -> bool:
    """Whether one list is the other, or the start of it."""
    return all(normalise_name(a) == normalise_name(b) for a, b in zip(one.names, other.names, strict=False))


def _reordered(one: ClassList, other: ClassList) -> bool:
    places = {normalise_name(name): place for place, name in enumerate(one.names)}
    return any(places.get(normalise_name(name), place) != place for place, name in enumerate(other.names))


def _conflict(one: ClassList, other: ClassList) -> UserError:
    return UserError(
        f"{one.path} and {other.path}: number the classes differently. Remove the one that the labels do not follow; "
        "if each has labels of its own, give their folders with one --data each."
    )
