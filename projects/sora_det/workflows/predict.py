"""`sora-det predict`: from files, folders and streams to a folder of results."""

from __future__ import annotations

import hashlib
import inspect
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sora_det import __version__
from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_WEIGHTS_BYTES
from sora_det.common.names import one_line
from sora_det.common.reading import read_file
from sora_det.deploy.conversions import WORTH_CONVERTING, fastest, for_runtime
from sora_det.evaluation.results import PREDICTIONS, json_list
from sora_det.inference.sources import Source, find_sources, tiff_orientation
from sora_det.inference.tracking import check_tracker
from sora_det.outputs import writers
from sora_det.outputs.formats import FORMATS
from sora_det.outputs.journal import Journal, digest
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.outputs.summary import Summary, summarise
from sora_det.weights.exports import export_file
from sora_det.weights.spec import weights_path
from sora_det.workflows.prediction.job import Job, Task, mapped_raster
from sora_det.workflows.prediction.ranks import Share, rank_and_count
from sora_det.workflows.prediction.workload import estimate_passes

Location = str | Path
_log = logging.getLogger("sora_det")


def predict(
    sources: Location | Iterable[Location],
    *,
    out: Location = "runs/predict",
    weights: Location | Sequence[Location] | None = None,
    conf: float = 0.25,
    formats: str | Sequence[str] = (),
    drawings: bool = True,
    bands: Sequence[int] | None = None,
    track: bool = False,
    every: int = 1,
    **detector_options: Any,
) -> Summary:
    """Detect in files, folders, globs and streams, and write the results to `out`.

    Sources that fail are listed in the summary's `errors`; if all do, `UserError` is raised. Called again, it does
    only what is missing. Under torchrun, the last process to finish returns the summary, and the others an empty one.

    Args:
        formats: any of `FORMATS`, besides `predictions.json` and `summary.json`, which are always written.
        bands: for TIFFs, one band or red, green and blue, counted from 1.
        track: give the objects of a video ids, and count the distinct ones.
        every: search only every so many frames of a video.
        detector_options: the other arguments of `Detector`. Weights are converted for the `runtime` if need be.
    """
    formats = [formats] if isinstance(formats, str) else formats
    found, problems = find_sources([sources] if isinstance(sources, Location) else sources)
    if not found:
        raise UserError("\n".join(problems) or "There is nothing to detect in. Name a photo, raster, video or folder.")
    _check_options(found, formats, bands, track, every)
    folder = ResultsFolder(out)
    rank, count = rank_and_count()
    share = Share(folder.state, digest([source.location for source in found]), rank, count)
    share.begin()
    if rank == 0:
        for problem in problems:
            _log.error("%s", problem)

    from sora_det.inference.detector import Detector

    named = [weights] if isinstance(weights, Location) else weights or ["bundled"]
    files = [weights_path(each) for each in named]
    defaults = {name: each.default for name, each in inspect.signature(Detector).parameters.items()}
    options = {name: value for name, value in detector_options.items() if value != defaults.get(name)}
    if "classifier" in options:
        options["classifier"] = _content_hash(options["classifier"])
    settings = digest(
        __version__, [_content_hash(export_file(file) or file) for file in files], conf, sorted(options.items())
    )
    device = _own_device(detector_options.pop("device", None), count)
    if runtime := detector_options.get("runtime"):
        models = [for_runtime(file, runtime) for file in files]
    else:
        passes = estimate_passes(found, every, WORTH_CONVERTING * count) / count
        models = [fastest(file, device, detector_options.get("precision"), passes) for file in files]
    detector = Detector(models, conf=conf, device=device, **detector_options)

    still_settings, video_settings = digest(settings, bands and list(bands)), digest(settings, track, every)
    tasks = [
        Task(source, Journal(folder.state, source, video_settings if source.is_video else still_settings))
        for source in found
    ]
    job = Job(detector, folder, formats, drawings, bands, track, every, announce=len(tasks) > 1)
    with folder.claimed(rank):
        try:
            job.run(share.of(tasks))
        except KeyboardInterrupt:
            if share.finish() and any(task.journal.load().count for task in tasks):
                _write_shared_files(job, tasks, problems)
                _log.info("What was found so far is in %s. The same command goes on from there.", folder.path)
            raise
        if not share.finish():
            return Summary.of([], [])
        if not any(task.journal.load().count for task in tasks):
            errors = [task.journal.end.error for task in tasks if task.journal.end and task.journal.end.error]
            raise UserError(errors[0] if len(errors) == 1 else f"None of the {len(tasks)} sources could be read.")
        summary = _write_shared_files(job, tasks, problems)
    if not job.announce and summary.sources[0].error:
        _log.error("%s", summary.sources[0].error)
    return summary


def _check_options(
    sources: Sequence[Source], formats: Sequence[str], bands: Sequence[int] | None, track: bool, every: int
) -> None:
    """Refuse, before any work, what would apply to none of the sources."""
    if unknown := [name for name in formats if name not in FORMATS]:
        raise UserError(f"{unknown[0]!r} is not a format. Choose from {', '.join(FORMATS)}.")
    if every < 1:
        raise UserError(f"--every is {every}. Give a whole number above 0.")
    if (track or every > 1) and not any(source.is_video for source in sources):
        raise UserError(f"{'--track' if track else '--every'} is for video, and no source is one. Leave it out.")
    if track:
        check_tracker()
    if bands and not any(not source.is_video and tiff_orientation(source.location) for source in sources):
        raise UserError("--bands is for TIFFs, and no source is one that can be read. Leave it out.")
    if "geojson" in formats:
        errors = []
        for source in sources:
            try:
                mapped_raster(source)
                return
            except UserError as error:
                errors.append(error)
        raise errors[0]


def _content_hash(file: Location) -> str | None:
    """None for a file that cannot be read, which `Detector` then reports."""
    try:
        return hashlib.sha256(read_file(Path(file).expanduser(), MAX_WEIGHTS_BYTES)).hexdigest()
    except UserError:
        return None


def _own_device(device: Any, processes: int) -> Any:
    """Under torchrun, the processes of a machine take its GPUs in turn."""
    if processes > 1 and device in (None, "cuda") and find_spec("torch"):
        import torch

        if torch.cuda.device_count():
            return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return device


def _write_shared_files(job: Job, tasks: Sequence[Task], problems: list[str]) -> Summary:
    classes, folder = job.detector.classes, job.folder

    def records() -> Iterator[list[writers.Record]]:
        for source, journal in tasks:
            yield from writers.records(source, journal, classes)

    summary = Summary.of([summarise(source, journal.load(), classes) for source, journal in tasks], problems)
    folder.write(PREDICTIONS, json_list(records()))
    if "csv" in job.formats:
        folder.write("predictions.csv", writers.csv_table(records()))
    if "yolo" in job.formats:
        folder.write("classes.txt", [f"{one_line(name)}\n".encode() for name in classes])
    folder.write("summary.json", [summary.to_json().encode()])
    return summary
