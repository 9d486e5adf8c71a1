"""Running any network only where a gate is open.

Scores move with the context that the network sees, and context is most of a patch. So a first pass gives much of it
only to likely objects. Other open places get enough to dismiss them, and a second pass looks again, widely, at each
object among those that is near its threshold or cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.boxes import area, intersection
from sora_det.geometry.detections import Detections, best_first, concatenate
from sora_det.geometry.resize import Shape, resize, to_canvas
from sora_det.inference.ensemble import stored_thresholds
from sora_det.inference.skipping.patches import assemble, context, open_boxes, pack, plan_patches
from sora_det.weights.exports import Export
from sora_det.weights.skipping import CELL

if TYPE_CHECKING:
    from sora_det.inference.runtimes.loading import Model, Runtime

NARROW, WIDE = 16, 56
"""The least context, in pixels, around an open cell, and around a likely or doubtful object."""
LIKELY = 2.0
"""The logit above which a cell probably holds an object."""
CROWDED = 0.5
"""If a pass would be over this share of the input, that is seen whole: little is saved, and scores would move."""
DOUBT = 0.5, 0.2
"""A score is doubtful from the first times its class's threshold, to the second above that threshold."""

_FULL, _LEAST_STRIP = 0.9, 64
_ENOUGH = 40  # context that needs no second pass
_CUT = 2  # a box this near to a patch's edge may go on beyond it
_ALIKE = 8  # views whose context differs by less are both kept, for NMS to settle


class _Views(NamedTuple):
    """Candidates in the input's pixels, and the context with which each was seen."""

    candidates: Detections
    contexts: np.ndarray


class SkippingRuntime:
    """A `Runtime` that shows `dense` only the places where `gate`'s logits are above `threshold`.

    An input's result depends on that input alone.
    """

    def __init__(self, dense: Runtime, gate: Callable[[np.ndarray], np.ndarray], threshold: float) -> None:
        self.dense, self._gate, self._threshold = dense, gate, threshold
        self.spec, self.device, self.streams = dense.spec, dense.device, dense.streams
        self._thresholds = stored_thresholds([self.spec], self.spec.classes)

    def __getattr__(self, name: str) -> Any:
        """What else `dense` tells of itself, such as its precision."""
        return getattr(object.__getattribute__(self, "dense"), name)

    def enter_stream(self) -> None:
        self.dense.enter_stream()

    def batch_size(self, shape: Shape) -> int:
        return 1

    def candidates(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        results = []
        for image in (resize(each, shape) for each in images):
            patches = None if self._is_full(image) else first_patches(self._gate(image), self._threshold)
            found = None if patches is None else self._search(to_canvas([image], shape)[0], patches, min_score, limit)
            results.append(self.dense.candidates([image], shape, min_score, limit)[0] if found is None else found)
        return results

    def _is_full(self, image: np.ndarray) -> bool:
        """Whether a strip across the middle is open nearly all over. A crowd thus pays for a fifth of the gate."""
        rows = len(image) // 5
        strip = image[2 * rows : 3 * rows]
        return rows >= _LEAST_STRIP and first_patches(self._gate(strip), self._threshold, _FULL) is None

    def _search(self, image: np.ndarray, patches: np.ndarray, min_score: float, limit: int | None) -> Detections | None:
        """None if the padded input is better seen whole."""
        shape = image.shape[:2]
        least = min(min_score, DOUBT[0] * self._thresholds.min())
        views = [self._look(image, patches, least, limit)]
        if len(doubtful := self._doubtful(views[0])):
            wider = plan_patches(doubtful, WIDE, shape)
            if _too_large(wider, shape, CROWDED):
                return None
            views.append(self._look(image, wider, least, limit))
            again, contexts = views[1]
            cut = again[(contexts < _CUT) & (again.scores > self._thresholds[again.labels])]
            if intersection(cut.bounds[:, None], doubtful).any():  # an object far larger than what the gate saw of it
                return None
            patches = np.vstack([patches, wider])
        found = concatenate([each.candidates for each in views], self.spec.classes)
        contexts = np.concatenate([each.contexts for each in views])
        best = np.full(len(found), -np.inf)
        for patch in patches:
            best = np.maximum(best, context(found.bounds, patch, shape))
        kept = (contexts >= _CUT) & (contexts >= np.minimum(best - _ALIKE, WIDE)) & (found.scores > min_score)
        return replace(best_first(found[kept])[:limit], skipped=_uncovered(patches, shape))

    def _look(self, image: np.ndarray, patches: np.ndarray, min_score: float, limit: int | None) -> _Views:
        """One pass of the network over the patches."""
        if not len(patches):
            return _Views(Detections.empty(self.spec.classes, self.spec.geometry), np.zeros(0))
        places, shape = pack(patches)
        [found] = self.dense.candidates([assemble(image, patches, places, shape)], shape, min_score, limit)
        found = replace(found, geometry=self.spec.geometry)
        centres, parts, contexts = found.points.clip(0, np.array(shape[::-1]) - 1), [], []
        for patch, place in zip(patches, places, strict=True):
            part = found[((centres >= place[:2]) & (centres < place[2:])).all(1)]
            parts.append(replace(part, boxes=part.kind.shift(part.boxes, *(patch - place)[:2]).astype(np.float32)))
            contexts.append(context(parts[-1].bounds, patch, image.shape[:2]))
        return _Views(concatenate(parts, self.spec.classes), np.concatenate(contexts))

    def _doubtful(self, views: _Views) -> np.ndarray:
        """The bounds of the objects that more context could change."""
        found, contexts = views
        thresholds = self._thresholds[found.labels]
        order = np.argsort(-found.scores, kind="stable")
        order = order[(found.scores > DOUBT[0] * thresholds)[order]]
        order = order[found.kind.nms(found.boxes[order], np.zeros(len(order), np.int64), 0.5)]
        unsure = (found.scores < thresholds + DOUBT[1]) | (contexts < _CUT)
        return found.bounds[order[(unsure & (contexts < _ENOUGH))[order]]]


def with_skipping(dense: Runtime, model: Model, skip: bool | None) -> Runtime:
    """`dense`, the runtime of `model`, behind the model's gate if it is to be used.

    With None, that is on a CPU if validation allowed it. A GPU's pass is over before the gate's would be.
    """
    stored = model.spec.skipping
    if skip is None:
        skip = bool(stored and stored.enabled) and dense.device == "cpu" and not isinstance(model, Export)
    if not skip:
        return dense
    if isinstance(model, Export):
        raise UserError(f"{model.path}: an exported model cannot skip empty ground. Leave --skip out.")
    if stored is None:
        raise UserError(
            f"{model.path}: has no gate for skipping empty ground. Add one with `sora-det calibrate`, "
            "or leave --skip out."
        )
    from sora_det.inference.skipping.gate import GateRunner

    return SkippingRuntime(dense, GateRunner(model), stored.threshold)


def without_skipping(runtime: Runtime) -> Runtime:
    return runtime.dense if isinstance(runtime, SkippingRuntime) else runtime


def first_patches(logits: np.ndarray, threshold: float, most: float = CROWDED) -> np.ndarray | None:
    """The patches of the first pass, or None if they cover over the share `most`. NaN opens its cell."""
    is_open, shape = ~(logits <= threshold), (logits.shape[0] * CELL, logits.shape[1] * CELL)
    if is_open.mean() > most:
        return None
    likely = open_boxes(logits > max(threshold, LIKELY)) * CELL + np.array([-1, -1, 1, 1]) * (WIDE - NARROW)
    patches = plan_patches(np.vstack([likely, open_boxes(is_open) * CELL]), NARROW, shape)
    return None if _too_large(patches, shape, most) else patches


def _too_large(patches: np.ndarray, shape: Shape, share: float) -> bool:
    most = share * math.prod(shape)
    return area(patches).sum() > most or (len(patches) > 0 and math.prod(pack(patches)[1]) > most)


def _uncovered(patches: np.ndarray, shape: Shape) -> float:
    covered = np.zeros((shape[0] // CELL, shape[1] // CELL), bool)
    for left, top, right, bottom in (patches // CELL).tolist():
        covered[top:bottom, left:right] = True
    return float(1 - covered.mean())
