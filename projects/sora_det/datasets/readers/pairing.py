"""Pairing annotation files that are named like their images with those images."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import cached_property

from sora_det.common.errors import UserError
from sora_det.datasets.readers.folders import (
    IMAGE_FOLDER,
    IMAGE_TYPES,
    LABEL_FOLDER,
    Finder,
    Folder,
    Tree,
    is_inner_folder,
    own_words,
    split_word,
    stem,
    stems,
)
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.source import LabelSource


class Pairing:
    """Finds the images of label folders among `folders`, or beside the labels.

    With `chosen`, the user named the labels, and only images in `folders` are theirs.
    """

    def __init__(self, tree: Tree, folders: Sequence[Folder], *, chosen: bool = False) -> None:
        self._tree = tree
        self._folders = [folder for folder in folders if folder.targets]
        self._allowed = {folder.path for folder in self._folders} if chosen else None

    def by_place(self, path: str, files: list[str]) -> list[str | None]:
        """Each file's image, from the likeliest place that has any: namesakes elsewhere are other photos."""
        images: list[str | None] = [None] * len(files)
        for candidates in self._places(path):
            folders = [f for f in candidates if f.targets and (self._allowed is None or f.path in self._allowed)]
            if folders and any(images := _match(files, folders)):
                if not all(images) and (pool := self._pool(path)):
                    rest = iter(_match([f for f, image in zip(files, images, strict=True) if not image], pool))
                    images = [image or next(rest) for image in images]
                break
        return images

    def by_name(self, sources: Sequence[LabelSource], ledger: Ledger) -> None:
        """Pair the folders of labels that no place suits with the folders of images that have no labels yet."""
        orphans = [source for source in sources if source.format.per_image and not source.found]
        taken = {folder for source in sources if source.found for folder in source.by_folder()} if orphans else ()
        free = [folder for folder in self._folders if folder.path not in taken] if orphans else []
        finder = Finder([image for folder in free for image in folder.targets])
        for source in orphans:
            own = own_words(source.path)
            word = split_word(source.path[len(self._tree.root) :])
            holders = {os.path.dirname(image) for file in source.files for image in _matches(finder, file)}
            likeness = {
                path: _likeness(own, own_words(path))
                for path in sorted(holders)
                if word is None or split_word(path[len(self._tree.root) :]) in (None, word)
            }
            if not likeness:
                continue
            best = [self._tree[path] for path in likeness if likeness[path] == max(likeness.values())]
            names = self._tree.below_root(source.path)
            if self._allowed is None and not any(LABEL_FOLDER.search(n) or n.startswith("obj_") for n in names):
                if (split_word(best[0].path[len(self._tree.root) :]) or "").startswith("test"):
                    continue  # results for a test server
                raise UserError(
                    f"{source.path}: holds {source.format.title} labels for the images in {best[0].path}, but is not "
                    "named as a folder of labels. Rename it to `labels`, or give it with --labels; if it holds "
                    "something else, move it away."
                )
            source.images, source.found = _match(source.files, best), True
            if self._allowed is None:
                ledger.notes.say("pairing", f"The labels in {source.path} go with {best[0].path}, by their names.")

    def _places(self, path: str) -> Iterator[list[Folder]]:
        tree, words = self._tree, own_words(path)
        yield [tree[path]]
        twins = tree.twins(path, LABEL_FOLDER, IMAGE_FOLDER)
        yield from ([twin] for twin in twins if own_words(twin.path) == words)
        if os.path.basename(path).lower() == "labels":
            yield [tree[os.path.dirname(path)]]
        yield self._alike.get(words, [])
        yield [twin for twin in twins if _is_plain(twin.path, path)]
        yield list(dict.fromkeys([*twins, *self._pool(path)]))

    @cached_property
    def _alike(self) -> dict[tuple[str, ...], list[Folder]]:
        """Folders of images by the words of their paths. Those among the labels hold masks or previews."""
        alike: dict[tuple[str, ...], list[Folder]] = {}
        for folder in self._folders:
            if not any(name.lower() == "labels" for name in self._tree.below_root(folder.path)):
                alike.setdefault(own_words(folder.path), []).append(folder)
        return alike

    def _pool(self, path: str) -> list[Folder]:
        """For one flat folder of labels, such as VOC's `Annotations`: all folders of images beside it."""
        base = self._tree[base_of(path)]
        if base.path == path:
            return []
        tops = [base.prefix + name for name in base.folders if IMAGE_FOLDER.search(name)]
        folders = [folder for top in tops for folder in self._tree.walk(top) if folder.targets] or [base]
        return [folder for folder in folders if self._allowed is None or folder.path in self._allowed]


def base_of(labels: str) -> str:
    """The folder that holds `Annotations` or the like; `labels` itself if its name says whose they are."""
    while LABEL_FOLDER.search(name := os.path.basename(labels)) and not own_words(name):
        labels = os.path.dirname(labels)
    return labels


def settle(tree: Tree, source: LabelSource, ledger: Ledger) -> None:
    """Deal with the files that have no image: a format in pixels can be scored without it, and is kept."""
    owners: dict[str | None, str] = dict(zip(source.images, source.files, strict=True))
    lost = [index for index, image in enumerate(source.images) if not image] if None in owners else []
    if len(owners) - bool(lost) < len(source.files) - len(lost):
        image, file = next((i, f) for i, f in zip(source.images, source.files, strict=True) if i and owners[i] != f)
        raise UserError(f"{image}: both {file} and {owners[image]} annotate it. Remove one of them.")
    source.strays = [source.files[index] for index in lost]
    if source.format.numbered:
        message = "Label files without an image of their name"
        ledger.leave("unused_labels", message, source.strays)
        return
    found = next(filter(None, source.images), None)
    expected = os.path.dirname(found) if found else os.path.join(base_of(source.path), "images")
    images = list(source.images)
    for index in lost:
        file = source.files[index]
        if not found or source.format.claim(tree, tree[source.path], [file]):
            images[index] = os.path.join(expected, f"{stem(file)}.jpg")
    source.images = images


def same_file(paths: Sequence[str]) -> bool:
    """Whether files in different folders look like copies of one."""
    try:
        return len({os.path.getsize(path) for path in paths}) == 1 < len(set(map(os.path.dirname, paths)))
    except OSError:
        return False


def _match(files: list[str], folders: Sequence[Folder]) -> list[str | None]:
    finder = folders[0].image_finder if len(folders) == 1 else Finder([i for each in folders for i in each.targets])
    images = finder.exact(stems(files))
    for index in [index for index, image in enumerate(images) if not image]:
        found = _matches(finder, file := files[index])
        if len(found) > 1 and not same_file(found):
            apart = os.path.dirname(found[0]) != os.path.dirname(found[1])
            fix = (
                "Give the images' folder with --data and the labels with --labels" if apart else "Rename or remove one"
            )
            raise UserError(f"{found[0]} and {found[1]}: both could be the image of {file}. {fix}.")
        images[index] = found[0] if found else None
    return images


def _matches(finder: Finder, file: str) -> Sequence[str]:
    if found := finder.matches(name := stem(file)):
        return found
    name, suffix = os.path.splitext(name)  # as in a.jpg.txt
    found = finder.matches(name) if suffix.lower() in IMAGE_TYPES else ()
    return [path for path in found if path.lower().endswith(suffix.lower())]


def _is_plain(twin: str, labels: str) -> bool:
    """Whether the name in which a twin differs from the labels' path is a usual one."""
    return all(is_inner_folder(a) for a, b in zip(twin.split(os.sep), labels.split(os.sep), strict=False) if a != b)


def _likeness(one: Sequence[str], other: Sequence[str]) -> tuple[int, int]:
    return shared_start(one[::-1], other[::-1]), shared_start(one, other)


def shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """How many words or letters two sequences start with alike."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
