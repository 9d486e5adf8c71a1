"""From pixels to boxes."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIZE
from sora_det.common.pipeline import batched, ordered_map
from sora_det.geometry.detections import Detections, best_first, concatenate, rescale
from sora_det.geometry.resize import PAD_MULTIPLE
from sora_det.inference.ensemble import check_members, relative_zoom, stored_thresholds
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.execution import Execution
from sora_det.inference.fusion import joint_classes
from sora_det.inference.inputs import ImageInput, as_reader, as_readers, read_window
from sora_det.inference.options import checked_conf, checked_gsd, checked_switch, checked_tile, class_mask, whole_number
from sora_det.inference.runtimes.loading import Runtime, WeightsSource, open_runtimes
from sora_det.inference.scale import Plan, ScaleRule, SourceFacts
from sora_det.inference.skipping.runtime import SkippingRuntime, without_skipping
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.merging import Merger
from sora_det.inference.tiling.windows import Band, WindowReader
from sora_det.inference.trial import MIN_SCORE as TRIAL_SCORE
from sora_det.inference.trial import Trial
from sora_det.inference.tta import MultiView
from sora_det.media.radiometry import given_range
from sora_det.weights.spec import RGB, ModelSpec, Scale

if TYPE_CHECKING:
    from sora_det.models.detectors.network import Network

MIN_VOTE = 0.05
"""Where several views vote on a score, boxes down to this take part even if `conf` is higher."""
SCORING_CONF = 0.001
MAX_BATCH = 256
MAX_DETECTIONS = 1_000_000
FRAMES_PER_TRIAL = 150

_RESUME_ROWS = 2048

ClassNames = str | Iterable[str]


class _Job(NamedTuple):
    """One window of an image. `pixels` is None if the window is skipped, or if its detections are `known`."""

    plan: Plan
    place: int
    pixels: np.ndarray | None
    known: Detections | None = None

    @property
    def window(self) -> Window:
        return self.plan.windows[self.place]


class Detector:
    """Finds objects in images of any size, at the scale at which its weights were trained.

    >>> found = Detector()("photo.jpg")
    >>> found.boxes, found.scores, found.names

    Args:
        weights: a weights file, checkpoint or exported model, or a list of them for an ensemble. By default the
            bundled weights.
        conf: only scores above this are kept. By default each class's stored threshold, else 0.25.
        classes: the names of the classes to keep. By default all.
        max_detections: the most boxes per image. By default there is no cap.
        exclusive: whether an object gets one box, of one class. By default yes, unless the model is another tool's.
        gsd: the sources' metres per pixel, where they do not say or are wrong.
        value_range: the source values that map to black and white. By default the weights', else each source's own.
        size: the long side at which a frame is seen. Other sources are zoomed by its ratio to the weights' own.
        tile: "auto" follows the scale rule, and "off" sees every image whole at `size`. A number always gives tiles
            of that side, seen at full resolution or, if `size` is given, at `size`.
        tta: also look at other sizes and at mirror images.
        classifier: the file of a crop classifier that rescores the detections.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        precision: "float32", which is exact, "bfloat16", "float16" or "int8". By default INT8 on a CPU where the
            weights' validation allowed it, else the fastest that the device has.
        skip: whether to skip empty ground. By default on a CPU where the weights' validation allowed it, unless a
            float precision is named or `conf` is under half of the weights' own.
        batch: images or tiles per pass. By default what suits the device.
        runtime: for an exported model, "openvino", "onnxruntime" or "tensorrt". By default the fastest installed.
        scoring: follow the benchmarks' rules; see `for_scoring`.

    Attributes:
        classes: the class names, which `Detections.labels` index.
        spec: the description of the weights; in an ensemble, of those with the largest size.
        size, device, bands, value_range: those in use.
    """

    def __init__(
        self,
        weights: WeightsSource | Sequence[WeightsSource] = None,
        *,
        conf: float | None = None,
        classes: ClassNames | None = None,
        max_detections: int | None = None,
        exclusive: bool | None = None,
        gsd: float | None = None,
        value_range: tuple[float, float] | None = None,
        size: int | None = None,
        tile: str | int = "auto",
        tta: bool = False,
        classifier: str | os.PathLike[str] | None = None,
        device: str | None = None,
        precision: str | None = None,
        skip: bool | None = None,
        batch: int | None = None,
        runtime: str | None = None,
        scoring: bool = False,
    ) -> None:
        size, tile = whole_number("size", size, PAD_MULTIPLE, MAX_SIZE), checked_tile(tile)
        self._batch = whole_number("batch", batch, 1, MAX_BATCH)
        self._max_detections = whole_number("max_detections", max_detections, 1, MAX_DETECTIONS)
        self._conf = SCORING_CONF if scoring and conf is None else checked_conf(conf)
        self._gsd = checked_gsd(gsd)
        value_range = None if value_range is None else given_range(value_range)

        self._skip, self._precision_reason, self._skipping_reason = checked_switch("skip", skip), None, None
        if scoring and precision is None:
            self._precision_reason = "scoring takes no shortcuts"
        if self._skip is not None:
            self._skipping_reason = "as asked"
        elif precision != "int8" and (scoring or precision):
            self._skip, self._skipping_reason = False, self._precision_reason or f"{precision} was asked for"
        runtimes = open_runtimes(weights, device, precision, runtime, skip=self._skip, int8=not self._precision_reason)
        specs = [each.spec for each in runtimes]
        check_members(specs)
        self._lead: Runtime = max(runtimes, key=lambda each: each.spec.preprocessing.size)
        self.spec: ModelSpec = self._lead.spec
        self._rule = ScaleRule(self.spec.preprocessing, size, tile, getattr(self._lead, "fixed_input", None))
        self.size: int = self._rule.long_side
        self.device: str = self._lead.device
        self.bands: tuple[str, ...] = self.spec.preprocessing.bands
        self.value_range: tuple[float, float] | None = value_range or self.spec.preprocessing.value_range
        self.classes: tuple[str, ...] = joint_classes([spec.classes for spec in specs])
        self._stored_thresholds = stored_thresholds(specs, self.classes)
        self._wanted = class_mask(classes, self.classes)
        self._scoring = bool(scoring)
        self._known: Callable[[Window], Detections | None] = lambda window: None
        plain = scoring or getattr(self._lead, "foreign", False)
        self._exclusive = not plain if exclusive is None else bool(exclusive)

        rescorer = None
        if classifier is not None:
            from sora_det.inference.classifier import Rescorer

            if self.bands != RGB:
                raise UserError(f"classifier: takes RGB, and the weights {', '.join(self.bands)}. Leave it out.")
            floats = None if precision == "int8" else precision
            rescorer = Rescorer(classifier, self.classes, self.spec.nms_iou, self.device, floats)
        members = [(each, 1.0 if size else relative_zoom(each.spec, self.spec)) for each in runtimes]
        self._views: MultiView = MultiView(members, self.classes, bool(tta), rescorer)

    @classmethod
    def for_scoring(cls, weights: WeightsSource | Sequence[WeightsSource] = None, **options: Any) -> Detector:
        """A detector at the same scale rule that gives what benchmarks score. The options are the constructor's.

        Scores go down to 0.001, a box may have several classes, and a frame has at most `max_detections` boxes, by
        default the weights' cap. It takes no shortcuts, unless `precision` is "int8" or `skip` is True.
        """
        return cls(weights, scoring=True, **options)

    @classmethod
    def from_network(
        cls,
        network: Network,
        spec: ModelSpec,
        *,
        device: str | None = None,
        precision: str | None = None,
        **options: Any,
    ) -> Detector:
        """A detector on a copy of a network that is already built, fused or not. The options are the constructor's."""
        from sora_det.inference.runtimes.torch_runtime import TorchRuntime

        return cls(TorchRuntime(copy.deepcopy(network), spec, device, precision), precision=precision, **options)

    @property
    def thresholds(self) -> tuple[float, ...]:
        """The score above which each class is kept."""
        return tuple(self._stored_thresholds.tolist()) if self._conf is None else (self._conf,) * len(self.classes)

    @property
    def executions(self) -> tuple[Execution, ...]:
        """How each network runs, and why."""
        views = self._views_for_thresholds()
        reason = self._skipping_reason if views is self._views else "the gate was not checked at so low a conf"
        return tuple(Execution.of(runtime, self._precision_reason, reason) for runtime, _ in views.members)

    def with_conf(self, conf: float) -> Detector:
        """This detector at another threshold. The two share their networks, so nothing is loaded."""
        return self._with(conf=conf)

    @overload
    def __call__(
        self, source: ImageInput, *, conf: float | None = ..., classes: ClassNames | None = ..., gsd: float | None = ...
    ) -> Detections: ...
    @overload
    def __call__(
        self,
        source: list[Any] | tuple[Any, ...],
        *,
        conf: float | None = ...,
        classes: ClassNames | None = ...,
        gsd: float | None = ...,
    ) -> list[Detections]: ...
    def __call__(
        self, source: Any, *, conf: float | None = None, classes: ClassNames | None = None, gsd: float | None = None
    ) -> Detections | list[Detections]:
        """The objects in a path, a file's bytes, an array, a PIL image or a `WindowReader`; for a list, a list.

        `conf`, `classes` and `gsd` replace the constructor's for this call.
        """
        several = isinstance(source, list | tuple)
        results = list(self.stream(source if several else [source], conf=conf, classes=classes, gsd=gsd))
        return results if several else results[0]

    def stream(
        self,
        sources: Iterable[ImageInput],
        *,
        conf: float | None = None,
        classes: ClassNames | None = None,
        gsd: float | None = None,
        video: bool = False,
    ) -> Iterator[Detections]:
        """One result per source, in order, while the next few are read and run.

        `sources` is drawn from in the caller's thread. An array or reader is finished with before the next source
        is drawn. A source that cannot be read raises at its turn, after all earlier results, and ends the stream.
        With `video`, the sources are one camera's frames, and a scale is kept for `FRAMES_PER_TRIAL` of them.
        """
        if isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable):
            raise UserError(f"stream takes several sources, not a {type(sources).__name__}. Put it in a list.")
        detector = self._with(conf, classes, gsd)
        decoders = 1 if self.device == "cpu" else min(os.cpu_count() or 1, 8)
        readers = as_readers(sources, decoders, self.bands, self.value_range)
        return detector._images(detector._stream_jobs(readers, FRAMES_PER_TRIAL if video else 1))

    def scan(self, source: ImageInput, start: int = 0) -> Iterator[Band]:
        """A huge image band by band, from the top, so that results can be saved and progress shown on the way.

        To go on after a stop, pass the last saved `Band.done` as `start`, with the same options. The bands that
        follow are those of an unbroken scan. Only a strip above the stop is searched again.
        """
        if self._max_detections:
            raise UserError("max_detections: a scan gives boxes before it has seen them all. Leave the limit out.")
        reader = as_reader(source, self.bands, self.value_range)
        plan = self._plan(reader)
        total = len({window.top for window in plan.windows})
        for done, (detections, _) in enumerate(self._bands(self._jobs(reader, plan, _resume_row(plan, start))), 1):
            if done > start:
                yield Band(detections, done, total)

    def search_windows(
        self, source: ImageInput, choose: Callable[[list[Window]], Iterable[Window]], start: int = 0
    ) -> Iterator[tuple[Window, Detections]]:
        """The unmerged detections of some windows, so that processes can share an image. See `with_windows`.

        `choose` picks among the windows that `scan` would search from `start`.
        """
        reader = as_reader(source, self.bands, self.value_range)
        plan = self._plan(reader)
        row, places = _resume_row(plan, start), {window: place for place, window in enumerate(plan.windows)}
        chosen = choose([window for window in plan.windows if window.top + window.height > row])
        jobs = (_Job(plan, places[window], read_window(reader, window, len(self.bands))) for window in chosen)
        return ((job.window, detections) for job, detections in self._searched(jobs))

    def with_windows(self, known: Callable[[Window], Detections | None]) -> Detector:
        """This detector for one image, of which it searches only the windows that `known` has no detections for."""
        other = self._with()
        other._known = known
        return other

    def _with(self, conf: float | None = None, classes: ClassNames | None = None, gsd: float | None = None) -> Detector:
        other = copy.copy(self)
        other._conf = self._conf if conf is None else checked_conf(conf)
        other._wanted = self._wanted if classes is None else class_mask(classes, self.classes)
        other._gsd = checked_gsd(gsd) or self._gsd
        return other

    def _views_for_thresholds(self) -> MultiView:
        """Someone who lowers `conf` is after faint objects, which a gate may dismiss."""
        members, lowered = self._views.members, (np.array(self.thresholds) < self._stored_thresholds / 2)[self._wanted]
        by_default = self._skip is None and any(isinstance(runtime, SkippingRuntime) for runtime, _ in members)
        if not by_default or self._scoring or not lowered.any():
            return self._views
        return replace(self._views, members=[(without_skipping(runtime), zoom) for runtime, zoom in members])

    def _plan(self, reader: WindowReader) -> Plan:
        source = SourceFacts.of(reader, self._gsd)
        trained = self.spec.preprocessing.scale
        # The boxes of points have one size, whatever the object's.
        if trained is None or self.spec.geometry == "point" or not _has_sides(trained, self.spec.classes):
            return self._rule.plan(source)
        return self._rule.plan(source, Trial(trained, reader.shape, partial(self._try_window, reader)).infer)

    def _try_window(self, reader: WindowReader, window: Window) -> Detections | None:
        """One plain pass of the lead network, which no option changes."""
        if (pixels := read_window(reader, window, len(self.bands))) is None:
            return None
        [found] = MultiView([(self._lead, 1)], self.spec.classes).detect([pixels], window.shape, TRIAL_SCORE, None)
        return rescale(one_per_object(found), pixels.shape[:2], (window.height, window.width))

    def _stream_jobs(self, readers: Iterable[WindowReader], sources_per_plan: int) -> Iterator[_Job]:
        planned = None
        for index, reader in enumerate(readers):
            if (key := (index // sources_per_plan, reader.shape, getattr(reader, "gsd", None))) != planned:
                planned, plan = key, self._plan(reader)
            yield from self._jobs(reader, plan)

    def _jobs(self, reader: WindowReader, plan: Plan, skip_above: float = 0) -> Iterator[_Job]:
        for place, window in enumerate(plan.windows):
            if window.top + window.height <= skip_above:
                yield _Job(plan, place, None)
            elif (known := self._known(window)) is not None:
                yield _Job(plan, place, None, known)
            else:
                yield _Job(plan, place, read_window(reader, window, len(self.bands)))

    def _images(self, jobs: Iterable[_Job]) -> Iterator[Detections]:
        bands = []
        for detections, is_last in self._bands(jobs):
            bands.append(detections)
            if is_last:
                found = best_first(concatenate(bands, self.classes, self.spec.geometry))[: self._max_detections]
                yield replace(found, skipped=fmean(band.skipped for band in bands))
                bands = []

    def _bands(self, jobs: Iterable[_Job]) -> Iterator[tuple[Detections, bool]]:
        """What is finished after each row of windows, and whether that row is its image's last."""
        thresholds = np.where(self._wanted, self.thresholds, np.inf).astype(np.float32)
        skipped = []
        for ((scale, windows), place, *_), detections in self._searched(jobs):
            skipped.append(detections.skipped)
            following = windows[place + 1].top if place + 1 < len(windows) else math.inf
            if len(windows) > 1:
                if place == 0:
                    merger = Merger(windows, self.classes, self.spec.geometry, exclusive=self._exclusive)
                merger.add(windows[place], detections)
                if following == windows[place].top:
                    continue
                detections = merger.finish(following)
            elif self._exclusive:
                detections = one_per_object(detections)
            kept = detections[detections.scores > thresholds[detections.labels]]
            yield replace(kept, scale=scale, skipped=fmean(skipped)), following == math.inf
            skipped = []

    def _searched(self, jobs: Iterable[_Job]) -> Iterator[tuple[_Job, Detections]]:
        batches = batched(jobs, _batch_key, lambda job: self._batch or self._lead.batch_size(job.window.shape))
        for results in ordered_map(self._detect_batch, batches, self._lead.streams, self._lead.enter_stream):
            yield from results

    def _detect_batch(self, jobs: list[_Job]) -> list[tuple[_Job, Detections]]:
        window, images = jobs[0].window, [job.pixels for job in jobs if job.pixels is not None]
        if not images:
            empty = Detections.empty(self.classes, self.spec.geometry)
            return [(job, empty if job.known is None else job.known) for job in jobs]
        min_score = float(np.array(self.thresholds)[self._wanted].min())
        if self._views.votes or len(jobs[0].plan.windows) > 1:
            min_score = min(min_score, MIN_VOTE)
        results = self._views_for_thresholds().detect(images, window.shape, min_score, self._limit(jobs[0]))
        read, whole = images[0].shape[:2], (window.height, window.width)
        return [
            (job._replace(pixels=None), rescale(detections, read, whole))
            for job, detections in zip(jobs, results, strict=True)
        ]

    def _limit(self, job: _Job) -> int | None:
        """The most boxes of one window. The weights' cap holds for a frame; a tile gets as many for its area."""
        if not self._scoring:
            return None
        frame_area = max(self.size, self.spec.preprocessing.size) ** 2 * (9 / 16 if len(job.plan.windows) > 1 else 1)
        frames = math.prod(job.window.shape) / frame_area
        return self._max_detections or math.ceil(self.spec.max_detections * max(frames, 1))


def _resume_row(plan: Plan, start: int) -> float:
    """The boxes that were waiting at a scan's stop come back by running the windows that reach below this row."""
    tops = [*sorted({window.top for window in plan.windows}), math.inf]
    if not 0 <= start < len(tops):
        raise UserError(f"start {start}: this scan has {len(tops) - 1} steps. Resume with the options it began with.")
    return tops[start] - _RESUME_ROWS / min(plan.scale.zoom, 1)


def _has_sides(trained: Scale, classes: tuple[str, ...]) -> bool:
    return len(trained.object_sides) == len(classes) and any(trained.object_sides)


def _batch_key(job: _Job) -> object:
    """What the jobs of one batch have in common."""
    return job.window[2:5], len(job.plan.windows) > 1, None if job.pixels is None else job.pixels.shape
