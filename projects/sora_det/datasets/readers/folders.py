"""Looking through a data set's folders as people leave them: in any letter case, nested, with archive litter.

Paths are strings here. With 100,000 files, building `Path` objects would take longer than reading the files.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.media.images import DRAWING_MARK, IMAGE_SUFFIXES

MAX_DEPTH = 8
MAX_FOLDERS = 50_000
UNNAMED = "all"
"""The name of a split whose files do not say what it is for."""

IMAGE_FOLDER = re.compile(r"(image|img|jpe?g|photo|picture|frame|tile)s?(?![a-z])|^data$", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"annotation|label|^anns?$|^xmls?$|^gt$|bounding boxes", re.IGNORECASE)

# What archives and disks add, and where detectors write results that look like labels.
_PASSED_OVER = frozenset({"__MACOSX", "@eaDir", "lost+found", "runs", "work_dirs"})
_INNER_NAMES = ("images", "jpegimages", "labels", "annotations", "horizontal bounding boxes", "imagesets", "main")
_SPLIT_WORDS = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)"
    r"|(?P<test_dev>test(?:set)?[-_ ]?dev)|(?P<test_challenge>test(?:set)?[-_ ]?challenge)|(?P<test>test(?:ing)?))"
    r"(?:set)?(?![a-z])"
)


def split_word(text: str) -> str | None:
    """The split that a name or a path speaks of last: "val" for `images/Valid` or `instances_val2017`."""
    found = [match.lastgroup or "" for match in _SPLIT_WORDS.finditer(text.lower())]
    return found[-1].replace("_", "-") if found else None


def is_inner_folder(name: str) -> bool:
    """Whether a folder is named like a part of a data set, such as `val2017`, `labels` or `JPEGImages-test`."""
    rest = _SPLIT_WORDS.sub("", name.lower()).strip("-_ 0123456789")
    return rest in _INNER_NAMES or (not rest and split_word(name) is not None)


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def _is_file_or_broken(entry: os.DirEntry[str]) -> bool:
    """Pipes and devices are passed over. A broken link stays, to be reported."""
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry)


class Folder:
    """One folder's listing, sorted, without hidden files. A folder that is not there is empty."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.prefix = os.path.join(path, "")
        self.folders: list[str] = []
        self._by_suffix: dict[str, list[str]] = {}
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or name in _PASSED_OVER:
                        continue
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # a loop of links would raise
                        self.folders.append(name)
                    elif _is_file_or_broken(entry):
                        self._by_suffix.setdefault(name[name.rfind(".") :].lower(), []).append(entry.path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            pass
        except OSError as error:
            raise UserError(f"{path}: cannot be listed ({error.strerror}). Check its permissions.") from error
        for names in (self.folders, *self._by_suffix.values()):
            names.sort()

    def files(self, *suffixes: str) -> list[str]:
        """The paths of the files with these lower-case suffixes."""
        return sorted(chain.from_iterable(self._by_suffix.get(suffix, ()) for suffix in suffixes))

    @cached_property
    def images(self) -> list[str]:
        """Without the drawings of `predict`, which would train as background with their objects in them."""
        drawing = f"{DRAWING_MARK}.jpg"
        return [path for path in self.files(*IMAGE_SUFFIXES) if not path.endswith(drawing)]

    @cached_property
    def image_finder(self) -> Finder:
        return Finder(self.images)

    @cached_property
    def _folded_folders(self) -> dict[str, str]:
        return {normalise_name(name): name for name in self.folders} | {name: name for name in self.folders}

    def child(self, name: str) -> str | None:
        """The path of a folder in this one, whatever its letter case."""
        found = self._folded_folders.get(name) or self._folded_folders.get(normalise_name(name))
        return found and self.prefix + found


class Finder:
    """Finds a file by its name without the suffix: as spelt if there is one, else in any letter case."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._exact = self._group(map(stem, paths))

    @cached_property
    def _folded(self) -> dict[str, list[str]]:
        return self._group(normalise_name(stem(path)) for path in self._paths)

    def _group(self, keys: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for key, path in zip(keys, self._paths, strict=True):
            groups.setdefault(key, []).append(path)
        return groups

    def find(self, name: str, suffix: str = "") -> str | None:
        """`suffix` decides between files that differ in nothing else."""
        found = self._exact.get(name) or self._folded.get(normalise_name(name))
        if found is None:
            return None
        if len(found) > 1 and suffix:
            found = [path for path in found if path.lower().endswith(suffix.lower())] or found
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]}: both could be meant by {name!r}. Rename or remove one.")
        return found[0]


class Tree:
    """The folders at and around the path that a user gave, each listed once.

    With `parts_only`, the root was not the user's choice: only its folders named like a data set's parts are entered.
    """

    def __init__(self, root: str, file: str | None = None, *, parts_only: bool = False) -> None:
        self.root = root
        self.file = file
        self._parts_only = parts_only
        self._listings: dict[str, Folder] = {}

    def __getitem__(self, path: str) -> Folder:
        if path not in self._listings:
            self._listings[path] = Folder(path)
        return self._listings[path]

    @cached_property
    def folders(self) -> list[Folder]:
        """Every folder under the root; only the root if one file was given."""
        top = self[self.root]
        if self._parts_only:
            return [
                top,
                *(each for name in filter(is_inner_folder, top.folders) for each in self.walk(top.prefix + name)),
            ]
        return [top] if self.file else list(self.walk(self.root))

    def files(self, folder: Folder, *suffixes: str) -> list[str]:
        """A folder's files; only the one that was given, if one was."""
        paths = folder.files(*suffixes)
        return paths if self.file is None else [path for path in paths if path == self.file]

    def walk(self, top: str, enter: Callable[[str], object] = bool) -> Iterator[Folder]:
        """`top` and the folders below it whose names `enter` accepts, nearest first, following links."""
        queue: list[tuple[str, tuple[str, ...]]] = [(top, (os.path.realpath(top),))]
        for path, ancestors in queue:
            yield self[path]
            for name in filter(enter, self[path].folders if len(ancestors) <= MAX_DEPTH else ()):
                child = os.path.join(path, name)
                real = os.path.realpath(child) if os.path.islink(child) else os.path.join(ancestors[-1], name)
                if real not in ancestors:
                    queue.append((child, (*ancestors, real)))
            if len(queue) > MAX_FOLDERS:
                raise UserError(f"{top}: holds over {MAX_FOLDERS:,} folders. Give the data set's own folder.")

    def descend(self, top: str, names: Iterable[str]) -> str | None:
        """The folder `top/names...`, whatever its letter case."""
        path: str | None = top
        for name in names:
            if path is not None and name not in ("", "."):
                path = os.path.dirname(path) if name == ".." else self[path].child(name)
        return path

    def twins(self, path: str, own: re.Pattern[str], other: re.Pattern[str]) -> list[Folder]:
        """The folders that mirror `path`, such as `images/train` for `labels/train`, the likeliest first."""
        below: list[str] = []
        for _ in range(MAX_DEPTH):
            path, name = os.path.split(path)
            if own.search(name):
                word = split_word(name)
                siblings = [each for each in self[path].folders if each != name and other.search(each)]
                siblings = [each for each in siblings if word is None or split_word(each) in (None, word)]
                siblings.sort(key=lambda each: (split_word(each) != word, not is_inner_folder(each), len(each)))
                found = [self.descend(path, [sibling, *below]) for sibling in siblings]
                if any(found):
                    return [self[twin] for twin in found if twin]
            below.insert(0, name)
        return []

    def below_root(self, path: str) -> list[str]:
        """The names of the folders from the root, which is left out, down to `path`."""
        return [name for name in path[len(self.root) :].split(os.sep) if name]

    def without_copies(self, paths: Sequence[str]) -> list[str]:
        """Of annotation folders for the same images, such as `labels` and `labels_old`, the plainly named one."""
        groups: dict[tuple[str | None, ...], list[str]] = {}
        for path in paths:
            key = tuple(split_word(name) if LABEL_FOLDER.search(name) else name for name in self.below_root(path))
            groups.setdefault(key, []).append(path)
        kept = []
        for group in groups.values():
            plain = [p for p in group if all(map(is_inner_folder, filter(LABEL_FOLDER.search, self.below_root(p))))]
            if len(group) > 1 and len(plain) != 1:
                raise UserError(f"{group[0]} and {group[1]}: both hold annotations. Give the one to use.")
            kept += plain or group
        return kept

    def split_name(self, path: str, *, alone: bool) -> str:
        """The split that a file or folder belongs to. The root's own name counts only if there is no other split."""
        name = split_word(path[len(self.root) :])
        if name is None and alone:
            parent, last = os.path.split(self.root)
            name = split_word(last) or (split_word(os.path.basename(parent)) if is_inner_folder(last) else None)
        return name or UNNAMED

    def by_split(self, folders: Sequence[Folder]) -> dict[str, list[Folder]]:
        groups: dict[str, list[Folder]] = {}
        alone = not any(split_word(folder.path[len(self.root) :]) for folder in folders)
        for folder in folders:
            groups.setdefault(self.split_name(folder.path, alone=alone), []).append(folder)
        return groups
