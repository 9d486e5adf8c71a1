"""A data set as its makers ship it: the format, splits and classes all come from the files."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split, concatenate, joined_classes
from sora_det.datasets.holdout import cut_in_two, hold_out, hold_out_singly
from sora_det.datasets.identity import same_bytes, was_trained_on
from sora_det.datasets.image_checks import check_images
from sora_det.datasets.notes import Note
from sora_det.datasets.options import DataOptions
from sora_det.datasets.readers.folders import UNNAMED, is_inner_folder, split_word
from sora_det.datasets.readers.layout import Layout
from sora_det.datasets.readers.recognise import recognise

__all__ = ["DataOptions", "Dataset", "check_images", "keep_open", "open_dataset"]

_ORDER = ("train", "trainval", UNNAMED, "val", "test", "test-dev", "test-challenge")
_FOR_SCORING = _ORDER[3:]
_OPENED: ContextVar[dict[object, Dataset] | None] = ContextVar("opened", default=None)

logger = logging.getLogger("sora_det")


def open_dataset(
    path: str | Path | Sequence[str | Path], options: DataOptions | Mapping[str, Any] | None = None
) -> Dataset:
    """Recognise a data set by its root, one split's folder, its `data.yaml`, or an annotation file or folder.

    Several paths make one data set, whose classes are joined by name.
    """
    chosen = DataOptions.of(options)
    given = [path] if isinstance(path, str | os.PathLike) else path
    paths = dict.fromkeys(os.path.abspath(os.path.expanduser(each)) for each in given)
    if not paths:
        raise UserError("No data set was given. Name one with --data.")
    opened, key = _OPENED.get(), (*paths, chosen)
    if opened is None:
        opened = {}
    if key not in opened:
        members = [Dataset(Path(each), recognise(each, chosen), chosen) for each in paths]
        opened[key] = members[0] if len(members) == 1 else JoinedDataset(members)
    return opened[key]


@contextmanager
def keep_open() -> Iterator[None]:
    """Within this, `open_dataset` reads each data set once, however many loaders name it."""
    token = _OPENED.set({})
    try:
        yield
    finally:
        _OPENED.reset(token)


class Dataset:
    """The splits of a data set, each read when it is first asked for.

    Attributes:
        path: what was opened; the first, if there are several `paths`.
        root: that folder, or the folder of that file.
        format: as in `Split`.
        classes: the class names, the same in every split.
        split_names: the splits that the files define.
    """

    def __init__(self, path: Path, layout: Layout, options: DataOptions) -> None:
        self.path, self.paths, self.options = path, [path], options
        self.root = path if path.is_dir() else path.parent
        self.format = layout.format
        self.classes = layout.classes
        self.split_names = (*(n for n in _ORDER if n in layout.splits), *sorted(set(layout.splits) - set(_ORDER)))
        self._readers = layout.splits
        self._splits: dict[str, Split] = {}
        self._pairs: dict[tuple[str | None, str | None, int], tuple[Split, Split]] = {}
        self._notes = layout.notes
        self._held_out = ""

    def notes(self) -> list[Note]:
        """Which files are not used and why, and the choices that were made; for the splits read so far, which rows."""
        notes = self._notes()
        if "train" in self._readers and self.format != "gis":
            for name in (name for name in self.split_names if name not in _ORDER or name == UNNAMED):
                split = self.split(name)
                why = "Labelled images in no named split" if name == UNNAMED else "Images of a second file for a split"
                fix = "Move them into train or val" if name == UNNAMED else "Rename or remove one of the two files"
                message = f"{why}, which training leaves out. {fix}"
                notes += [Note("unused_split", (name,), len(split), message, (split.paths[0],))]
        return notes

    def report(self) -> None:
        """Log the `notes`, one line each. Unless only splits for scoring have been read, those for training are."""
        if not self._splits or set(self._splits) - set(_FOR_SCORING):
            self._labelled(*_ORDER[:3])
            self._labelled("val")
        for note in self.notes():
            logger.log(logging.WARNING if note.problem else logging.INFO, "%s", note.line())

    def training_plan(self) -> str:
        """What `for_training` would do by default, in a sentence."""
        try:
            training, validation = self._pair(None, None, seed=0, quiet=True)
        except UserError as error:
            return f"This cannot be trained on. {error}"
        how = f", held out {self._held_out}" if self._held_out else ""
        return f"Images to train on: {len(training):,}. To validate on: {len(validation):,}{how}."

    def for_scoring(
        self, name: str | None = None, held_out: Sequence[str] | None = None, trained_on: Sequence[str | None] = ()
    ) -> Split:
        """`split`, without the images that any of the records `trained_on` holds, unless their split is named."""
        split = self.split(name, held_out)
        trained = np.any([np.zeros(len(split), bool), *(was_trained_on(split, each) for each in trained_on)], axis=0)
        if not trained.any():
            return split
        found = f"{trained.sum():,} of the {len(split):,} images of {split.name}"
        as_validated = trained.all() and held_out and split.identify()[1] == held_out[1]  # a val of copies
        if (name and self._resolve(name)) or as_validated:
            logger.warning("The weights were trained on %s, which flatters the scores.", found)
            return split
        if trained.all():
            raise UserError(
                f"{self.path}: the weights were trained on all images of {split.name}. Give other data, or score "
                f"these all the same with --split {split.name if self._resolve(split.name) else self.split_names[0]}."
            )
        logger.warning("The weights were trained on %s. Only the others are scored.", found)
        return split.subset(~trained)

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
            return self._pair(None, None, seed=0)[1]
        if found is None:
            raise UserError(f"{self.path}: has no split {name!r}. Choose from: {', '.join(self.split_names)}.")
        if found not in self._splits:
            read = self._readers.get(found)
            self._splits[found] = read() if read else self._trainval()
        return self._splits[found]

    def for_training(self, train: str | None = None, val: str | None = None, seed: int = 0) -> tuple[Split, Split]:
        """The splits to train on and to validate on, which share no file.

        The names are used if the data has such splits with labels. Without a validation split, or for "trainval",
        a seeded tenth of the training images is held out. A test split is never validated on, under any name.
        """
        if (train, val, seed) not in self._pairs:
            training, validation = self._pair(train, val, seed)
            training = _without_copies(training, validation)
            self._report_boxes(training)
            self._pairs[train, val, seed] = training, validation
        return self._pairs[train, val, seed]

    def _pair(self, train: str | None, val: str | None, seed: int, quiet: bool = False) -> tuple[Split, Split]:
        training = self.training_split(train)
        if val and (split_word(val) or "").startswith("test"):
            logger.warning("Choosing the best weights on %s would flatter their score, so it is not validated on.", val)
            val = None
        validation = self._labelled(val, "val" if training.name != "trainval" or train is None else None)
        if validation and (test := self._labelled_test(validation)):
            level = logging.DEBUG if quiet else logging.WARNING
            logger.log(level, "%s has the images of %s, and so is not validated on.", validation.name, test.name)
            training, validation = training.subset(_not_in(training, test) or range(len(training))), None
        if validation is None or validation is training or len(kept := _not_in(training, validation)) == 0:
            training, validation = self._divide(training, seed, quiet)
        elif len(kept) < len(training):
            logger.warning(
                "%d images of %s are also in %s, and are left out of training.",
                len(training) - len(kept),
                training.name,
                validation.name,
            )
            training = training.subset(kept)
        if validation.geometry != training.geometry:
            if (validation.kinds == Kind.OBJECT).any():
                raise _mixed_geometry([training, validation])
            validation = replace(validation, geometry=training.geometry)
        return training, validation

    def _labelled_test(self, split: Split) -> Split | None:
        """The test split, if most of `split`'s images are its."""
        with suppress(UserError):
            if (test := self._labelled("test")) and 2 * len(_not_in(split, test)) < len(split):
                return test
        return None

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
        with suppress(UserError):
            for part in self._draws():
                if part.identify()[1] == fingerprint:
                    logger.info("Scoring the %d images that training held out.", len(part))
                    return part
        return None

    def _draws(self) -> Iterator[Split]:
        """What training may have held out of this data."""
        yield self._pair(None, None, seed=0, quiet=True)[1]
        if self._resolve("trainval"):
            yield self._pair("trainval", None, seed=0, quiet=True)[1]
        if len(training := self.training_split(None)) > 1:
            yield replace(training.subset(hold_out_singly(training, 0)), name="val")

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
                "They list the same images: choose one with --labels."
            )
        if split is None and (split := self._labelled(*others, *_FOR_SCORING)) is None:
            raise UserError(f"{self.path}: has no labelled images. Give the folder that also holds the annotations.")
        return split

    def _trainval(self) -> Split:
        train, val = self.split("train"), self.split("val")
        return concatenate("trainval", [train.subset(_not_in(train, val)), val])

    def _divide(self, split: Split, seed: int, quiet: bool = False) -> tuple[Split, Split]:
        if len(split) > 1:
            held, self._held_out = hold_out(split, seed)
            train, val = split.subset(~held), split.subset(held)
            what = f"{len(val)} of the {len(split)} images of {split.name} are"
        elif parts := cut_in_two(split):
            (train, val), what, self._held_out = parts, "a part of its one image is", "as a strip along one edge"
        else:
            raise UserError(f"{self.path}: has one labelled image. Add more: training needs some to validate on.")
        level = logging.DEBUG if quiet else logging.WARNING
        logger.log(
            level, "%s has no separate validation split: %s held out for it, %s.", self.path, what, self._held_out
        )
        return replace(train, name="train"), replace(val, name="val")

    def _report_boxes(self, split: Split) -> None:
        dropped, clipped = split.flaws()
        if np.count_nonzero(split.kinds == Kind.OBJECT) == dropped.sum():
            raise UserError(f"{self.path}: the {split.name} split has no objects to learn. Check its annotations.")
        for rows, what in ((dropped, "without area dropped"), (clipped, "clipped to the image's edge")):
            if rows.any():
                first = split.paths[split.owners[rows.argmax()]]
                logger.info("%s: boxes %s: %d (the first is in %s).", split.name, what, rows.sum(), first)


class JoinedDataset(Dataset):
    """Several data sets as one. `Split.known` marks the classes that each image's own set labels."""

    def __init__(self, members: Sequence[Dataset]) -> None:
        self._members = members
        classes = joined_classes([member.classes for member in members])
        names = dict.fromkeys(name for member in members for name in member.split_names)
        formats = {member.format for member in members}
        splits = {name: partial(self._joined_split, name) for name in names}
        layout = Layout(formats.pop() if len(formats) == 1 else "mixed", classes, dict(splits))
        super().__init__(members[0].path, layout, members[0].options)
        self.paths = [member.path for member in members]

    def notes(self) -> list[Note]:
        return [note for member in self._members for note in member.notes()]

    def report(self) -> None:
        for member in self._members:
            member.report()

    def training_split(self, name: str | None) -> Split:
        return self._join("train", [member.training_split(name) for member in self._trainers()])

    def _pair(self, train: str | None, val: str | None, seed: int, quiet: bool = False) -> tuple[Split, Split]:
        """Each set validates on its own val or holds some out, unless a set was given only to validate on."""
        trainers = self._trainers()
        given = [split for each in self._members if each not in trainers and (split := each._labelled("val"))]
        pairs = [
            (each.training_split(train), None)
            if given and not each._labelled("val")
            else each._pair(train, val, seed, quiet)
            for each in trainers
        ]
        training = self._join("train", [pair[0] for pair in pairs])
        validation = self._join("val", [*(pair[1] for pair in pairs if pair[1]), *given])
        return training.subset(_not_in(training, validation)), validation

    def _default(self) -> Split:
        if len(self._trainers()) < len(self._members):  # some were given only to be scored
            return super()._default()
        return self._join("val", [member._default() for member in self._members])

    def _trainers(self) -> Sequence[Dataset]:
        return [each for each in self._members if set(each.split_names) - set(_FOR_SCORING)] or self._members

    def _joined_split(self, name: str) -> Split:
        return self._join(name, [member.split(name) for member in self._members if name in member.split_names])

    def _join(self, name: str, parts: Sequence[Split]) -> Split:
        parts = [part for part in parts if part.labelled] or parts
        if len({part.geometry for part in parts}) > 1:
            raise _mixed_geometry(parts)
        return concatenate(name, [part.among(self.classes) for part in parts])


def _mixed_geometry(splits: Sequence[Split]) -> UserError:
    point, box = (next(each.paths[0] for each in splits if each.geometry == kind) for kind in ("point", "box"))
    return UserError(f"{point} is labelled with points, and {box} with boxes. Give data of one kind.")


def _without_copies(training: Split, validation: Split) -> Split:
    """Leaves out copies of validation images, unless most of those have one: then that is what the user wants."""
    if training.windows is not None or validation.windows is not None:
        return training
    count = len(training)
    groups = [group for group in same_bytes([*training.paths, *validation.paths]) if group[0] < count <= group[-1]]
    copies = [index for group in groups for index in group if index < count]
    if not copies:
        return training
    first = training.paths[copies[0]]
    if 2 * (sum(map(len, groups)) - len(copies)) > len(validation) or 2 * len(copies) > count:
        logger.warning("Validation images have copies in training, such as %s, which flatters the scores.", first)
        return training
    logger.warning("%d copies of validation images, such as %s, are left out of training.", len(copies), first)
    return training.subset(np.delete(np.arange(count), copies))


def _not_in(split: Split, other: Split) -> list[int]:
    """The indices of the images that `other` does not have, under any name or link."""
    taken = {(_identity(path), other.window(index)) for index, path in enumerate(other.paths)}
    return [index for index, path in enumerate(split.paths) if (_identity(path), split.window(index)) not in taken]


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path
