"""Finding the images that one annotation file lists by name, or by their place in a video."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from sora_det.common.errors import UserError
from sora_det.common.files import common_folder
from sora_det.datasets.readers.folders import (
    IMAGE_FOLDER,
    IMAGE_TYPES,
    LABEL_FOLDER,
    Folder,
    Tree,
    bare_name,
    is_inner_folder,
    local_name,
    own_words,
    split_word,
    stem,
)
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.pairing import same_file
from sora_det.datasets.readers.source import LabelSource
from sora_det.datasets.readers.table import TableHeader

_POOLS = {"train": "trainval", "val": "trainval", "test-dev": "test", "test-challenge": "test"}
_SAMPLE = 50
_FRAME_NUMBER = re.compile(r"(frame|img|image)?[-_]?(\d{1,9})", re.IGNORECASE)
_GIVE_BOTH = "Give the images' folder with --data and this file with --labels, or name the file like that folder."


def find_images(tree: Tree, source: LabelSource, header: TableHeader, ledger: Ledger, *, chosen: bool) -> None:
    """Fill in `source.images`. With `chosen`, the user named the file, and only images in `tree` are its own."""
    if header.frames is not None:
        _find_frames(tree, source, header.frames, header.length, ledger, chosen)
        return
    names = list(map(local_name, header.images))
    lookup = _Lookup(tree, names, absolute=not chosen)
    # The plain cases come first, so that thousands of files do not each search thousands of folders.
    alike = tree.by_words.get(tuple(sorted(own_words(source.path.rpartition(".")[0]))), [])
    for place in [
        *[each.path for each in alike if len(alike) == 1],
        *[source.folder] * (len(names) == 1 and not chosen),
    ]:
        if not any("/" in name for name in names) and all(found := lookup.all_in(place)):
            source.images, source.found = found, True
            return
    folders = _candidates(tree, source.path, chosen)
    best, others = _best_folder(source.path, folders, lookup, names[:: len(names) // _SAMPLE + 1])
    found = lookup.all_in(best)
    if any(found) and not chosen:
        _refuse_anothers(tree, source.path, best)
    if not all(found):
        _fill_from(tree, others, names, found, lookup)
    source.found = any(found)
    source.images = [image or os.path.join(best, name) for image, name in zip(found, names, strict=True)]


class _Lookup:
    """Finds a name below a folder. Of a path from another disk, as much of the end is used as exists."""

    def __init__(self, tree: Tree, names: Sequence[str], *, absolute: bool) -> None:
        self._tree, self._names, self._absolute = tree, names, absolute
        self._places: dict[tuple[str, str], list[tuple[Folder, int]]] = {}

    @cached_property
    def _repeats(self) -> Counter[str]:
        return Counter(name.rpartition("/")[2] for name in set(self._names))

    def all_in(self, folder: str) -> list[str | None]:
        """Most names are simply those of a folder's files."""
        prefix, files = self._tree[folder].prefix, set(self._tree[folder].targets)
        return [path if (path := prefix + name) in files else self.find(folder, name)[0] for name in self._names]

    def find(self, folder: str, name: str) -> tuple[str | None, int]:
        """The path, and how many of the name's folders it has."""
        head, _, last = name.rpartition("/")
        if head and self._absolute and os.path.isabs(name) and os.path.isfile(name):
            return os.path.normpath(name), name.count("/")
        if (folder, head) not in self._places:
            parts = head.split("/")[-16:] if head else []
            tails = [(self._tree.descend(folder, parts[n:]), len(parts) - n) for n in range(len(parts) + 1)]
            self._places[folder, head] = [(self._tree[place], depth) for place, depth in tails if place]
        key, dot, suffix = last.rpartition(".")
        for place, depth in self._places[folder, head]:
            if place.targets and (depth or not head or self._repeats[last] == 1):
                found = place.image_finder.find(key, dot + suffix) if dot else None
                if not found and (dot + suffix).lower() not in IMAGE_TYPES:
                    found = place.image_finder.find(last)
                if found:
                    return found, depth
        return None, 0


def _may_hold_images(name: str) -> bool:
    return bool(is_inner_folder(name) or IMAGE_FOLDER.fullmatch(name))


def _candidates(tree: Tree, path: str, chosen: bool) -> dict[str, bool]:
    """The folders to search, and whether each is named for the file's own split."""
    here = os.path.dirname(path)
    tops = [here, os.path.dirname(here)] if LABEL_FOLDER.search(os.path.basename(here)) else [here]
    word = split_word(stem(path)) or next(filter(None, (split_word(os.path.basename(top)) for top in tops)), None)
    folders = [] if chosen else [each.path for top in tops for each in tree.walk(top, _may_hold_images)]
    folders += [folder.path for folder in tree.folders]
    folders += [tree[each].prefix + name for each in folders if each not in tops[1:] for name in tree[each].folders]
    # Splits often number their images alike, so another split's folder is never searched.
    words = {}
    for each in dict.fromkeys(folders):
        below = each[len(tree.root if chosen else common_folder([each, here])) :].split(os.sep)
        words[each] = split_word("/".join(filter(is_inner_folder, below)))
    allowed = {each: own for each, own in words.items() if word is None or own in (None, word, _POOLS.get(word))}
    return {each: word is not None and own == word for each, own in allowed.items()}


def _best_folder(path: str, folders: dict[str, bool], lookup: _Lookup, sample: list[str]) -> tuple[str, list[str]]:
    """The folder that the names are relative to; and others to look in, unless the file's name points to it."""
    found = {folder: [lookup.find(folder, name) for name in sample] for folder in folders}
    hits = {folder: sum(bool(image) for image, _ in each) for folder, each in found.items()}
    most, said = max(hits.values()), Counter(own_words(path.rpartition(".")[0]))
    if not most:
        return max(
            folders, key=lambda folder: (folders[folder], IMAGE_FOLDER.search(os.path.basename(folder)) is not None)
        ), []

    def rank(folder: str) -> tuple[int, bool, int, bool]:
        """By the folders in the names, the split, the words that it shares with the file's path, and nearness."""
        words = Counter(own_words(folder))
        shared = words.total() if words <= said else -1
        return max(depth for _, depth in found[folder]), folders[folder], shared, folder == os.path.dirname(path)

    ranks = {folder: rank(folder) for folder in folders if 2 * hits[folder] >= most}
    tied = sorted((folder for folder in ranks if ranks[folder] == max(ranks.values())), key=lambda f: -hits[f])
    best = tied[0]
    for other in tied[1:]:
        if hits[best] < len(sample) or hits[other] == len(sample):
            pairs = ((one, two) for (one, _), (two, _) in zip(found[best], found[other], strict=True) if one and two)
            if clash := next((pair for pair in pairs if pair[0] != pair[1] and not same_file(pair)), None):
                raise UserError(f"{path}: could be about {clash[0]} or about {clash[1]}. {_GIVE_BOTH}")
    named = ranks[best][2] > len(own_words(common_folder([best, path])))
    return best, [] if named else [folder for folder in folders if folder != best]


def _refuse_anothers(tree: Tree, path: str, folder: str) -> None:
    """`day2.json` must not take the photos in `day1`, which `day1.json` beside it is named for."""
    words, (here, suffix) = sorted(own_words(folder)), (os.path.dirname(path), os.path.splitext(path)[1])
    if not Counter(words) <= Counter(own_words(path)) and not split_word(os.path.basename(folder)):
        for other in tree[here].files(suffix.lower())[:1000]:
            if sorted(own_words(other.rpartition(".")[0])) == words:
                raise UserError(f"{path}: names images like those in {folder}, which go with {other}. {_GIVE_BOTH}")


def _fill_from(tree: Tree, others: list[str], names: list[str], found: list[str | None], lookup: _Lookup) -> None:
    """Look for the missing images in the other folders, but not in one with namesakes of those found."""
    taken = {bare_name(image) for image in found if image}
    missing: dict[str, list[int]] = {}
    for index in (index for index, image in enumerate(found) if not image):
        missing.setdefault(bare_name(names[index]), []).append(index)
    for folder in others:
        own = set(map(bare_name, tree[folder].images))
        if own.isdisjoint(taken):
            for index in (index for name in own & missing.keys() for index in missing[name]):
                if found[index]:
                    raise UserError(
                        f"{found[index]} and {folder}: both could be meant by {names[index]!r}. {_GIVE_BOTH}"
                    )
                found[index] = lookup.find(folder, names[index])[0]


def _find_frames(
    tree: Tree, source: LabelSource, frames: list[int], length: int | None, ledger: Ledger, chosen: bool
) -> None:
    name = stem(source.path)
    inside = [tree.descend(tree.root, place) for place in ([name], ["sequences", name], [], ["images"], ["img1"])]
    places = inside if chosen else source.format.frames(tree, source.path)
    folder = next((tree[place] for place in places if place and tree[place].images), None)
    if folder is None:
        raise UserError(
            f"{source.path}: labels a video's frames in {source.format.title} format, and they were not found. Export "
            "it with its images, or extract them with `ffmpeg -i VIDEO -start_number 0 images/frame_%06d.png`."
        )
    numbered = _by_frame(folder.images, length)
    source.images, source.found = [numbered.pop(frame, None) for frame in frames], True
    source.background = list(numbered.values())
    if lost := source.images.count(None):
        ledger.notes.add("unused_rows", "Labelled frames that have no image", [source.path], count=lost)


def _by_frame(images: list[str], length: int | None) -> dict[int, str]:
    """Images by their frame, from 0: by the numbers in their names, so that some may be missing, else in order."""
    names = [_FRAME_NUMBER.fullmatch(stem(image)) for image in images]
    numbers = [int(name[2]) for name in names if name]
    if len(images) == length or len(set(numbers)) < len(images):
        in_order = sorted(zip(numbers, images, strict=True)) if len(numbers) == len(images) else enumerate(images)
        return dict(enumerate(image for _, image in in_order))
    from_zero = 0 in numbers or (stem(images[0]).startswith("frame_") and length is not None)
    return {number - (not from_zero): image for number, image in zip(numbers, images, strict=True)}
