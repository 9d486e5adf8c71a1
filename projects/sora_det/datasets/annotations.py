"""The one annotation model: every reader fills it, and training and scoring read nothing else."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.geometry.boxes import area, clip, expand_ranges

NO_CLASS = -1


def class_places(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """int64: where each name stands in `classes`, as spelt or else in any letter case; or `NO_CLASS`."""
    places = {normalise_name(name): place for place, name in enumerate(classes)} | {
        name: i for i, name in enumerate(classes)
    }
    return np.array([places.get(name, places.get(normalise_name(name), NO_CLASS)) for name in names], np.int64)


class Kind(IntEnum):
    """What a row stands for. Every kind but OBJECT is ignored in training; protocols differ in scoring them."""

    OBJECT = 0
    REGION = 1  # VisDrone's category 0 and SeaDronesSee's "ignored"; has no class
    FLAGGED = 2  # VisDrone's other rows of score 0, and its "others", which have no class
    CROWD = 3  # COCO's iscrowd
    DIFFICULT = 4  # VOC's difficult


@dataclass(frozen=True, eq=False)
class Split:
    """The I images of one split and their N annotation rows, in columns.

    Rows are kept as shipped, neither clipped nor filtered, because official scores count them so.
    `objects` and `ignored` give the cleaned boxes that training uses.

    Attributes:
        name: "train", "val", "test", "test-dev" and so on.
        format: "visdrone", "seadronessee", "dior", "coco", "yolo" or "voc".
        classes: class names, the same in every split of a data set.
        category_ids: each class's id in this split's own files, for result files.
        image_ids: the data set's id of each image, else its file's stem.
        paths: each image's file, which need not exist if only annotations were given.
        shapes: int64 `(I, 2)`, height and width of the upright image.
        offsets: int64 `(I + 1,)`; image i owns rows `offsets[i]:offsets[i + 1]`, in file order.
        boxes: float64 `(N, 4)`, xyxy, in pixels of the upright image.
        labels: int64 `(N,)`, indices into `classes`, or `NO_CLASS`.
        kinds: uint8 `(N,)`, values of `Kind`.
        areas: float64 `(N,)`, COCO's `area` where the file has it, else the box's.
        labelled: False for a split whose labels are withheld.
    """

    name: str
    format: str
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]
    image_ids: list[int | str]
    paths: list[str]
    shapes: np.ndarray
    offsets: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray
    areas: np.ndarray
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.paths)

    def identify(self) -> tuple[str, str]:
        """The name, and a fingerprint of the images' file names: enough to know the split again after it has moved."""
        names = sorted(os.fsencode(os.path.basename(path)) for path in self.paths)
        return self.name, hashlib.sha256(b"/".join(names)).hexdigest()[:16]

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's objects, clipped, without those of no area: float32 `(N, 4)` boxes and int64 labels."""
        return self._clean(index, objects=True)

    def ignored(self, index: int) -> np.ndarray:
        """float32 `(M, 4)`: where one image says nothing about background."""
        return self._clean(index, objects=False)[0]

    @property
    def owners(self) -> np.ndarray:
        """int64 `(N,)`: the image of each row."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def clipped_boxes(self) -> np.ndarray:
        """float64 `(N, 4)`: every row, cut to its image."""
        return np.clip(self.boxes, 0, np.repeat(self.shapes[:, [1, 0, 1, 0]], np.diff(self.offsets), axis=0))

    def flaws(self) -> tuple[np.ndarray, np.ndarray]:
        """Two `(N,)` masks: the objects that `objects` drops, and those that it clips by more than rounding."""
        boxes, is_object = self.clipped_boxes(), self.kinds == Kind.OBJECT
        dropped = is_object & (area(boxes.astype(np.float32)) <= 0)
        return dropped, is_object & ~dropped & (np.abs(boxes - self.boxes) > 0.1).any(axis=1)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Split:
        """The images at `indices`, in that order; or those that a mask marks."""
        picked = np.arange(len(self))[np.asarray(indices) if len(indices) else slice(0)]
        counts = np.diff(self.offsets)[picked]
        owners, places = expand_ranges(counts)
        rows = self.offsets[picked][owners] + places
        return replace(
            self,
            image_ids=[self.image_ids[index] for index in picked.tolist()],
            paths=[self.paths[index] for index in picked.tolist()],
            shapes=self.shapes[picked],
            offsets=offsets_of(counts),
            boxes=self.boxes[rows],
            labels=self.labels[rows],
            kinds=self.kinds[rows],
            areas=self.areas[rows],
        )

    def with_classes(self, names: Sequence[str], *, allow_extra: bool = False) -> Split:
        """The same rows, labelled by their place in `names`. Classes are matched by name, ignoring letter case.

        With `allow_extra`, `names` may hold classes that this split lacks. They get category ids that are free.
        """
        names = tuple(names)
        if names == self.classes:
            return self
        places = {normalise_name(name): place for place, name in enumerate(names)}
        ids = dict(zip(map(normalise_name, self.classes), self.category_ids, strict=True))
        if len(places) < len(names):
            raise UserError(f"The classes {', '.join(names)} hold one name twice. List each class once.")
        unknown = [name for name in names if normalise_name(name) not in ids]
        missing = [name for name in self.classes if normalise_name(name) not in places]
        if missing or (unknown and not allow_extra):
            raise UserError(
                f"The classes asked for differ from those of the data's {self.name} split. "
                f"Unknown to the data: {', '.join(unknown) or 'none'}. "
                f"In the data, but missing from the list: {', '.join(missing) or 'none'}. "
                "Correct the names, or use weights trained on these classes."
            )
        ids.update(
            {normalise_name(name): free for free, name in enumerate(unknown, max(self.category_ids, default=0) + 1)}
        )
        lookup = np.array([*(places[normalise_name(name)] for name in self.classes), NO_CLASS], np.int64)
        return replace(
            self, classes=names, category_ids=tuple(map(ids.__getitem__, places)), labels=lookup[self.labels]
        )

    def _clean(self, index: int, *, objects: bool) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(self.offsets[index], self.offsets[index + 1])
        height, width = self.shapes[index]
        boxes = clip(self.boxes[rows], width, height).astype(np.float32)
        keep = ((self.kinds[rows] == Kind.OBJECT) == objects) & (area(boxes) > 0)
        return boxes[keep], self.labels[rows][keep]


def offsets_of(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """`Split.offsets` for images with these numbers of rows."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def concatenate(name: str, parts: Sequence[Split]) -> Split:
    """One split from several that have the same classes."""
    return replace(
        parts[0],
        name=name,
        image_ids=[image_id for part in parts for image_id in part.image_ids],
        paths=[path for part in parts for path in part.paths],
        offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        labelled=all(part.labelled for part in parts),
        shapes=np.concatenate([part.shapes for part in parts]),
        boxes=np.concatenate([part.boxes for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        kinds=np.concatenate([part.kinds for part in parts]),
        areas=np.concatenate([part.areas for part in parts]),
    )
