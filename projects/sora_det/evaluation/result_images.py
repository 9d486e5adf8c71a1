"""Finding the image of a split that a result means, by whichever name or number its tool gave it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import Split
from sora_det.datasets.readers.folders import UNNAMED, is_inner_folder, split_word
from sora_det.datasets.readers.layout import warn_about

ABSENT = -1
"""Stands for an image that is not in the split."""


class _Index:
    """A split's images by the names that a result file may know them by."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.ids = {str(image_id): image for image, image_id in enumerate(split.image_ids)}

    @cached_property
    def stems(self) -> dict[str, list[int]]:
        stems = defaultdict(list)
        for image, path in enumerate(self.split.paths):
            stems[_stem_key(Path(path).stem)].append(image)
        return stems

    def by_stem(self, stem: str, file_name: str = "", image_id: object = None) -> int:
        """Where the stem fits several images, the rest of the file's name decides, and then the id."""
        images = self.stems.get(_stem_key(stem), [])
        for fits in (
            lambda image: Path(self.split.paths[image]).stem == stem,
            lambda image: Path(self.split.paths[image]).as_posix().endswith(f"/{file_name}"),
            lambda image: image == self.ids.get(str(image_id)),
        ):
            if len(images) > 1:
                images = list(filter(fits, images)) or images
        if len(images) > 1:
            first, second = (self.split.paths[image] for image in images[:2])
            raise UserError(
                f"The results for {file_name or stem!r} fit both {first} and {second}. "
                "Give them as COCO JSON, with the image's folder in `file_name`."
            )
        return images[0] if images else ABSENT


def _stem_key(stem: str) -> str:
    """Tools that make a number of a stem lose its leading zeros."""
    return normalise_name(stem).lstrip("0") if stem.isdecimal() else normalise_name(stem)


def find_images(path: Path, split: Split, keys: list[tuple[int | str | None, str | None]]) -> np.ndarray:
    """The image of each (image_id, file_name). Bare ids are either all the data set's own or all stems."""
    index, images = _Index(split), dict.fromkeys(keys, ABSENT)
    bare = [image_id for image_id, file_name in images if not file_name]
    if None in bare:
        raise UserError(f"{path}: a detection has neither `image_id` nor `file_name`. Add one of them.")
    own_ids = all(str(image_id) in index.ids for image_id in bare)
    for image_id, file_name in images:
        if file_name:
            name = PurePosixPath(file_name.replace("\\", "/"))
            image = index.by_stem(name.stem, str(name).lstrip("/"), image_id)
            if image != ABSENT and _of_another_split(name, split.name, split.paths[image]):
                image = ABSENT
        elif own_ids or (isinstance(image_id, str) and not image_id.isdecimal() and image_id in index.ids):
            image = index.ids[str(image_id)]
        elif (image := index.by_stem(str(image_id))) == ABSENT:
            image = index.by_stem(PurePosixPath(str(image_id)).stem)
        # A name that is not there is just another image, but a number that is not there puts all numbers in doubt.
        if image == ABSENT and not file_name and str(image_id).isdecimal():
            stray = next(each for each in bare if str(each) not in index.ids)
            raise UserError(
                f"{path}: the image_id {stray!r} is not in the split {split.name!r}, whose first is "
                f"{split.image_ids[0]!r}. Choose the right split with --split, add `file_name` to the results, or "
                "give as the data the COCO annotation file that they were made for."
            )
        images[image_id, file_name] = image
    namesakes = _namesakes(path, split, {(name, image) for (_, name), image in images.items() if name})
    images |= {key: ABSENT for key, image in images.items() if (key[1], image) in namesakes}
    strays = [str(name or image_id) for (image_id, name), image in images.items() if image == ABSENT]
    _report_strays(path, split, strays, len(images))
    return np.array([images[key] for key in keys], np.int64)


def find_stems(source: Path, split: Split, stems: Sequence[str]) -> np.ndarray:
    """The image of each stem, with or without a suffix. Where the data's stems repeat, its ids stand for them."""
    index = _Index(split)

    def find(stem: str) -> int:
        if stem in index.ids and isinstance(split.image_ids[index.ids[stem]], str):
            return index.ids[stem]
        name = PurePosixPath(stem)
        image = index.by_stem(name.name)
        return image if image != ABSENT else index.by_stem(name.stem, stem)

    images = [find(stem) for stem in stems]
    by_image = {image: stem for stem, image in zip(stems, images, strict=True)}
    for stem, image in zip(stems, images, strict=True):
        if image != ABSENT and stem.rpartition("/")[0] != by_image[image].rpartition("/")[0]:
            raise UserError(
                f"{source}: the results for {stem!r} and {by_image[image]!r} both fit {split.paths[image]}. "
                "Keep only those of this data's images."
            )
    _report_strays(source, split, [s for s, image in zip(stems, images, strict=True) if image == ABSENT], len(stems))
    return np.array(images, np.int64)


def images_by_stem(split: Split, keys: list[tuple[int | str | None, str | None]]) -> np.ndarray | None:
    """The image of each key if all are bare ids and each is the stem of exactly one image; else None."""
    stems, images = _Index(split).stems, {}
    for key in set(keys):
        fitting = stems.get(_stem_key(str(key[0])), [])
        if key[1] or len(fitting) != 1:
            return None
        images[key] = fitting[0]
    return np.array([images[key] for key in keys], np.int64)


def _of_another_split(name: PurePosixPath, split: str, path: str) -> bool:
    """Splits often number their images alike, so `train/1.jpg` is not `val/1.jpg`."""
    word = split_word("/".join(filter(is_inner_folder, name.parts[-3:-1])))
    return split != UNNAMED and word not in (None, split, split_word(str(Path(path).parent)))


def _namesakes(path: Path, split: Split, claims: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """Where several file names lead to one image by their stems, those that its path does not end with."""
    rivals = defaultdict(list)
    for name, image in sorted(claims):
        rivals[image].append(name)
    namesakes = set()
    for image, names in rivals.items():
        if image != ABSENT and len(names) > 1:
            own = normalise_name(f"/{Path(split.paths[image]).as_posix()}")
            others = [
                name for name in names if not own.endswith("/" + normalise_name(name).replace("\\", "/").lstrip("./"))
            ]
            if others == names:
                raise UserError(
                    f"{path}: the results for {names[0]!r} and {names[1]!r} both fit {split.paths[image]}. "
                    "Keep only those of this data's images."
                )
            namesakes |= {(name, image) for name in others}
    return namesakes


def _report_strays(source: Path, split: Split, strays: Sequence[str], total: int) -> None:
    if strays and len(strays) == total:
        raise UserError(
            f"{source}: has results for {strays[0]!r} but for no image of the split {split.name!r}, such as "
            f"{Path(split.paths[0]).name!r}. Choose the right data, or the right split with --split."
        )
    warn_about(strays, f"not in the split {split.name!r}, so the results are left out")


def pair_files(source: Path, names: Iterable[str], split: Split) -> dict[int, str]:
    """The text file of each image that has one."""
    files: dict[int, str] = {}
    index, strays = _Index(split), []
    for name in sorted(names):
        file = PurePosixPath(name.replace("\\", "/"))
        if file.suffix.lower() != ".txt" or file.name.startswith("._"):
            continue
        if (image := index.by_stem(file.stem)) == ABSENT:
            strays.append(file.name)
        elif image in files:
            raise UserError(f"{source}: {files[image]} and {name} are for the same image. Give one set of results.")
        else:
            files[image] = name
    if not files and not strays:
        raise UserError(f"{source}: holds no results. Give a COCO results file, or DOTA's or VisDrone's text files.")
    _report_strays(source, split, strays, len(files) + len(strays))
    warn_about([path for n, path in enumerate(split.paths) if n not in files], "no result file, so nothing detected")
    return files
