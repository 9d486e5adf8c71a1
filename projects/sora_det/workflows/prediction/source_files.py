"""The files that each source has to itself: labels, layers and the drawing."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sora_det.common.errors import UserError
from sora_det.media.images import DRAWING_MARK, write_jpeg
from sora_det.media.locations import printable
from sora_det.media.pixels import PixelReader
from sora_det.outputs.formats import LAYER_FORMATS
from sora_det.outputs.ground import Ground
from sora_det.outputs.journal import End, stamp
from sora_det.outputs.labels.cvat import cvat_video
from sora_det.outputs.labels.dota import DotaWriter
from sora_det.outputs.labels.yolo import YoloWriter
from sora_det.outputs.results import SourceResult
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.outputs.writers import visdrone_rows
from sora_det.workflows.prediction.stills import Stills

_log = logging.getLogger("sora_det")


@dataclass(frozen=True)
class SourceFiles:
    """Writes a source's files once it has been searched, and ends its journal. By default it writes no file.

    Attributes:
        announce: whether to log each source's error as it happens.
        ground: None for no layers.
        centres: whether layers have points instead of boxes.
    """

    folder: ResultsFolder
    stills: Stills
    announce: bool
    formats: Sequence[str] = ()
    drawings: bool = False
    yolo: YoloWriter | None = None
    dota: DotaWriter | None = None
    ground: Ground | None = None
    centres: bool = False

    def finish_still(self, result: SourceResult, opened: PixelReader | None = None) -> None:
        error = self.write(result)
        if not self.needs_drawing(result):
            return self.end(result, True, error)
        try:
            drawing = self.stills.draw(result.source, result.detections(), opened)
        except UserError as unreadable:
            return self.end(result, True, unreadable)
        if drawing is not None:
            with self.folder.writing(drawing_name(result)) as scratch:
                write_jpeg(scratch, drawing)
        self.end(result, True, error, drawn=drawing is not None)

    def write(self, result: SourceResult) -> str | None:
        """All but the drawing. Returns the source's error if a layer was asked for and it cannot be placed."""
        name = result.source.name
        if self.yolo:
            self.yolo.write(result)
        if self.dota:
            self.dota.write(result)
        if "visdrone" in self.formats:
            self.folder.write(f"visdrone/{name}.txt", visdrone_rows(result), editable=True)
        if "cvat" in self.formats and result.source.is_video:
            self.folder.write(f"cvat/{name}.video.xml", cvat_video(result), editable=True)
        return self._write_layers(result, self.ground) if self.ground else None

    def needs_drawing(self, result: SourceResult) -> bool:
        """The file of that name may since have been removed, or replaced by a run with other options."""
        made = result.journal.end and result.journal.end.drawing
        return self.drawings and not (made and made == stamp(self.folder.path / drawing_name(result)))

    def end(self, result: SourceResult, complete: bool, error: UserError | str | None, *, drawn: bool = False) -> None:
        before = result.journal.end
        drawing = stamp(self.folder.path / drawing_name(result)) if drawn else before.drawing if before else None
        end = End(complete, printable(str(error)) if error else None, drawing)
        if end != before:
            result.journal.add(end)
        if end.error and self.announce:
            _log.error("%s", end.error)

    def _write_layers(self, result: SourceResult, ground: Ground) -> str | None:
        formats = layer_formats(self.formats)
        if not any(name in self.formats for name in formats):
            if not ground.is_on_earth(result.source):
                return None
        elif problem := ground.why_unplaced(result):
            return problem
        from sora_det.outputs.layers import write_layer
        from sora_det.outputs.object_layers import source_layer

        layer = source_layer(result, ground, centres=self.centres)
        for suffix in formats:
            with self.folder.writing(f"{result.source.name}.{suffix}", editable=True) as scratch:
                write_layer(scratch, layer, "detections")
        return None


def layer_formats(formats: Sequence[str]) -> list[str]:
    """Those asked for, else GeoPackage."""
    return [name for name in LAYER_FORMATS if name in formats] or ["gpkg"]


def drawing_name(result: SourceResult) -> str:
    return f"{result.source.name}{DRAWING_MARK}.{'mp4' if result.source.is_video else 'jpg'}"
