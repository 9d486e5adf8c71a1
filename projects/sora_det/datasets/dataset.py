"""A data set as its makers ship it: the format, splits and classes all come from the files."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split, concatenate
from sora_det.datasets.image_checks import check_images
from sora_det.datasets.readers.folders import UNNAMED, is_inner_folder, split_word
from sora_det.datasets.readers.layout import Layout
from sora_det.datasets.readers.recognise import recognise

__all__ = ["Dataset", "check_images", "open_dataset"]

HELD_OUT_SHARE = 0.1
"""Of the training images, when the data has no validation split."""

_ORDER = ("train", "trainval", UNNAMED, "val", "test", "test-dev", "test-challenge")
_FOR_SCORING = _ORDER[3:]

logger = logging.getLogger("sora_det")


def open_dataset(path: str | Path) -> Dataset:
    """Recognise a data set by its root, one split's folder, its `data.yaml`, or an annotation file or folder."""
    path = os.path.abspath(os.path.expanduser(path))
    return Dataset(Path(path), recognise(path))


class Dataset:
    """The splits of a data set, each read when it is first asked for.

    Attributes:
        path: what was opened.
        root: that folder, or the folder of that file.
        format: "visdrone", "seadronessee", "dior", "coco", "yolo" or "voc".
        classes: the class names, the same in every split.
        split_names: the splits that the files define.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.root = path if path.is_dir() else path.parent
        self.format = layout.format
        self.classes = layout.classes
        self.split_names = (*(n for n in _ORDER if n in layout.splits), *sorted(set(layout.splits) - set(_ORDER)))
        self._readers = layout.splits
        self._splits: dict[str, Split] = {}

    def split(self, name: str | None = None, held_out: Sequence[str] | None = None) -> Split:
        """A split by name. By default the one to score: val, else test, else the only one.

        "trainval" joins train and val. "val", on data that has none, is what `for_training` holds out with seed 0.
        `held_out` identifies what some weights were validated on. If this data has it, that is the default, since
        the usual one might hold their training images.
        """
        if name is None:
            return (held_out and self._find(*held_out)) or self._default()
        found = self._resolve(name)
        if found is None and split_word(name) == "val":
            return self._divide(self.training_split(None), seed=0)[1]
        if found is None:
            raise UserError(f"{self.path}: has no split {name!r}. Choose from: {', '.join(self.split_names)}.")
        if found not in self._splits:
            read = self._readers.get(found)
            self._splits[found] = read() if read else self._trainval()
        return self._splits[found]

    def for_training(self, train: str | None = None, val: str | None = None, seed: int = 0) -> tuple[Split, Split]:
        """The splits to train on and to validate on, which share no file.

        The names are used if the data has such splits with labels. Without a validation split, a seeded tenth of
        the training images is held out; a test split is never used for that unless it is named.
        """
        training = self.training_split(train)
        validation = self._labelled(val, "val")
        if validation is None or validation is training or len(kept := _not_in(training, validation)) == 0:
            training, validation = self._divide(training, seed)
        elif len(kept) < len(training):
            logger.warning(
                "%d images of %s are also in %s, and are left out of training.",
                len(training) - len(kept),
                training.name,
                validation.name,
            )
            training = training.subset(kept)
        self._report_boxes(training)
        return training, validation

    def _resolve(self, name: str) -> str | None:
        if name in self._readers:
            return name
        word = split_word(name) if is_inner_folder(name) else name.lower()
        if word in self._readers or (word == "trainval" and {"train", "val"} <= set(self._readers)):
            return word
        return "test-dev" if word == "test" and "test-dev" in self._readers else None

    def _labelled(self, *names: str | None) -> Split | None:
        """The first of these splits that exists and has labels."""
        splits = (self.split(name) for name in names if name and self._resolve(name))
        return next((split for split in splits if split.labelled), None)

    def _default(self) -> Split:
        names = [name for name in _FOR_SCORING if name in self._readers]
        if names:
            return self._labelled(*names) or self.split(names[0])
        if len(self.split_names) > 1:
            raise UserError(f"{self.path}: has no val or test split. Choose one of: {', '.join(self.split_names)}.")
        return self.split(self.split_names[0])

    def _find(self, name: str, fingerprint: str) -> Split | None:
        """The split, or the held-out part of the training split, that has exactly these images."""
        if (whole := self._labelled(name)) and whole.identify()[1] == fingerprint:
            return whole
        if len([each for each in self.split_names if each in ("train", "val")]) < 2:
            with suppress(UserError):
                training = self.training_split(None)
                part = self._divide(training, seed=0, quiet=True)[1]
                if part.identify()[1] == fingerprint:
                    logger.info("Scoring the %d of %d images that training held out.", len(part), len(training))
                    return part
        return None

    def training_split(self, name: str | None) -> Split:
        """The whole split that training draws on, before any of it is held out."""
        if "train" in self._readers and not self._labelled(name, "train"):
            first = self.split("train").paths[0]
            raise UserError(f"{first}: no image of the train split has annotations. Check that they were unpacked.")
        others = [each for each in self.split_names if each not in _ORDER]
        split = self._labelled(name, *(each for each in _ORDER[:3] if each in self._readers))
        if split is None and len(others) > 1:
            raise UserError(
                f"{self.path}: it is unclear which of {', '.join(others)} to train on. "
                "Keep one annotation file for each of train, val and test in the folder."
            )
        if split is None and (split := self._labelled(*others, *_FOR_SCORING)) is None:
            raise UserError(f"{self.path}: has no labelled images. Give the folder that also holds the annotations.")
        return split

    def _trainval(self) -> Split:
        train, val = self.split("train"), self.split("val")
        return concatenate("trainval", [train.subset(_not_in(train, val)), val])

    def _divide(self, split: Split, seed: int, quiet: bool = False) -> tuple[Split, Split]:
        """Hold out images by a hash of their names, so that the choice survives moving the data or adding to it."""
        if len(split) < 2:
            raise UserError(f"{self.path}: has one labelled image. Add more: training needs some to validate on.")
        keys = [hashlib.sha256(os.fsencode(f"{seed}/{os.path.basename(path)}")).digest() for path in split.paths]
        order = np.array(sorted(range(len(split)), key=keys.__getitem__))
        with_objects = np.isin(order, split.owners[split.kinds == Kind.OBJECT])
        held = np.zeros(len(split), bool)
        # Images with and without objects are drawn apart, so that both parts have objects if two images do.
        groups = (order[with_objects], order[~with_objects]) if with_objects.sum() > 1 else (order[~with_objects],)
        for group in groups:
            held[group[: round(len(group) * HELD_OUT_SHARE)]] = True
        held[groups[0][0]] = True
        logger.log(
            logging.DEBUG if quiet else logging.WARNING,
            "%s has no separate validation split: %d of the %d images of %s are held out for it (seed %d).",
            *(self.path, held.sum(), len(split), split.name, seed),
        )
        train, val = split.subset(np.flatnonzero(~held)), split.subset(np.flatnonzero(held))
        return replace(train, name="train"), replace(val, name="val")

    def _report_boxes(self, split: Split) -> None:
        dropped, clipped = split.flaws()
        if np.count_nonzero(split.kinds == Kind.OBJECT) == dropped.sum():
            raise UserError(f"{self.path}: the {split.name} split has no objects to learn. Check its annotations.")
        for rows, what in ((dropped, "without area dropped"), (clipped, "clipped to the image's edge")):
            if rows.any():
                first = split.paths[split.owners[rows.argmax()]]
                logger.info("%s: boxes %s: %d (the first is in %s).", split.name, what, rows.sum(), first)


def _not_in(split: Split, other: Split) -> list[int]:
    """The indices of the images that `other` does not have, under any name or link."""
    taken = set(map(_identity, other.paths))
    return [index for index, path in enumerate(split.paths) if _identity(path) not in taken]


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path
