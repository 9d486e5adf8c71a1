"""Detection in a batch of windows: each network of an ensemble, test-time augmentation (TTA), and the classifier."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from sora_det.geometry.detections import Detections, rescale, suppress
from sora_det.geometry.resize import PAD_MULTIPLE, Shape, fitted_shape
from sora_det.inference.fusion import weighted_box_fusion
from sora_det.inference.runtimes.loading import Runtime

if TYPE_CHECKING:
    from sora_det.inference.classifier import Rescorer

TTA_ZOOMS = (1.3, 1.3 * 0.83, 1.3 * 0.67)
CANDIDATES_PER_DETECTION = 20
MIN_CANDIDATES = 10_000


@dataclass(frozen=True)
class MultiView:
    """Runs every view of a window, and fuses their detections.

    Attributes:
        members: each network, and the size at which it sees a window, relative to the window's `shape`.
        classes: those of all members.
    """

    members: Sequence[tuple[Runtime, float]]
    classes: tuple[str, ...]
    tta: bool = False
    rescorer: Rescorer | None = None

    @property
    def votes(self) -> bool:
        """Whether a score is a mean over several views."""
        return self.tta or len(self.members) > 1

    def detect(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        """Each image's detections, or the best `limit` of them, in its own pixels."""
        mirrored = [cv2.flip(image, 1).reshape(image.shape) for image in images] if self.tta else []
        views = []
        for runtime, zoom in self.members:
            for extra in TTA_ZOOMS if self.tta else (1,):
                seen = _zoomed(shape, zoom * extra, whole_strides=self.tta)
                views.append(_detect(runtime, images, seen, min_score, limit))
                if mirrored:
                    detections = _detect(runtime, mirrored, seen, min_score, limit)
                    views.append([_mirror(each, images[0].shape[1]) for each in detections])
        results = views[0]
        if self.votes:
            results = [
                weighted_box_fusion(predictions, self.classes)[:limit] for predictions in zip(*views, strict=True)
            ]
        if self.rescorer:
            results = [self.rescorer(*pair)[:limit] for pair in zip(images, results, strict=True)]
        return results


def candidate_limit(detections: int) -> int:
    """How many candidates go into an NMS that keeps this many boxes."""
    return max(CANDIDATES_PER_DETECTION * detections, MIN_CANDIDATES)


def _zoomed(shape: Shape, zoom: float, *, whole_strides: bool) -> Shape:
    step = PAD_MULTIPLE if whole_strides else 1
    return fitted_shape(shape, max(1, math.floor(max(shape) * zoom / step + 0.5)) * step)


def _detect(
    runtime: Runtime, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
) -> list[Detections]:
    results = []
    for candidates in runtime.candidates(images, shape, min_score, limit and candidate_limit(limit)):
        detections = suppress(replace(candidates, geometry=runtime.spec.geometry), runtime.spec.nms_iou, limit)
        visible = detections.kind.areas(detections.kind.crop(detections.boxes, np.array([0, 0, *shape[::-1]]))) > 0
        results.append(rescale(detections[visible], shape, images[0].shape[:2]))
    return results


def _mirror(detections: Detections, width: int) -> Detections:
    return replace(detections, boxes=detections.kind.mirror(detections.boxes, width))
