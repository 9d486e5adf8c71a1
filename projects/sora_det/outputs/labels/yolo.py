"""YOLO's text files, in folders that mirror those of the images, with ids from the class list already there."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from sora_det.common.job_files import STATE_FOLDER
from sora_det.common.names import normalise_name, one_line
from sora_det.datasets.readers.class_lists import class_names
from sora_det.geometry.detections import Detections
from sora_det.outputs.labels.per_image import LabelStems
from sora_det.outputs.results import SourceResult
from sora_det.outputs.results_folder import ResultsFolder

_CLASS_LIST = "classes.txt"
_log = logging.getLogger("sora_det")


class YoloWriter:
    """Writes `yolo/` in a claimed results folder. A class list that other labels depend on is never replaced."""

    def __init__(self, folder: ResultsFolder, classes: Sequence[str], stems: LabelStems) -> None:
        self._folder, self._stems = folder, stems
        names = [one_line(name) for name in classes]
        self._existing = self._list_to_follow(names)
        places = {normalise_name(name): place for place, name in enumerate(self._existing)}
        self._added = [name for name in names if normalise_name(name) not in places]
        added = iter(range(len(self._existing), len(self._existing) + len(self._added)))
        self._ids = np.array(
            [places[key] if (key := normalise_name(name)) in places else next(added) for name in names]
        )

    def write(self, result: SourceResult) -> None:
        """There is no score, because other tools take a longer row for a polygon."""
        for stem, detections, shape in self._stems.images(result):
            rows = np.column_stack([self._ids[detections.labels], _fractions(detections, shape)])
            line = "%d" + " %.8f" * (rows.shape[1] - 1) + "\n"
            text = "".join(line % tuple(row) for row in rows.tolist())
            self._folder.write(f"yolo/{stem}.txt", [text.encode()], editable=True)

    def write_class_list(self) -> None:
        """Classes that an existing list lacks get the ids after its last, and the longer list goes with the labels."""
        lines = [f"{name}\n".encode() for name in (*self._existing, *self._added)]
        if not self._existing:
            self._folder.write(_CLASS_LIST, lines, editable=True)
            return
        if self._added or (self._folder.path / "yolo" / _CLASS_LIST).exists():
            self._folder.write(f"yolo/{_CLASS_LIST}", lines, editable=True)
        if self._added:
            message = "%s: its class list stays as it is, but lacks %s. yolo/%s is that list with these added."
            _log.warning(message, self._folder.path, ", ".join(self._added), _CLASS_LIST)

    def _list_to_follow(self, names: list[str]) -> tuple[str, ...]:
        """The folder's class list, unless a job wrote it and only labels that jobs wrote depend on it."""
        folder = self._folder
        existing = class_names(folder.path)
        if list(existing) == names or not folder.wrote(folder.path / _CLASS_LIST):
            return existing
        texts = (
            path for path in folder.path.rglob("*.txt") if not _is_kept_by_jobs(path.relative_to(folder.path).parts)
        )
        return () if all(map(folder.wrote, texts)) else existing


def _fractions(detections: Detections, shape: Sequence[int]) -> np.ndarray:
    """Each box's centre and size, or an oriented box's four corners, as shares of the image's sides."""
    sides = np.array([shape[1], shape[0]])
    if detections.geometry != "oriented":
        corners = detections.boxes.reshape(-1, 2, 2) / sides
        return np.column_stack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
    # Corners may lie outside, but Ultralytics drops an image with a box that is larger than itself.
    corners = detections.polygons / sides
    return np.where(np.ptp(corners, axis=1, keepdims=True) > 1, corners.clip(0, 1), corners).reshape(-1, 8)


def _is_kept_by_jobs(parts: Sequence[str]) -> bool:
    return parts[0] in (STATE_FOLDER, "earlier")
