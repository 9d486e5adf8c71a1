"""The one annotation model: every reader fills it, and training and scoring read nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from sora_det.common.boxes import area, clip

NO_CLASS = -1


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

    def objects(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One image's objects, clipped, without those of no area: float32 `(N, 4)` boxes and int64 labels."""
        return self._clean(index, objects=True)

    def ignored(self, index: int) -> np.ndarray:
        """float32 `(M, 4)`: where one image says nothing about background."""
        return self._clean(index, objects=False)[0]

    def _clean(self, index: int, *, objects: bool) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(self.offsets[index], self.offsets[index + 1])
        height, width = self.shapes[index]
        boxes = clip(self.boxes[rows], width, height).astype(np.float32)
        keep = ((self.kinds[rows] == Kind.OBJECT) == objects) & (area(boxes) > 0)
        return boxes[keep], self.labels[rows][keep]
