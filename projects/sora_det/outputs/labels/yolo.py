"""YOLO's text files, in folders that mirror those of the images, with ids from the class list already there."""

from __future__ import annotations

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sora_det.common.job_files import STATE_FOLDER
from sora_det.common.names import normalise_name, one_line
from sora_det.datasets.readers.class_lists import class_names
from sora_det.geometry.detections import Detections
from sora_det.inference.sources import Source
from sora_det.outputs.results import ImageFolder, SourceResult, as_written
from sora_det.outputs.results_folder import ResultsFolder

_CLASS_LIST = "classes.txt"
_log = logging.getLogger("sora_det")


class YoloWriter:
    """Writes `yolo/` in a claimed results folder. A class list that other labels depend on is never replaced."""

    def __init__(
        self, folder: ResultsFolder, classes: Sequence[str], sources: Sequence[Source], images: ImageFolder
    ) -> None:
        self._folder = folder
        self._stems = _label_stems(sources, images)
        names = [one_line(name) for name in classes]
        self._existing = self._list_to_follow(names)
        places = {normalise_name(name): place for place, name in enumerate(self._existing)}
        self._added = [name for name in names if normalise_name(name) not in places]
        added = iter(range(len(self._existing), len(self._existing) + len(self._added)))
        self._ids = np.array(
            [places[key] if (key := normalise_name(name)) in places else next(added) for name in names]
        )

    def write(self, result: SourceResult) -> None:
        if result.source.is_video:
            for frame in result.frames():
                self._write(f"{result.source.name}/{frame.number:06d}", frame.detections, frame.shape)
        else:
            self._write(self._stems[result.source.location], result.detections(), result.shape)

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

    def _write(self, stem: str, detections: Detections, shape: Sequence[int]) -> None:
        """Rows of class, centre and size. There is no score, because other tools take a longer row for a polygon."""
        corners = as_written(detections).boxes.reshape(-1, 2, 2) / np.array([shape[1], shape[0]])
        rows = np.column_stack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]]).tolist()
        lines = (
            f"{label} {x:.8f} {y:.8f} {w:.8f} {h:.8f}\n"
            for label, (x, y, w, h) in zip(self._ids[detections.labels].tolist(), rows, strict=True)
        )
        self._folder.write(f"yolo/{stem}.txt", ["".join(lines).encode()], editable=True)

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


def _is_kept_by_jobs(parts: Sequence[str]) -> bool:
    return parts[0] in (STATE_FOLDER, "earlier")


def _label_stems(sources: Sequence[Source], images: ImageFolder) -> dict[str, str]:
    """Each image's path without its suffix; but its name in the job where two labels would share a path."""
    stills = [source for source in sources if not source.is_video]
    stems = [posixpath.splitext(images.path_of(source))[0] for source in stills]
    uses = Counter(stem.casefold() for stem in stems)
    videos = {source.name.casefold() for source in sources if source.is_video}
    return {
        source.location: source.name if uses[key := stem.casefold()] > 1 or posixpath.dirname(key) in videos else stem
        for source, stem in zip(stills, stems, strict=True)
    }
