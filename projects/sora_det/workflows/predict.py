"""`sora-det predict`: from files, folders and streams to a folder of results."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from sora_det.common.errors import UserError
from sora_det.inference.sources import find_sources
from sora_det.media.bands import Bands
from sora_det.media.placing import StandIns
from sora_det.outputs.ground import Ground
from sora_det.outputs.labels.dota import DotaWriter
from sora_det.outputs.labels.per_image import LabelStems
from sora_det.outputs.labels.yolo import YoloWriter
from sora_det.outputs.results import ImageFolder
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.outputs.summary import Summary
from sora_det.workflows.prediction.checks import check_options, check_places, read_regions
from sora_det.workflows.prediction.detection import Location, prepare_search
from sora_det.workflows.prediction.ranks import Share
from sora_det.workflows.prediction.shared_files import SharedFiles
from sora_det.workflows.prediction.source_files import SourceFiles

_log = logging.getLogger("sora_det")


def predict(
    sources: Location | Iterable[Location],
    *,
    out: Location = "runs/predict",
    weights: Location | Sequence[Location] | None = None,
    formats: str | Sequence[str] = (),
    drawings: bool = True,
    bands: Bands | None = None,
    track: bool = False,
    every: int = 1,
    area: Location | None = None,
    zones: Location | None = None,
    centres: bool = False,
    stand_ins: StandIns | None = None,
    **detector_options: Any,
) -> Summary:
    """Detect in files, folders, globs and streams, and write the results to `out`.

    Sources that fail are listed in the summary's `errors`; if all do, `UserError` is raised. Called again, it does
    only what is missing. Under torchrun, the last process to finish returns the summary, and the others an empty one.

    Args:
        formats: any of `FORMATS`, besides `predictions.json` and `summary.json`, which are always written.
        drawings: whether to write drawings, annotated videos and `review.html`.
        bands: for rasters, those that serve as the weights' bands, by name or by number from 1. One serves as grey.
        track: give the objects of a video ids, and count the distinct ones.
        every: search only every so many frames of a video.
        area: a layer of polygons, outside which rasters are not searched.
        zones: a layer of polygons, in each of which the objects of rasters are counted.
        centres: give layers points instead of boxes.
        stand_ins: values for what photos and telemetry do not record of the camera, and a DEM.
        detector_options: `conf` and the other arguments of `Detector`. Weights are converted for the `runtime`.
    """
    formats = [formats] if isinstance(formats, str) else formats
    patterns = [sources] if isinstance(sources, Location) else list(sources)
    found, problems = find_sources(patterns)
    if not found:
        raise UserError("\n".join(problems) or "There is nothing to detect in. Name a photo, raster, video or folder.")
    folder, ground = ResultsFolder(out), Ground(stand_ins)
    share = Share(folder, found, "predict")
    check_options(found, formats, bands, track, every)
    check_places(found, formats, ground, stand_ins)
    area_polygons, zone_polygons = read_regions(found, ground, area, zones)
    if share.rank == 0:
        for problem in problems:
            _log.error("%s", problem)

    search = prepare_search(
        found,
        folder,
        weights=weights,
        bands=bands,
        area=area_polygons,
        track=track,
        every=every,
        processes=share.count,
        **detector_options,
    )
    results, images = search.results, ImageFolder.of(found, patterns)

    def load_journals() -> int:
        """The number of parts that all processes have saved."""
        return sum(result.journal.load().count for result in results)

    with share.working():
        labels = folder, search.detector.classes
        yolo = YoloWriter(*labels, LabelStems(found, images)) if "yolo" in formats else None
        dota = DotaWriter(*labels, LabelStems(found, images)) if "dota" in formats else None
        files = SourceFiles(folder, search.stills, len(found) > 1, formats, drawings, yolo, dota, ground, centres)
        shared = SharedFiles(search, files, ground, images, zone_polygons, problems)
        try:
            search.run(share, files)
            if not share.finish():
                return Summary({}, None, [], [])
            search.complete(share, files)
        except KeyboardInterrupt:
            if share.stop() and load_journals():
                shared.write(stopped=True)
                _log.info("What was found so far is in %s. The same command goes on from there.", folder.path)
            raise
        if not load_journals():
            errors = [result.error for result in results if result.error]
            first = f" The first: {errors[0]}" if errors else ""
            raise UserError(
                errors[0] if len(errors) == 1 else f"None of the {len(found)} sources could be read.{first}"
            )
        summary = shared.write()
    if not files.announce and summary.sources[0].error:
        _log.error("%s", summary.sources[0].error)
    return summary
