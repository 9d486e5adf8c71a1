"""YOLO's `data.yaml`. It is read as plain data: its `download` entry holds code, which is never run."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES, MAX_YAML_BYTES
from sora_det.common.reading import read_file
from sora_det.datasets.readers.folders import IMAGE_TYPES, Folder, Tree, split_word
from sora_det.datasets.readers.layout import distinct_classes
from sora_det.datasets.readers.text import missing_image, read_lines, read_text

_CLASS_KEY = re.compile(rb"""(^|[{,\r\xbf])[ \t]*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_SPLIT_KEY = re.compile(rb"""(^|[{,\r\xbf])[ \t]*["']?(train|val|valid|test)["']?\s*:""", re.MULTILINE)


@dataclass(frozen=True)
class Description:
    """A `data.yaml`: `splits` holds each split's folders and image lists as they are written."""

    path: str
    classes: tuple[str, ...]
    root: str
    splits: dict[str, list[str]]
    keypoints: bool
    _images: dict[str, list[str]] = field(default_factory=dict, repr=False)

    def place(self, tree: Tree, entry: str) -> str | None:
        """Where a folder or list is. `path` often names the author's disk, so the file's own folder is tried too."""
        here = os.path.dirname(self.path)
        entry = entry.replace("\\", "/")
        roots = [os.path.join(here, os.path.expanduser(self.root.replace("\\", "/"))), here]
        for root in map(os.path.abspath, roots):
            # Roboflow writes ../train/images for a folder beside the file; a neighbour's must not be taken for it.
            for relative in (entry.removeprefix("../"), entry):
                if found := _find(tree, root, os.path.expanduser(relative)):
                    return found
        parts = entry.rstrip("/").split("/")
        tails = ("/".join(parts[start:]) for start in range(1, len(parts)))
        return next(
            filter(None, (_find(tree, here, tail) for tail in tails if split_word(tail) == split_word(entry))), None
        )

    def present(self, tree: Tree) -> list[str]:
        """The splits' names. Exports name a test folder even when they hold none."""
        absent = len(self.splits) > 1 and not any(self.place(tree, entry) for entry in self.splits.get("test", ()))
        return [name for name in self.splits if name != "test" or not absent]

    def lists(self, tree: Tree) -> list[str]:
        """The files that it names."""
        places = (self.place(tree, entry) for entries in self.splits.values() for entry in entries)
        return [place for place in places if place and place.lower().endswith(".txt")]

    def images(self, tree: Tree, name: str) -> list[str]:
        """The paths of a split's images."""
        if name in self._images:
            return self._images[name]
        paths: list[str] = []
        for entry in self.splits[name]:
            place = self.place(tree, entry)
            if place is None:
                raise UserError(
                    f"{self.path}: the {name} images, {entry!r}, were not found. Correct or remove that entry."
                )
            if os.path.isdir(place):
                paths += (path for folder in tree.walk(place) for path in folder.images)
            elif place.lower().endswith(IMAGE_TYPES):
                paths.append(place)
            else:
                paths += self._listed(tree, place)
        if not paths:
            raise UserError(f"{self.path}: the {name} split holds no images. Correct its path.")
        return self._images.setdefault(name, sorted(dict.fromkeys(paths)))

    def _listed(self, tree: Tree, listing: str) -> list[str]:
        paths = []
        folders: dict[str, str | None] = {}
        for number, line in read_lines(listing):
            head, _, name = line.replace("\\", "/").rpartition("/")
            if head not in folders:
                folders[head] = _find(tree, os.path.dirname(listing), head) or self.place(tree, head)
            folder = folders[head]
            path = folder and tree[folder].image_finder.find(*os.path.splitext(name))
            if not path:
                raise missing_image(listing, number, line)
            paths.append(path)
        return paths


def description_files(folder: Folder) -> list[str]:
    """The YAML files in a folder that describe a data set; only `data.yaml` if that is one of them."""
    found = []
    for path in folder.files(".yaml", ".yml"):
        if os.path.basename(path).lower() in ("data.yaml", "data.yml", "dataset.yaml"):
            return [path]
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_YAML_BYTES:
            data = read_file(path, MAX_YAML_BYTES)
            if _CLASS_KEY.search(data) and _SPLIT_KEY.search(data):
                found.append(path)
    return found


def read_description(path: str) -> Description:
    import yaml

    text = read_text(path, MAX_YAML_BYTES)
    try:  # the base loader builds nothing but text, so a class called `no` or `007` keeps its name
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{line}: is not valid YAML ({getattr(error, 'problem', error)}). Correct it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: is not a YOLO data file. It needs `train`, `val` and `names`.")
    content = {key.lower(): value for key, value in content.items() if value not in ("", "null", "~", "None", [])}
    splits = {}
    for key in ("train", "val", "valid", "validate", "validation", "eval", "test"):
        if key in content:
            splits[split_word(key) or key] = _paths(path, key, content[key])
    root = _paths(path, "path", content.get("path", ""))[0]
    return Description(path, _classes(path, content), root, splits, "kpt_shape" in content)


def _classes(path: str, content: dict[str, object]) -> tuple[str, ...]:
    names, count = content.get("names"), content.get("nc")
    if count is not None and not (isinstance(count, str) and count.isdecimal() and len(count) < 9):
        raise UserError(f"{path}: `nc` is not a number of classes. Correct or remove it.")
    if isinstance(names, dict):
        numbers = [str(number) for number in range(len(names))]
        if set(names) != set(numbers):
            raise UserError(f"{path}: `names` must be numbered from 0 without gaps. Correct the numbers.")
        names = [names[number] for number in numbers]
    if names is None and count is not None:
        names = [str(number) for number in range(min(int(count), MAX_CLASSES + 1))]
    if not names or not isinstance(names, list):
        raise UserError(f"{path}: lists no classes. Add them as `names: [car, boat]`.")
    classes = distinct_classes(_texts(path, "names", names), path)
    if count is not None and int(count) != len(classes):
        raise UserError(f"{path}: `nc` is {count}, but `names` lists {len(classes)} classes. Correct one of them.")
    return classes


def _paths(path: str, key: str, value: object) -> list[str]:
    """Each once: by aliases, a small file can name a folder many thousand times."""
    entries = list(dict.fromkeys(_texts(path, key, value)))
    if any(re.search("[\0\ud800-\udfff]", entry) for entry in entries):
        raise UserError(f"{path}: `{key}` holds an escape that no path can have. Put it in single quotes.")
    return entries


def _texts(path: str, key: str, value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise UserError(f"{path}: `{key}` should be text or a list of texts. Correct it.")
    return list(map(str, values))


def _find(tree: Tree, root: str, relative: str) -> str | None:
    path = os.path.abspath(os.path.join(root, relative))
    return (
        path if os.path.exists(path) else None if os.path.isabs(relative) else tree.descend(root, relative.split("/"))
    )
