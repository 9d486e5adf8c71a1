"""`sora-det survey`: from a flight's photos or videos to each object once, on a map."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.background import until_error
from sora_det.common.errors import UserError
from sora_det.common.files import common_folder
from sora_det.geometry.detections import Detections, concatenate
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.execution import Execution
from sora_det.inference.sources import Source, find_sources
from sora_det.inference.tracking import check_tracker, most_every
from sora_det.media.camera import read_camera
from sora_det.media.images import image_shape, read_preview
from sora_det.media.locations import is_address, printable, public_name
from sora_det.media.pixels import describe
from sora_det.media.placing import StandIns, why_unplaced
from sora_det.media.poses import Poses
from sora_det.media.telemetry import read_telemetry
from sora_det.media.video import Video
from sora_det.outputs.journal import digest, stamp
from sora_det.outputs.results import is_raster
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.survey.features import SIDE
from sora_det.survey.flight import View, find_sites, survey_views
from sora_det.survey.pairs import Matcher, Pair, choose_pairs, photos_of
from sora_det.survey.products import SurveySummary, write_products
from sora_det.survey.results import SourceBoxes, read_boxes
from sora_det.survey.store import Store, open_share, open_store
from sora_det.workflows.prediction.ranks import Share

Location = str | Path
_FRAMES = "frames"
_LISTED_PROBLEMS = 5
_log = logging.getLogger("sora_det")


def survey(
    sources: Location | Iterable[Location],
    *,
    out: Location = "runs/survey",
    results: Location | None = None,
    weights: Location | Sequence[Location] | None = None,
    conf: float | None = None,
    classes: Sequence[str] | None = None,
    every: int = 1,
    stand_ins: StandIns | None = None,
    **detector_options: Any,
) -> SurveySummary | None:
    """Detect in a flight's photos and videos, merge the boxes into objects on the ground, and write them to `out`.

    Called again, it detects and matches only what is missing. Under torchrun the processes share that work; the
    last to finish returns the summary, and the others None.

    Args:
        results: Any detector's COCO results, with `file_name`, to use instead of detecting.
        conf: The least score kept. By default that of the weights, or for `results` none.
        every: Search only every so many frames of a video.
        detector_options: The other arguments of `Detector`.
    """
    stand_ins, folder = stand_ins or StandIns(), ResultsFolder(out)
    found, errors = find_sources([sources] if isinstance(sources, Location) else sources)
    found = [source for source in found if not _is_product(source, folder)]
    given = [name for name, value in {"weights": weights, **detector_options}.items() if value and value != "auto"]
    if results is not None and given:
        raise UserError(
            f"--results stands in for detection, so its option `{given[0]}` would do nothing. Leave one out."
        )
    _check(found, errors, results is None, every, stand_ins)
    share = Share(folder, found, "survey")
    if results is None:
        options = {"weights": weights, "conf": conf, "classes": classes, "every": every, **detector_options}
        boxes: _GivenBoxes | _DetectedBoxes = _DetectedBoxes(found, folder, share, options)
    else:
        boxes = _GivenBoxes(read_boxes(results, found, conf, classes))

    def views_of(indices: Iterable[int], failures: list[UserError]) -> list[View]:
        views: list[View] = []
        tracks = 0
        for index in indices:
            if (part := boxes.of(index)) is not None:
                views += until_error(_views(found[index], part, tracks, stand_ins, every, folder, results), failures)
                tracks += int(part.tracks.max(initial=0))
        return views

    with share.working():
        if share.count == 1:
            boxes.search()
        else:
            videos = [index for index in share.of(range(len(found))) if found[index].is_video]
            _do_share(share, folder, _photos(found), boxes.search, lambda: views_of(videos, []), stand_ins)
        if not share.finish():
            return None
        announced, failures = boxes.complete(), list[UserError]()
        views = views_of(range(len(found)), failures)
        errors = list(dict.fromkeys([*errors, *announced, *(printable(str(failure)) for failure in failures)]))
        if not views and errors:
            raise UserError(errors[0] if len(errors) == 1 else f"No source could be read. The first: {errors[0]}")
        with open_store(folder.state) as store:
            outcome = survey_views(views, stand_ins, partial(_matcher, store, views, stand_ins))
        title = Path(common_folder([os.path.dirname(os.path.abspath(each.location)) for each in found])).name
        summary = write_products(outcome, folder, title or "survey", errors, boxes.executions)
    for error in errors:
        if error not in announced or len(found) == 1:
            _log.error("%s", error)
    for problem in summary.problems[:_LISTED_PROBLEMS]:
        _log.warning("Not placed, but its boxes are in sightings.csv: %s", problem)
    if len(summary.problems) > _LISTED_PROBLEMS:
        _log.warning("%d more are not placed; see summary.json.", len(summary.problems) - _LISTED_PROBLEMS)
    return summary


def _is_product(source: Source, folder: ResultsFolder) -> bool:
    """Whether it is a frame that an earlier run kept, or an orthomosaic or DEM that lies beside the photos."""
    with suppress(UserError):
        if not is_address(source.location) and is_raster(source) and describe(source.location).georeference:
            _log.info("Left out %s, which is a map already. `predict` takes those.", source.file_name)
            return True
    return Path(source.location).resolve().is_relative_to(folder.path.resolve() / _FRAMES)


def _check(
    sources: Sequence[Source],
    problems: list[str],
    detects: bool,
    every: int,
    stand_ins: StandIns,
) -> None:
    """Refuse before the long work what cannot succeed."""
    if not sources:
        raise UserError("\n".join(problems) or "There is nothing to survey. Name a flight's photos, or their folder.")
    if address := next((source.location for source in sources if is_address(source.location)), None):
        raise UserError(f"{public_name(address)}: is not a file. Survey the files from the drone's card.")
    has_video = any(source.is_video for source in sources)
    if every < 1 or (every > 1 and not has_video):
        raise UserError(f"--every is {every}. It is for video, and takes a whole number above 0.")
    if has_video and detects:
        check_tracker()
    if not has_video and detects:
        cameras = (read_camera(source.location) for source in sources)
        reasons = (why_unplaced(each and stand_ins.fill(each), stand_ins, needs_heading=False) for each in cameras)
        if (first := next(reasons)) and all(reasons):
            _log.warning("No photo can be placed, so none will be merged. %s: %s.", sources[0].file_name, first)


def _is_trackable(source: Source) -> bool:
    """The frames of a time-lapse are too far apart to track, and are merged as photos are."""
    if source.is_video:
        with suppress(UserError), Video(source.location) as video:  # the search reports one that cannot be read
            return most_every(video.rate) > 0
    return False


class _GivenBoxes:
    """Those of `--results`."""

    def __init__(self, boxes: Sequence[SourceBoxes | None]) -> None:
        self.of = boxes.__getitem__
        self.executions: Sequence[Execution] = ()

    def search(self) -> None:
        pass

    def complete(self) -> list[str]:
        return []


class _DetectedBoxes:
    """Those that the detector finds. They are kept in journals, and nothing else is written."""

    def __init__(self, sources: list[Source], folder: ResultsFolder, share: Share, options: dict[str, Any]) -> None:
        from sora_det.workflows.prediction.detection import prepare_search
        from sora_det.workflows.prediction.source_files import SourceFiles

        track = any(map(_is_trackable, sources))
        self._search = prepare_search(sources, folder, track=track, processes=share.count, **options)
        self.executions = self._search.detector.executions
        self._share, self._files = share, SourceFiles(folder, self._search.stills, announce=len(sources) > 1)

    def search(self) -> None:
        self._search.run(self._share, self._files)

    def complete(self) -> list[str]:
        """The sources' errors, once all have been searched."""
        self._search.complete(self._share, self._files)
        return [result.error for result in self._search.results if result.error]

    def of(self, index: int) -> SourceBoxes | None:
        """None for a source that cannot be read."""
        result = self._search.results[index]
        if not result.source.is_video:
            detections = None if result.error else result.detections()
            return None if detections is None else SourceBoxes(detections, *np.full((2, len(detections)), -1))
        if not (frames := list(result.frames())):
            return None
        detections = concatenate([frame.detections for frame in frames], result.classes)
        numbers = np.repeat([frame.number for frame in frames], [len(frame.detections) for frame in frames])
        ids = [frame.track_ids for frame in frames if frame.track_ids is not None]
        return SourceBoxes(detections, numbers, np.concatenate(ids) if ids else np.full(len(detections), -1))


def _do_share(
    share: Share,
    folder: ResultsFolder,
    photos: list[View],
    search: Callable[[], None],
    frames: Callable[[], list[View]],
    stand_ins: StandIns,
) -> None:
    """One process's features, detection and matching. In that order, the others' features are there when needed.

    Which pairs to match follows from the metadata, so all agree on it. A video's `frames` depend on its boxes, and are
    matched by the process that searched it. The last process matches whatever else turns out to be needed.
    """
    with open_share(folder.state, share.rank) as store:

        def first_pairs(views: list[View]) -> Iterator[tuple[Matcher, Poses, list[Pair]]]:
            for site in find_sites(views, stand_ins):
                yield (
                    _matcher(store, views, stand_ins, site.members),
                    site.poses,
                    choose_pairs(site.poses, site.terrain),
                )

        sites = list(first_pairs(photos))
        for matcher, poses, pairs in sites:
            needed = set(photos_of(matcher.unmatched(pairs)))
            matcher.find_features(poses, sorted(needed.intersection(share.runs_of(range(len(poses))))))
        search()
        for matcher, poses, pairs in sites:
            matcher.match(poses, share.runs_of(pairs))
        for matcher, poses, pairs in first_pairs(frames()):
            matcher.match(poses, pairs)


def _photos(sources: Sequence[Source]) -> list[View]:
    """Their views, without detections."""
    views = []
    for source in sources:
        if not source.is_video:
            with suppress(UserError):  # the last process reports it
                views.append(_photo(source, Detections.empty(())))
    return views


def _photo(source: Source, detections: Detections) -> View:
    path = source.location
    return View(source.file_name, Path(path), image_shape(path), read_camera(path), detections)


def _matcher(store: Store, views: Sequence[View], stand_ins: StandIns, members: Iterable[int]) -> Matcher:
    chosen = [views[index] for index in members]
    keys = [digest(os.path.realpath(v.path), stamp(v.path), v.camera and stand_ins.fill(v.camera)) for v in chosen]
    return Matcher(store, keys, lambda photo: read_preview(chosen[photo].path, SIDE))


def _views(
    source: Source,
    boxes: SourceBoxes,
    earlier_tracks: int,
    stand_ins: StandIns,
    every: int,
    folder: ResultsFolder,
    results: Location | None,
) -> Iterator[View]:
    """A photo's one view, or a video's kept frames, whose tracks are numbered after the `earlier_tracks`."""
    if source.is_video:
        from sora_det.survey.video import video_views

        boxes = replace(boxes, tracks=np.where(boxes.tracks > 0, boxes.tracks + earlier_tracks, 0))
        if results is not None:
            every = int(np.gcd.reduce(boxes.frames)) if len(np.unique(boxes.frames)) > 2 else every
        try:
            telemetry, damage = read_telemetry(source.location), None
        except UserError as error:
            telemetry, damage = None, error
        yield from video_views(source, boxes, telemetry, stand_ins, every, folder.path / _FRAMES)
        if damage:
            raise damage
        return
    view = _photo(source, boxes.detections)
    if results is not None:
        _check_fit(view.detections, view.shape, source, results)
        if view.detections.geometry != "point":
            view = replace(view, detections=one_per_object(view.detections))
    yield view


def _check_fit(detections: Detections, shape: tuple[int, int], source: Source, results: Location) -> None:
    if (detections.bounds[:, :2] > shape[::-1]).any():
        raise UserError(
            f"{results}: has a box outside {source.file_name}, which is {shape[1]} x {shape[0]} px. "
            "Give boxes in pixels of the upright photo."
        )
