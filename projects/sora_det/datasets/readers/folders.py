"""Looking through a data set's folders as people leave them: in any letter case, nested, with archive litter.

Paths are strings here. With 100,000 files, building `Path` objects would take longer than reading the files.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from urllib.parse import unquote

from sora_det.common.errors import UserError
from sora_det.common.job_files import STATE_FOLDER, names_of_results
from sora_det.common.names import normalise_name
from sora_det.media.images import DRAWING_MARK, IMAGE_SUFFIXES
from sora_det.media.pixels import mosaic_members

IMAGE_TYPES = (*sorted(IMAGE_SUFFIXES), ".vrt")
MAX_DEPTH = 8
MAX_FOLDERS = 50_000
UNNAMED = "all"
"""The name of a split whose files do not say what it is for."""

IMAGE_FOLDER = re.compile(r"(image|img|jpe?g|photo|picture|frame|tile)s?(?![a-z])|^data$", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"annotation|label|^ann(s|files)?$|^xmls?$|^gt$|bounding boxes", re.IGNORECASE)

_LITTER = frozenset({"__MACOSX", "@eaDir", "lost+found"})
# Where detectors write results that look like labels; and what a job writes that keeps no list of its files.
_RUNS = frozenset({"runs", "work_dirs"})
_RESULTS = re.compile(
    r"yolo|visdrone|dota|cvat|labelstudio|earlier|(instances|summary)\.json|(predictions|zone_counts)\..*"
)
_INNER_NAMES = (
    *("images", "jpegimages", "labels", "labeltxt", "labelxml", "annotations", "annfiles"),
    *("horizontal bounding boxes", "imagesets", "main", "sequences"),
)
_SPLIT_WORDS = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:i|id|idate|idation)?|eval(?:uation)?|hold[-_]?out|(?<![^\\/])dev$)"
    r"|(?P<test_dev>test(?:set)?[-_ ]?dev)|(?P<test_challenge>test(?:set)?[-_ ]?challenge)|(?P<test>test(?:ing)?))"
    r"(?:set)?(?![a-z])"
)
# Words that say what kind of file a folder holds, and not whose.
_KIND_WORDS = re.compile(
    r"(horizontal|oriented) bounding boxes|jpe?g_?images|label(txt|xml)|instances|default"
    r"|(annotation|annfile|label|image|img|photo|picture|frame|tile)s?"
    r"|(?<![a-z])(anns?|xmls?|gt|jpe?gs?|txt|json|data|obj|coco|set|split)(?![a-z])"
)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_ADDRESS = re.compile(r"[^?]*\?(?:.*&)?d=([^&]*)|\w\w+://([^?]*)|(/data/upload/.*)")
_HASH_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)(?=.)")
"""Label Studio puts one before the name of each file that it takes in or exports."""


def split_word(text: str) -> str | None:
    """The split that a name or a path speaks of last: "val" for `images/Valid` or `instances_val2017`."""
    found = [match.lastgroup or "" for match in _SPLIT_WORDS.finditer(text.lower())]
    return found[-1].replace("_", "-") if found else None


def is_inner_folder(name: str) -> bool:
    """Whether a folder is named like a part of a data set, such as `val2017`, `labels` or `JPEGImages-test`."""
    rest = _SPLIT_WORDS.sub("", name.lower()).strip("-_ 0123456789")
    return rest in _INNER_NAMES or (not rest and split_word(name) is not None)


def own_words(path: str) -> tuple[str, ...]:
    """The words that set a path apart: the same for `images/day_2/valid` and `labels/Day2/val_labels`."""
    words = _WORD.findall(_KIND_WORDS.sub(" ", normalise_name(path)))
    return tuple(split_word(word) or word for word in words)


def is_plain_split(name: str) -> bool:
    """Whether a name speaks of a split and nothing else, as `obj_train_data` does and `train_station` does not."""
    return bool(split_word(name)) and all(map(str.isdigit, own_words(_SPLIT_WORDS.sub(" ", name.lower()))))


def without_split(name: str) -> str:
    return _SPLIT_WORDS.sub("", name.lower())


def local_name(name: str) -> str:
    """An image's name in an annotation file, as a path with slashes. Of an address only the path counts."""
    if "/" in name and (address := _ADDRESS.match(name)):
        name = unquote(next(filter(None, address.groups()), ""))
    return name.replace("\\", "/")


def stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rpartition(".")[0]


def stems(paths: Iterable[str]) -> list[str]:
    separator = os.sep
    return [path[path.rfind(separator) + 1 : path.rfind(".")] for path in paths]


def _is_file_or_broken(entry: os.DirEntry[str]) -> bool:
    """Pipes and devices are passed over. A broken link stays, to be reported."""
    return os.path.isfile(entry) or not os.path.exists(entry)


class Folder:
    """One folder's listing, sorted, without hidden files. A folder that is not there is empty.

    Results of earlier runs are kept apart, in `passed_over`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.prefix = os.path.join(path, "")
        self.folders: list[str] = []
        self._by_suffix: dict[str, list[str]] = {}
        self.passed_over: list[str] = []
        holds_results, drawn = os.path.isdir(self.prefix + STATE_FOLDER), f"{DRAWING_MARK}."
        results = names_of_results(path) if holds_results else set()
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." or name in _LITTER:
                        continue
                    # As data, the drawings of `predict` would train as background with their objects in them.
                    made = _RESULTS.fullmatch(name) if results is None else name in results and name != "classes.txt"
                    if name in _RUNS or drawn in name or made:
                        self.passed_over.append(entry.path)
                    elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # a loop of links would raise
                        self.folders.append(name)
                    elif entry.is_file(follow_symlinks=False) or _is_file_or_broken(entry):
                        self._by_suffix.setdefault(name[name.rfind(".") :].lower(), []).append(entry.path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            pass
        except OSError as error:
            raise UserError(f"{path}: cannot be listed ({error.strerror}). Check its permissions.") from error
        for names in (self.folders, self.passed_over, *self._by_suffix.values()):
            names.sort()

    def files(self, *suffixes: str) -> list[str]:
        """The paths of the files with these lower-case suffixes."""
        return sorted(chain.from_iterable(self._by_suffix.get(suffix, ()) for suffix in suffixes))

    @cached_property
    def images(self) -> list[str]:
        """Without a VRT that is made of rasters in or below the folder: they would count twice."""
        mosaics = self.files(".vrt")
        inside = os.path.join(os.path.realpath(self.path), "") if mosaics else ""
        others = [path for path in mosaics if not any(part.startswith(inside) for part in mosaic_members(path))]
        return sorted(self.files(*IMAGE_SUFFIXES) + others)

    @cached_property
    def targets(self) -> list[str]:
        """All that labels may be about: the images, and any VRT."""
        return self.files(*IMAGE_TYPES) if self.files(".vrt") else self.images

    @cached_property
    def image_finder(self) -> Finder:
        return Finder(self.targets)

    @cached_property
    def _folded_folders(self) -> dict[str, str]:
        return {normalise_name(name): name for name in self.folders} | {name: name for name in self.folders}

    def child(self, name: str) -> str | None:
        """The path of a folder in this one, whatever its letter case."""
        found = self._folded_folders.get(name) or self._folded_folders.get(normalise_name(name))
        return found and self.prefix + found


class Finder:
    """Finds a file by its name without the suffix: as spelt, else in any letter case, else as Label Studio has it."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._exact = self._group(stems(paths))

    @cached_property
    def _folded(self) -> Mapping[str, Sequence[str]]:
        return self._group(normalise_name(stem(path)) for path in self._paths)

    @cached_property
    def _uploaded(self) -> Mapping[str, Sequence[str]]:
        """Apart from the others, names with a hash: two files with different hashes are different files."""
        names = map(stem, self._paths)
        return self._group(
            "#" + _as_uploaded(n[h.end() :]) if (h := _HASH_PREFIX.match(n)) else _as_uploaded(n) for n in names
        )

    def _group(self, keys: Iterable[str]) -> Mapping[str, Sequence[str]]:
        keys = list(keys)
        if len(single := dict(zip(keys, zip(self._paths), strict=True))) == len(keys):
            return single
        groups: dict[str, list[str]] = {}
        for key, path in zip(keys, self._paths, strict=True):
            groups.setdefault(key, []).append(path)
        return groups

    def exact(self, names: Iterable[str]) -> list[str | None]:
        """For each name, the only file that is spelt so; else None, for `matches` to look into."""
        return [found[0] if found and len(found) == 1 else None for found in map(self._exact.get, names)]

    def matches(self, name: str) -> Sequence[str]:
        """All files that `name` may stand for."""
        if found := self._exact.get(name) or self._folded.get(normalise_name(name)):
            return found
        if hashed := _HASH_PREFIX.match(name):
            return self._uploaded.get(_as_uploaded(name[hashed.end() :]), ())
        return self._uploaded.get("#" + _as_uploaded(name), ())

    def find(self, name: str, suffix: str = "") -> str | None:
        """`suffix` decides between files that differ in nothing else."""
        found = self.matches(name)
        if len(found) > 1 and suffix:
            found = [path for path in found if path.lower().endswith(suffix.lower())] or found
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]}: both could be meant by {name!r}. Rename or remove one.")
        return found[0] if found else None


def bare_name(path: str) -> str:
    """What is left of a file's name in any of the spellings that `Finder` takes."""
    name = os.path.splitext(os.path.basename(path))[0]
    return _as_uploaded(name[hashed.end() :] if (hashed := _HASH_PREFIX.match(name)) else name)


def _as_uploaded(name: str) -> str:
    """Label Studio quotes names, or drops all but letters, digits and a few signs from them."""
    return re.sub(r"[^-\w.]", "", normalise_name(unquote(name)).replace(" ", "_"))


class Tree:
    """The folders at and around the path that a user gave, each listed once.

    With `parts_only`, the root was not the user's choice: only its folders named like a data set's parts are entered.
    """

    def __init__(self, root: str, file: str | None = None, *, parts_only: bool = False) -> None:
        self.root = root
        self.file = file
        self._parts_only = parts_only
        self._listings: dict[str, Folder] = {}
        self.too_deep: list[str] = []

    def at(self, path: str) -> Tree:
        """The tree of another folder or file, which shares the listings."""
        tree = Tree(path) if os.path.isdir(path) else Tree(os.path.dirname(path), path)
        tree._listings = self._listings
        return tree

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

    @cached_property
    def by_words(self) -> dict[tuple[str, ...], list[Folder]]:
        """The folders of images, by the sorted `own_words` of their paths."""
        groups: dict[tuple[str, ...], list[Folder]] = {}
        for folder in (folder for folder in self.folders if folder.targets):
            groups.setdefault(tuple(sorted(own_words(folder.path))), []).append(folder)
        return groups

    def files(self, folder: Folder, *suffixes: str) -> list[str]:
        """A folder's files; only the one that was given, if one was."""
        if self.file is None:
            return folder.files(*suffixes)
        return [self.file] if self.file.lower().endswith(suffixes) and folder.path == self.root else []

    def walk(self, top: str, enter: Callable[[str], object] = bool) -> Iterator[Folder]:
        """`top` and the folders below it whose names `enter` accepts, nearest first, following links."""
        queue: list[tuple[str, tuple[str, ...]]] = [(top, (os.path.realpath(top),))]
        for path, ancestors in queue:
            yield self[path]
            if len(ancestors) > MAX_DEPTH:
                self.too_deep += (self[path].prefix + name for name in self[path].folders if top == self.root)
                continue
            for name in filter(enter, self[path].folders):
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

    def holds(self, path: str) -> bool:
        return path == self.root or path.startswith(os.path.join(self.root, ""))
