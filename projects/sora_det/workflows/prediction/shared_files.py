"""The files that hold all sources of a job: the results list, the summary, labels, zone counts and the review page."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sora_det.evaluation.results import PREDICTIONS, json_list
from sora_det.media.locations import is_address, public_name
from sora_det.outputs import writers
from sora_det.outputs.ground import Ground
from sora_det.outputs.labels.coco import coco_dataset
from sora_det.outputs.labels.cvat import cvat_images, cvat_labels, link_images
from sora_det.outputs.labels.label_studio import label_studio_config, label_studio_tasks
from sora_det.outputs.results import ImageFolder, SourceResult
from sora_det.outputs.summary import Summary, ZoneSummary, summarise
from sora_det.workflows.prediction.detection import Search
from sora_det.workflows.prediction.source_files import SourceFiles, layer_formats

if TYPE_CHECKING:
    from sora_det.outputs.regions import PolygonLayer

REVIEW = "review.html"
_log = logging.getLogger("sora_det")


@dataclass(frozen=True)
class SharedFiles:
    """Labels and zone counts hold only images that were searched to the end, so that none passes for empty.

    Attributes:
        problems: messages about what the user named and was not found.
    """

    search: Search
    files: SourceFiles
    ground: Ground
    images: ImageFolder
    zones: PolygonLayer | None
    problems: list[str]

    def write(self, *, stopped: bool = False) -> Summary:
        """From the loaded journals. A job that was `stopped` skips the review page, which takes a while."""
        folder, results = self.files.folder, self.search.results
        searched = [result for result in results if result.searched]

        def records() -> Iterator[list[writers.Record]]:
            for result in results:
                yield from writers.records(result, self.ground)

        folder.write(PREDICTIONS, json_list(records()))
        if "csv" in self.files.formats:
            oriented = self.search.detector.spec.geometry == "oriented"
            folder.write("predictions.csv", writers.csv_table(records(), oriented=oriented))
        self._write_labels(searched)
        zones = self._write_zones(self.zones, searched) if self.zones and searched else []
        sources = [summarise(result, self._unplaced(result)) for result in results]
        summary = Summary.of(sources, self.problems, self.search.calibrations, zones, self.search.detector.executions)
        folder.write("summary.json", [summary.to_json().encode()])
        if self.files.drawings and searched and not stopped:
            self._write_review(searched)
        return summary

    def _unplaced(self, result: SourceResult) -> str | None:
        known = result.journal.count and self.ground.has_position(result.source)
        return self.ground.why_unplaced(result) if known else None

    def _write_labels(self, searched: Sequence[SourceResult]) -> None:
        formats, detector = self.files.formats, self.search.detector
        write = partial(self.files.folder.write, editable=True)
        if self.files.yolo:
            self.files.yolo.write_class_list()
        if "cvat" in formats:
            write("cvat/labels.json", [cvat_labels(detector.classes)])
        if not searched:
            return
        if "cvat" in formats:
            write("cvat/annotations.xml", cvat_images(searched, self.images))
            if self.files.folder.wrote(self.files.folder.path / "cvat/annotations.xml"):
                link_images(searched, self.images, self.files.folder.path / "cvat")
        if self.files.dota:
            self.files.dota.write_task1(searched)
        if "coco" in formats:
            write("instances.json", coco_dataset(searched, self.images))
        if "labelstudio" in formats:
            write("labelstudio/config.xml", [label_studio_config(detector.classes, detector.spec.geometry)])
            write("labelstudio/tasks.json", label_studio_tasks(searched, self.images))
            _log.info(
                "Label Studio shows these images if it is started with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
                "and LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT=%s, and the project has %s as local storage.",
                self.images.root.parent,
                self.images.root,
            )

    def _write_zones(self, zones: PolygonLayer, searched: Sequence[SourceResult]) -> list[ZoneSummary]:
        from sora_det.outputs.layers import write_layer
        from sora_det.outputs.zones import count_zones, zone_layer

        summaries = count_zones(zones, searched, self.ground, self.search.stills.area, self.search.calibrations)
        georeference = self.ground.georeference(searched[0].source)
        assert georeference is not None
        layer = zone_layer(zones, summaries, self.search.detector.classes, georeference)
        for suffix in (*layer_formats(self.files.formats), "csv"):
            with self.files.folder.writing(f"zone_counts.{suffix}", editable=True) as scratch:
                write_layer(scratch, layer, "zone_counts")
        return summaries

    def _write_review(self, searched: Sequence[SourceResult]) -> None:
        from sora_det.survey.review import Picture, review_page

        pictures = []
        for result in searched:
            source, detections = result.source, result.detections()
            placement = self.ground.place(source, detections)
            is_map = self.ground.is_on_earth(source)
            pictures.append(
                Picture(
                    self.images.path_of(source),
                    Path(public_name(source.location) if is_address(source.location) else source.location),
                    result.shape,
                    detections,
                    partial(self.search.stills.for_review, source),
                    placement.positions,
                    placement.errors,
                    placement.footprint,
                    corners=placement.footprint if is_map else None,
                    unsearched=self.search.stills.unsearched(source),
                )
            )
        title = searched[0].source.file_name if len(searched) == 1 else self.images.root.name
        self.files.folder.write(REVIEW, review_page(pictures, title))
