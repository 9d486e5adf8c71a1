"""DOTA's text files: labels to correct and train on, and the Task1 files that its devkit scores."""

from __future__ import annotations

from collections.abc import Sequence

from sora_det.evaluation.results import flat_polygons, task1_files
from sora_det.evaluation.task1 import class_words
from sora_det.outputs.labels.per_image import LabelStems
from sora_det.outputs.results import SourceResult
from sora_det.outputs.results_folder import ResultsFolder


class DotaWriter:
    """Writes `dota/` in a claimed results folder."""

    def __init__(self, folder: ResultsFolder, classes: Sequence[str], stems: LabelStems) -> None:
        self._folder, self._classes, self._stems = folder, classes, stems
        self._words = class_words(classes)

    def write(self, result: SourceResult) -> None:
        """Rows of four corners, the class and 0 for not difficult. There is no header, as MMRotate takes none."""
        for stem, detections, _ in self._stems.images(result):
            rows = zip(flat_polygons(detections).tolist(), detections.labels.tolist(), strict=True)
            text = "".join(f"{' '.join(map(str, corners))} {self._words[label]} 0\n" for corners, label in rows)
            self._folder.write(f"dota/labelTxt/{stem}.txt", [text.encode()], editable=True)

    def write_task1(self, results: Sequence[SourceResult]) -> None:
        images = ((stem, detections) for result in results for stem, detections, _ in self._stems.images(result))
        for name, lines in task1_files(self._classes, images).items():
            self._folder.write(f"dota/{name}", lines, editable=True)
