"""Checking a result file against the objects, since a valid file that means other images or classes scores near 0."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS, Kind, Split, class_places
from sora_det.evaluation.columns import DetectionRows, gather_ground_truth, run_starts
from sora_det.evaluation.matching import find_pairs
from sora_det.evaluation.points import choose_radius, find_point_pairs
from sora_det.evaluation.result_images import ABSENT
from sora_det.geometry.boxes import to_xywh
from sora_det.geometry.detections import Detections

logger = logging.getLogger("sora_det")

BY_NAME = "Add `category_name` to the results, or give as the data the COCO annotation file that they were made for."

_SAMPLE = 2000
_CLEARLY_MORE = 1.25
_FEW, _MANY = 0.1, 0.4  # shares of the sample
_LEAST_EVIDENCE = 3


class ResultCheck:
    """Tries readings of a result file on its best detections, of which a right reading puts many on objects."""

    def __init__(self, path: Path, split: Split, detections: Detections) -> None:
        self._path, self._split = path, split
        objects = gather_ground_truth(split)
        self._objects = objects[objects.kinds == Kind.OBJECT]
        self._picks = np.argsort(-detections.scores, kind="stable")[: min(_SAMPLE, len(self._objects))]
        best = detections[self._picks]
        self._sample = Detections(best.bounds, best.scores, best.labels, best.classes)

    def choose_images(self, by_id: np.ndarray, by_stem: np.ndarray) -> np.ndarray:
        """Each detection's image, where its number is the id of one image and the stem of another."""
        as_ids, as_stems = (len(self._on_objects(each)[0]) for each in (by_id, by_stem))
        if as_ids > _CLEARLY_MORE * as_stems:
            return by_id
        stems_fit = as_stems > _CLEARLY_MORE * as_ids
        reading = "stems, which the boxes fit" if stems_fit else "ids, as the boxes do not tell"
        logger.warning(
            "%s: its image ids could be the data's ids or its files' stems, and those disagree. They are read as %s. "
            "To be sure, add `file_name` to the results.",
            *(self._path, reading),
        )
        return by_stem if stems_fit else by_id

    def check(self, images: np.ndarray, *, image_ids: bool, category_ids: bool) -> None:
        """Refuse a file that fits only when it is read in another way. The flags say which ids it has without names."""
        placed, true_labels = self._on_objects(images)
        total = int(np.count_nonzero(images[self._picks] != ABSENT))
        if len(placed) < _FEW * total:
            self._explain_misses(images, image_ids, total)
        elif category_ids:
            self._check_classes(placed, true_labels)

    def _explain_misses(self, images: np.ndarray, image_ids: bool, total: int) -> None:
        def fits(images: np.ndarray, boxes: np.ndarray | None = None) -> bool:
            return len(self._on_objects(images, boxes)[0]) >= max(_MANY * total, _LEAST_EVIDENCE)

        boxes_xywh = to_xywh(self._sample.boxes)
        if fits(images, boxes_xywh):
            raise UserError(f"{self._path}: each bbox fits the data as two corners. Write x, y, width and height.")
        if fits(images, self._sample.boxes - np.tile(boxes_xywh[:, 2:], 2) / 2):
            raise UserError(f"{self._path}: each bbox fits the data if x and y are its centre. Give the top left.")
        by_name = np.argsort([Path(path).name for path in self._split.paths])
        neighbours = (np.where((images != ABSENT) & (images + n < len(by_name)), images + n, ABSENT) for n in (-1, 1))
        if image_ids and any(map(fits, (*neighbours, np.append(by_name, ABSENT)[images]))):
            raise UserError(
                f"{self._path}: its boxes fit other images than their ids name, so it numbers the images in its own "
                "way. Add `file_name` to the results, or give as the data the annotation file that they were made for."
            )
        logger.warning(
            "%s: hardly any of its best detections lies on an object. Unless the detector is that poor, the results "
            "are for other images, or not in pixels of the original images. Check the ids, --split and the boxes.",
            self._path,
        )

    def _check_classes(self, placed: np.ndarray, true_labels: np.ndarray) -> None:
        labels = self._sample.labels[placed]
        offsets = class_places(self._sample.classes, self._split.classes)[labels] - true_labels
        if len(placed) < _LEAST_EVIDENCE or np.mean(offsets == 0) >= _FEW:
            return
        [((label, true), _)] = Counter(zip(labels.tolist(), true_labels.tolist(), strict=True)).most_common(1)
        message = (
            f"{self._path}: its boxes lie on objects, but nearly always of another class: those whose id means "
            f"{self._sample.classes[label]!r} in the data lie on {self._split.classes[true]!r}. {BY_NAME}"
        )
        if np.unique(offsets, return_counts=True)[1].max() > 2 * _MANY * len(placed):  # the ids are shifted
            raise UserError(message)
        logger.warning("%s", message)

    def _on_objects(self, images: np.ndarray, boxes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the sample that lie on an object of any class, and that object's label."""
        sample = self._sample if boxes is None else replace(self._sample, boxes=boxes)
        present = np.flatnonzero(images[self._picks] != ABSENT)
        rows = DetectionRows(images[self._picks], np.full(len(sample), NO_CLASS), sample.boxes, sample.scores)[present]
        if self._split.geometry == "point":
            close = find_point_pairs(rows, self._objects, choose_radius(self._split), by_class=False)
            hits, objects = close.detections, close.ground_truth
        else:
            crowds = np.zeros(len(self._objects), bool)
            pairs = find_pairs(rows, self._objects, crowds, later_wins=False, by_class=False)
            hits, objects = pairs.detections, pairs.ground_truth
        nearest = run_starts(hits)
        return present[hits[nearest]], self._objects.labels[objects[nearest]]
