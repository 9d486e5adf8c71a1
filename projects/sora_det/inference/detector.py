"""From pixels to boxes."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIZE
from sora_det.common.pipeline import batched, ordered_map
from sora_det.geometry.detections import Detections, best_first, concatenate
from sora_det.geometry.resize import PAD_MULTIPLE, Shape, rescale_boxes
from sora_det.inference.fusion import joint_classes
from sora_det.inference.inputs import ImageInput, as_reader, as_readers, read_window
from sora_det.inference.runtimes.loading import Runtime, WeightsSource, open_runtimes
from sora_det.inference.tiling.grid import MIN_TILE, Window, loses_small_objects, plan_windows
from sora_det.inference.tiling.merging import Merger
from sora_det.inference.tiling.windows import Band, WindowReader
from sora_det.inference.tta import MultiView
from sora_det.weights.spec import ModelSpec

if TYPE_CHECKING:
    from sora_det.models.detectors.network import Network

MIN_VOTE = 0.05
"""Where several views vote on a score, boxes down to this take part even if `conf` is higher."""
MAX_BATCH = 256
MAX_DETECTIONS = 1_000_000

_RESUME_ROWS = 2048


class _Job(NamedTuple):
    """One window of an image. `windows` are all of that image's."""

    windows: list[Window]
    place: int
    pixels: np.ndarray | None

    @property
    def window(self) -> Window:
        return self.windows[self.place]


class Detector:
    """Finds objects in images of any size.

    >>> found = Detector()("photo.jpg")
    >>> found.boxes, found.scores, found.names

    Args:
        weights: a weights file, checkpoint or exported model, or a list of them for an ensemble. By default the
            bundled weights.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        size: the long side at which a whole image is seen. By default the one stored in the weights.
        tile: "auto" cuts an image into tiles when shrinking it would lose small objects, and "off" never does.
            A number always gives tiles of that side, seen at full resolution or, if `size` is given, at `size`.
        conf: only scores above this are kept.
        max_detections: the most boxes per image. By default the weights' limit, which for tiles grows with the area.
        tta: also look at other sizes and at mirror images.
        classifier: the file of a crop classifier that rescores the detections.
        precision: "float32", "bfloat16" or "float16". By default the fastest that the device has.
        batch: images or tiles per pass. By default what suits the device.
        runtime: for an exported model, "openvino", "onnxruntime" or "tensorrt". By default the fastest installed.

    Attributes:
        classes: the class names, which `Detections.labels` index.
        size: the long side in use.
        device: the device in use.
    """

    def __init__(
        self,
        weights: WeightsSource | Sequence[WeightsSource] = None,
        *,
        device: str | None = None,
        size: int | None = None,
        tile: str | int = "auto",
        conf: float = 0.25,
        max_detections: int | None = None,
        tta: bool = False,
        classifier: str | os.PathLike[str] | None = None,
        precision: str | None = None,
        batch: int | None = None,
        runtime: str | None = None,
    ) -> None:
        self._given_size = _whole_number("size", size, PAD_MULTIPLE, MAX_SIZE)
        self._batch = _whole_number("batch", batch, 1, MAX_BATCH)
        self._max_detections = _whole_number("max_detections", max_detections, 1, MAX_DETECTIONS)
        if tile is None or (isinstance(tile, str) and tile not in ("auto", "off")):
            raise UserError(f'tile {tile!r}: is unknown. Give "auto", "off" or the side of a tile in pixels.')
        self._tile = _whole_number("tile", None if isinstance(tile, str) else tile, MIN_TILE, MAX_SIZE) or tile
        self._conf = _threshold(conf)

        runtimes = open_runtimes(weights, device, precision, runtime)
        sizes = [self._given_size or runtime.spec.preprocessing.size for runtime in runtimes]
        self._lead: Runtime = runtimes[sizes.index(max(sizes))]
        self.size: int = max(sizes)
        self.device: str = self._lead.device
        # A smaller size asks for speed, and must not bring on tiles.
        self._usual_size: int = max(self.size, self._lead.spec.preprocessing.size)
        self.classes: tuple[str, ...] = joint_classes([runtime.spec.classes for runtime in runtimes])
        rescorer = None
        if classifier is not None:
            from sora_det.inference.classifier import Rescorer

            rescorer = Rescorer(classifier, self.classes, self._lead.spec.nms_iou, self.device, precision)
        members = [(runtime, each / self.size) for runtime, each in zip(runtimes, sizes, strict=True)]
        self._views: MultiView = MultiView(members, self.classes, bool(tta), rescorer)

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

    def with_conf(self, conf: float) -> Detector:
        """This detector at another threshold. The two share their networks, so nothing is loaded."""
        other = copy.copy(self)
        other._conf = _threshold(conf)
        return other

    @overload
    def __call__(self, source: ImageInput) -> Detections: ...
    @overload
    def __call__(self, source: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, source: Any) -> Detections | list[Detections]:
        """The objects in a path, an RGB array, a PIL image or a `WindowReader`; for a list of them, a list."""
        if isinstance(source, list | tuple):
            return list(self.stream(source))
        [detections] = self.stream([source])
        return detections

    def stream(self, sources: Iterable[ImageInput]) -> Iterator[Detections]:
        """One result per source, in order, while the next few are read and run.

        `sources` is drawn from in the caller's thread. An array or reader is finished with before the next source
        is drawn. A source that cannot be read raises at its turn, after all earlier results, and ends the stream.
        """
        if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable):
            raise UserError(f"stream takes several sources, not a {type(sources).__name__}. Put it in a list.")
        readers = as_readers(sources, decoders=1 if self.device == "cpu" else min(os.cpu_count() or 1, 8))
        return self._images(job for reader in readers for job in _jobs(reader, self._plan(reader.shape)))

    def scan(self, source: ImageInput, start: int = 0) -> Iterator[Band]:
        """A huge image band by band, from the top, so that results can be saved and progress shown on the way.

        To go on after a stop, pass the last saved `Band.done` as `start`, with the same options. The bands that
        follow are those of an unbroken scan. Only a strip above the stop is looked at again.
        """
        if self._max_detections:
            raise UserError("max_detections: a scan gives boxes before it has seen them all. Leave the limit out.")
        reader = as_reader(source)
        windows = self._plan(reader.shape)
        tops = sorted({window.top for window in windows})
        if not 0 <= start <= len(tops):
            raise UserError(f"start {start}: this scan has {len(tops)} steps. Resume with the options it began with.")
        if start == len(tops):
            return
        # The boxes that were waiting at the stop come back by running the windows that reach down to near it.
        jobs = _jobs(reader, windows, skip_above=tops[start] - _RESUME_ROWS)
        for done, (detections, _) in enumerate(self._bands(jobs), 1):
            if done > start:
                yield Band(detections, done, len(tops))

    def _plan(self, shape: Shape) -> list[Window]:
        scale = min(1, self._usual_size / (self._lead.spec.preprocessing.source_size or 1))
        whole = self._tile == "auto" and not loses_small_objects(shape, self._usual_size, scale)
        return plan_windows(shape, self.size, "off" if whole else self._tile, self._given_size, scale)

    def _images(self, jobs: Iterable[_Job]) -> Iterator[Detections]:
        bands = []
        for detections, is_last in self._bands(jobs):
            bands.append(detections)
            if is_last:
                yield best_first(concatenate(bands, self.classes))[: self._max_detections]
                bands = []

    def _bands(self, jobs: Iterable[_Job]) -> Iterator[tuple[Detections, bool]]:
        """What is finished after each row of windows, and whether that row is its image's last."""
        batches = batched(jobs, _kind, lambda job: self._batch or self._lead.batch_size(job.window.shape))
        for results in ordered_map(self._detect_batch, batches, self._lead.streams, self._lead.enter_stream):
            for (windows, place, _), detections in results:
                following = windows[place + 1].top if place + 1 < len(windows) else math.inf
                if len(windows) > 1:
                    if place == 0:
                        merger = Merger(windows, self.classes)
                    merger.add(windows[place], detections)
                    if following == windows[place].top:
                        continue
                    detections = merger.finish(following)
                yield detections[detections.scores > self._conf], following == math.inf

    def _detect_batch(self, jobs: list[_Job]) -> list[tuple[_Job, Detections]]:
        window, images = jobs[0].window, [job.pixels for job in jobs if job.pixels is not None]
        if not images:
            return [(job, Detections.empty(self.classes)) for job in jobs]
        votes = self._views.votes or len(jobs[0].windows) > 1
        results = self._views.detect(
            images, window.shape, min(self._conf, MIN_VOTE) if votes else self._conf, self._limit(window)
        )
        read, whole = images[0].shape[:2], (window.height, window.width)
        results = [replace(detections, boxes=rescale_boxes(detections.boxes, read, whole)) for detections in results]
        return [(job._replace(pixels=None), detections) for job, detections in zip(jobs, results, strict=True)]

    def _limit(self, window: Window) -> int:
        """The weights' limit holds for a square of side `size`; a larger tile gets as many boxes per pixel."""
        spec = self._lead.spec
        frames = window.shape[0] * window.shape[1] / self._usual_size**2
        return self._max_detections or math.ceil(spec.max_detections * max(frames, 1))


def _jobs(reader: WindowReader, windows: list[Window], skip_above: int = 0) -> Iterator[_Job]:
    for place, window in enumerate(windows):
        yield _Job(windows, place, read_window(reader, window) if window.top + window.height > skip_above else None)


def _kind(job: _Job) -> object:
    """What the jobs of one batch have in common."""
    return job.window[2:5], len(job.windows) > 1, None if job.pixels is None else job.pixels.shape


def _threshold(conf: float) -> float:
    if isinstance(conf, bool) or not isinstance(conf, Real) or not 0 <= conf <= 1:
        raise UserError(f"conf {conf!r}: is not a score. Give a number from 0 to 1, such as 0.25.")
    return float(conf)


def _whole_number(name: str, value: object, least: int, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} {value!r}: is out of range. Give a whole number from {least} to {most:,}.")
    return int(value)
