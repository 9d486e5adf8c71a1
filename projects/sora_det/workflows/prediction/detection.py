"""Setting up a resumable search: the detector, and a journal for each source that is named after all that matters."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sora_det import __version__
from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_WEIGHTS_BYTES
from sora_det.common.reading import read_file
from sora_det.deploy import conversions
from sora_det.inference.runtimes.selection import uses_gpu
from sora_det.inference.sources import Source
from sora_det.media.bands import Bands
from sora_det.outputs.journal import Journal, digest
from sora_det.outputs.results import SourceResult
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.outputs.summary import Calibrations
from sora_det.weights.exports import export_file
from sora_det.weights.spec import weights_path
from sora_det.workflows.prediction.job import Job
from sora_det.workflows.prediction.ranks import Share
from sora_det.workflows.prediction.source_files import SourceFiles
from sora_det.workflows.prediction.stills import Stills
from sora_det.workflows.prediction.tiles import rasters_to_split

if TYPE_CHECKING:
    from sora_det.inference.detector import Detector
    from sora_det.outputs.regions import Area

Location = str | Path

_RULES = 2
"""Goes up when the same weights and options come to give other detections, so that older journals are not reused."""
_AS_IN_VALIDATION = {"batch", "classes", "device", "gsd", "precision", "runtime", "skip", "value_range"}
"""The options of `Detector` under which the errors of counts in validation still apply."""


@dataclass(frozen=True)
class Search:
    """A detector, and one result for each source.

    Attributes:
        capped: whether only the best boxes of each image are kept.
    """

    detector: Detector
    results: list[SourceResult]
    stills: Stills
    calibrations: Calibrations
    track: bool
    every: int
    capped: bool

    def run(self, share: Share, files: SourceFiles) -> None:
        """Search what the journals lack of this process's sources and tiles. The caller is `Share.working`."""
        job = self._job(files)
        split, whole = self._divided(share.count)
        for result in split:
            job.search_tiles(result, share)
        job.run(share.of(whole))

    def complete(self, share: Share, files: SourceFiles) -> None:
        """The last process's part: merge the rasters that were split, and do what others left. Streams are over."""
        if share.count > 1:
            split, whole = self._divided(share.count)
            due = {result.source for result in (*split, *share.abandoned(whole))}
            due |= {result.source for result in whole if result.journal.load().end is None}
            self._job(files).run([each for each in self.results if each.source in due and not each.source.is_stream])

    def _divided(self, processes: int) -> tuple[list[SourceResult], list[SourceResult]]:
        """The results whose tiles are shared out, and those that go to one process each."""
        split = rasters_to_split([result.source for result in self.results], processes)
        return (
            [result for result in self.results if result.source in split],
            [result for result in self.results if result.source not in split],
        )

    def _job(self, files: SourceFiles) -> Job:
        return Job(self.detector, self.stills, files, self.track, self.every, self.capped)


def prepare_search(
    sources: Sequence[Source],
    folder: ResultsFolder,
    *,
    weights: Location | Sequence[Location] | None = None,
    bands: Bands | None = None,
    area: Area | None = None,
    track: bool = False,
    every: int = 1,
    processes: int = 1,
    **detector_options: Any,
) -> Search:
    """Load the weights, converted for the `runtime`. Nothing is written."""
    from sora_det.inference.detector import Detector

    files = [weights_path(each) for each in ([weights] if isinstance(weights, Location) else weights or ["bundled"])]
    defaults = {name: each.default for name, each in inspect.signature(Detector).parameters.items()}
    given = {name: value for name, value in detector_options.items() if value != defaults.get(name)}
    runtime, device = given.get("runtime"), given.get("device")
    if processes > 1 and device in (None, "cuda") and all(uses_gpu(file, runtime) for file in files):
        device = _own_gpu() or device
    models = [conversions.for_runtime(file, runtime) for file in files]
    detector = Detector(models, device=device, **{name: given[name] for name in given.keys() - {"device"}})

    named = given | {"classifier": _content_hash(given["classifier"])} if "classifier" in given else given
    hashes = [_content_hash(export_file(file) or file) for file in files]
    settings = digest(__version__, _RULES, hashes, sorted(named.items()))
    for_stills = digest(settings, bands and list(bands), area and area.fingerprint)
    for_video = digest(settings, track, every)
    results = [
        SourceResult(
            source,
            Journal(folder.state, source, for_video if source.is_video else for_stills),
            detector.classes,
            detector.spec.geometry,
        )
        for source in sources
    ]
    calibrations: Calibrations = {}
    validated = len(files) == 1 and given.keys() <= _AS_IN_VALIDATION and not any(each.is_video for each in sources)
    if validated and detector.spec.count_calibration:
        calibrations = dict(zip(detector.classes, detector.spec.count_calibration, strict=True))
    stills = Stills(detector.bands, detector.value_range, bands, area)
    return Search(detector, results, stills, calibrations, track, every, "max_detections" in given)


def _content_hash(file: Location) -> str | None:
    try:
        return hashlib.sha256(read_file(Path(file).expanduser(), MAX_WEIGHTS_BYTES)).hexdigest()
    except UserError:
        return None


def _own_gpu() -> str | None:
    """Under torchrun, the processes of a machine take its GPUs in turn."""
    if not find_spec("torch"):
        return None
    import torch

    count = torch.cuda.device_count()
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}" if count else None
