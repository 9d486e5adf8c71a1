"""Inferring a source's scale from the sizes of the objects that a few windows show at a few zooms.

A network finds objects over a wide range of sizes and boxes them truly, but misses those that it sees too small. So
each object is counted at the coarsest zoom that shows it large enough, weighted by how little of the source that
zoom's windows cover. The weighted median of the sizes, relative to those of training, then chooses the zoom.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import PAD_MULTIPLE, Shape
from sora_det.inference.tiling.grid import Window
from sora_det.weights.spec import Scale

MIN_SCORE = 0.4
LEAST_SIZE = 0.8
"""Of the median object, relative to training's. Below this a larger zoom finds clearly more."""
LEAST_CHIP_SIZE = 0.5
"""The same for weights trained on chips, whose own chips get no trial: a mosaic of them must keep their zoom."""
DOUBTFUL_SIZE = 0.5
"""A photo whose median object, seen whole, lies between this and `LEAST_SIZE` may be a frame or a mosaic."""
GREATEST_SIZE = 3.0
EVIDENCE = 2.5
"""The sum of scores that it takes to leave the weights' usual zoom. A few false alarms must not."""
FRAME_EVIDENCE = 0.6
"""The same for seeing a photo whole, as training did."""

_WINDOWS, _SIDE = 6, 288
_MAX_TRIES = 48
_WHOLE_PIXELS = 1.5 * _WINDOWS * _SIDE**2
_COARSER = 3
_PLASTIC = 1.324717957244746  # steps of its inverse powers spread any number of points evenly over a square


class Inferred(NamedTuple):
    """A trial's result. If `doubtful`, the zoom that shows the photo whole is about as likely."""

    zoom: float
    doubtful: bool = False


class _Sample(NamedTuple):
    """The objects found at one zoom. `sizes` are relative to training's at zoom 1, and each stands for `weight`."""

    zoom: float
    sizes: np.ndarray
    scores: np.ndarray
    weight: float


@dataclass(frozen=True)
class Trial:
    """A trial on a source of `shape`. It costs about two frames, however large the source.

    Attributes:
        detect: a window's objects above `MIN_SCORE`, one box each, in its own pixels; None for nodata.
    """

    trained: Scale
    shape: Shape
    detect: Callable[[Window], Detections | None]

    def infer(self, as_frame: float | None) -> Inferred | None:
        """The weights' usual zoom times a power of 2, or `as_frame`, which shows a photo whole. None without evidence.

        The steps are coarse and the accepted range wide, so that parts of one scene get the same zoom.
        """
        usual, least = self.trained.zoom, LEAST_SIZE if self.trained.frames else LEAST_CHIP_SIZE
        samples = [self._sample(as_frame or usual / _COARSER), self._sample(usual)]
        size, evidence = _median_size(samples)
        if evidence < EVIDENCE and self._fits(2 * usual):
            size, evidence = _median_size([*samples, self._sample(2 * usual)])
        if as_frame and evidence >= FRAME_EVIDENCE and size * as_frame >= least:
            return Inferred(as_frame)
        if evidence < EVIDENCE:
            return None
        if size * usual < least:
            return Inferred(2 * usual)
        halvings = max(0, math.ceil(math.log2(size * usual / GREATEST_SIZE)))
        return Inferred(usual / 2**halvings, as_frame is not None and size * as_frame >= DOUBTFUL_SIZE)

    def _fits(self, zoom: float) -> bool:
        return math.prod(self.shape) * zoom**2 <= _WHOLE_PIXELS

    def _sample(self, zoom: float) -> _Sample:
        trained_sides, sizes, scores, searched = np.array(self.trained.object_sides), [], [], 0
        for window in self._windows(zoom):
            searched += window.height * window.width
            if (detections := self.detect(window)) is not None:
                detections = detections[self._uncut(detections, window) & (trained_sides[detections.labels] > 0)]
                sizes.append(detections.kind.sides(detections.boxes) / trained_sides[detections.labels])
                scores.append(detections.scores)
                if len(scores) == _WINDOWS:
                    break
        return _Sample(zoom, np.hstack([[], *sizes]), np.hstack([[], *scores]), math.prod(self.shape) / searched)

    def _windows(self, zoom: float) -> Iterator[Window]:
        """The whole source if it is small at this zoom, else a series of which any first few are spread over it."""
        side = max(_SIDE, math.ceil(6 * min(max(self.trained.object_sides), 128) / PAD_MULTIPLE) * PAD_MULTIPLE)
        height, width = self.shape if self._fits(zoom) else (min(math.ceil(side / zoom), each) for each in self.shape)
        seen = max(1, round(height * zoom)), max(1, round(width * zoom))
        for step in range(1 if (height, width) == self.shape else _MAX_TRIES):
            down, across = (0.5 + step / _PLASTIC**2) % 1, (0.5 + step / _PLASTIC) % 1
            top, left = round(down * (self.shape[0] - height)), round(across * (self.shape[1] - width))
            yield Window(top, left, height, width, seen)

    def _uncut(self, detections: Detections, window: Window) -> np.ndarray:
        """bool: the objects that do not touch an edge of the window beyond which the source goes on."""
        bounds, margin = detections.kind.bounds(detections.boxes), 2 / window.scale
        gaps = np.hstack([bounds[:, :2], [window.width, window.height] - bounds[:, 2:]])
        right, bottom = window.left + window.width, window.top + window.height
        inner = np.array([window.left > 0, window.top > 0, right < self.shape[1], bottom < self.shape[0]])
        return ~((gaps < margin) & inner).any(1)


def _median_size(samples: list[_Sample]) -> tuple[float, float]:
    """The weighted median of the sizes, and the sum of the scores behind it. Samples come coarsest first."""
    sizes, scores, weights, ceiling = [], [], [], math.inf
    for sample in samples:
        floor = 0 if sample is samples[-1] else LEAST_SIZE / sample.zoom
        own = (floor <= sample.sizes) & (sample.sizes < ceiling)
        sizes.append(sample.sizes[own])
        scores.append(sample.scores[own])
        weights.append(sample.scores[own] * sample.weight)
        ceiling = floor
    pooled = np.concatenate(sizes)
    if not len(pooled):
        return math.nan, 0
    order = np.argsort(pooled)
    totals = np.cumsum(np.concatenate(weights)[order])
    return float(pooled[order][np.searchsorted(totals, totals[-1] / 2)]), float(np.concatenate(scores).sum())
