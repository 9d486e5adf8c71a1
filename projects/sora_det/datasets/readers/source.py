"""How a format is described, and a place where its annotations were found."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from sora_det.common.errors import UserError
from sora_det.datasets.readers.folders import LABEL_FOLDER, Folder, Tree, split_word, stems
from sora_det.datasets.readers.table import LabelTable

_FEW_FILES, _SAMPLE = 100, 20


class UnreadFormat(UserError):
    """A file in a format that is known but not read. It is passed over if there are other annotations."""


@dataclass(frozen=True)
class ClassList:
    """The names in the file `path`. `keypoints` tells that YOLO rows go on after the box."""

    path: str
    names: tuple[str, ...]
    keypoints: bool = False


@dataclass(frozen=True, eq=False)
class Format:
    """All that is particular to one annotation format.

    Attributes:
        name: for `Split.format` and `--label-format`.
        suffix: of its files.
        claim: which of a folder's files with that suffix are of this format, judged without parsing them.
        read: the table of some files; of one, unless `per_image`.
        per_image: whether each image has a file of its own, named like it.
        numbered: whether rows give a class's number, for a class list to name, in fractions of the image.
        points: whether boxes of no size are points.
        edition: the name and the classes of the benchmark that a source belongs to, if any.
        frames: for a video's file, the folders that its frames may be in.
        where: the line of a file's nth row, as text to follow the file's name.
    """

    name: str
    title: str
    suffix: str
    claim: Callable[[Tree, Folder, list[str]], list[str]]
    read: Callable[[list[str], ClassList | None], LabelTable]
    per_image: bool = False
    numbered: bool = False
    points: bool = False
    edition: Callable[[LabelSource], tuple[str, tuple[str, ...]] | None] = lambda source: None
    frames: Callable[[Tree, str], list[str | None]] = lambda tree, path: []
    where: Callable[[str, int], str] = lambda file, row: ""


@dataclass(eq=False)
class LabelSource:
    """A folder with a file for each image, or one file for many images.

    Attributes:
        images: the image of each file or record; None for those that are not used.
        found: whether any of those images exists.
        table: the one file's records.
        strays: the files for which no image was found.
        background: further images, known to hold no objects.
    """

    format: Format
    path: str
    files: list[str]
    images: list[str | None] = field(default_factory=list)
    found: bool = False
    table: LabelTable | None = None
    strays: list[str] = field(default_factory=list)
    background: list[str] = field(default_factory=list)
    class_list: ClassList | None = None
    _folders: tuple[object, dict[str, list[int]]] = field(default=(None, {}), repr=False)

    @property
    def folder(self) -> str:
        return self.path if self.format.per_image else os.path.dirname(self.path)

    def by_folder(self) -> dict[str, list[int]]:
        """The records that are used, by their image's folder."""
        if self._folders[0] is not self.images:  # which is replaced, never changed in place
            records: dict[str, list[int]] = defaultdict(list)
            for index, image in enumerate(self.images):
                if image:
                    records[image.rpartition(os.sep)[0]].append(index)
            self._folders = self.images, dict(records)
        return self._folders[1]


def each_file(test: Callable[[str], object]) -> Callable[[Tree, Folder, list[str]], list[str]]:
    """A `Format.claim` that tests files singly. Of very many, only likely names are tried unless a sample passes."""

    def claim(tree: Tree, folder: Folder, files: list[str]) -> list[str]:
        if len(files) > _FEW_FILES and not any(map(test, sample(files))):
            named = zip(files, stems(files), strict=True)
            files = [file for file, name in named if not name[-5:].isdigit() and _is_likely(name)][:_FEW_FILES]
        return list(filter(test, files))

    return claim


def whole_folder(test: Callable[[str], object]) -> Callable[[Tree, Folder, list[str]], list[str]]:
    """A `Format.claim` for all files if one of a sample passes, so that a damaged one is reported."""
    return lambda tree, folder, files: files if any(map(test, sample(files))) else []


def sample(files: list[str]) -> list[str]:
    return files[:: len(files) // _SAMPLE + 1]


def _is_likely(name: str) -> bool:
    return bool(LABEL_FOLDER.search(name) or "instances" in name or split_word(name))
