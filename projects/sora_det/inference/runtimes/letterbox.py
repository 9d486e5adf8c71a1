"""Feeding Ultralytics' exports and reading their output, so that they give the boxes that its `predict` gives."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import PAD_VALUE, Shape
from sora_det.inference.runtimes.candidates import best_above
from sora_det.weights.exports import Export

logger = logging.getLogger("sora_det")


class Letterbox:
    """Resizes bilinearly, centres the image in the padding, and keeps each anchor's best class."""

    def __init__(self, export: Export) -> None:
        assert export.ultralytics is not None
        self._path, self._classes, self._layout = export.path, export.spec.classes, export.ultralytics
        self._warned: set[str] = set()

    def candidates(
        self,
        run: Callable[[np.ndarray], Sequence[np.ndarray]],
        images: Sequence[np.ndarray],
        shape: Shape,
        min_score: float,
        limit: int | None,
    ) -> list[Detections]:
        """As `Runtime.candidates`. `run` gives the graph's outputs for a uint8 `(B, H, W, channels)` canvas."""
        layout = self._layout
        height, width = self._fit(images[0].shape[:2], shape)
        frame = layout.frame or (height + -height % layout.stride, width + -width % layout.stride)
        top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
        shift = np.array([left, top] * 2, np.float32)
        scale = np.array([shape[1] / width, shape[0] / height] * 2, np.float32)
        results, batch = [], layout.batch or 1
        for start in range(0, len(images), batch):
            canvas, part = np.full((batch, *frame, layout.channels), PAD_VALUE, np.uint8), images[start : start + batch]
            for place, image in zip(canvas, part, strict=False):
                pixels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if layout.channels == 1 else image
                place[top : top + height, left : left + width] = np.atleast_3d(cv2.resize(pixels, (width, height)))
            for output in run(canvas)[0][: len(part)]:
                read = self._read_rows if layout.gives_rows else self._read_anchors
                boxes, scores, labels = read(output.astype(np.float32, copy=False), min_score, limit)
                results.append(Detections((boxes - shift) * scale, scores, labels, self._classes))
        return results

    def _fit(self, source: Shape, shape: Shape) -> Shape:
        """`shape`, or the largest that a fixed input holds."""
        frame = self._layout.frame
        if frame is None or (shape[0] <= frame[0] and shape[1] <= frame[1]):
            return shape
        if max(shape) > max(frame):
            self._warn(f"takes only {frame[1]} x {frame[0]} px, so larger inputs are shrunk to that", "dynamic=True")
        ratio = min(frame[0] / source[0], frame[1] / source[1])
        return max(1, round(source[0] * ratio)), max(1, round(source[1] * ratio))

    def _read_anchors(self, output: np.ndarray, min_score: float, limit: int | None) -> tuple[np.ndarray, ...]:
        """`(4 + C, A)`: each anchor's centre, width and height, and class scores."""
        if output.shape[:-1] != (4 + len(self._classes),):
            raise ValueError(f"its output has shape {output.shape}, and it names {len(self._classes)} classes")
        scores = output[4:].max(0)
        picked = best_above(scores, min_score, limit)
        rows = output[:, picked].T
        centres, halves = rows[:, :2], rows[:, 2:4] / 2
        return np.hstack([centres - halves, centres + halves]), scores[picked], rows[:, 4:].argmax(1)

    def _read_rows(self, output: np.ndarray, min_score: float, limit: int | None) -> tuple[np.ndarray, ...]:
        """`(N, 6)`: xyxy, score and label, after the graph's own NMS or top-k."""
        if output.shape[1:] != (6,) or not 0 <= output[:, 5].min() <= output[:, 5].max() < len(self._classes):
            raise ValueError(f"its output is not boxes of {len(self._classes)} classes")
        if min_score < self._layout.min_score:
            self._warn(f"drops scores below {self._layout.min_score:g} itself, which also lowers its AP", "conf=0.001")
        if (output[:, 4] > min_score).all() and (limit is None or limit > len(output)):
            self._warn(f"gives at most {len(output)} boxes for each image or tile, and one has more", "max_det=3000")
        rows = output[best_above(output[:, 4], min_score, limit)]
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64)

    def _warn(self, fault: str, option: str) -> None:
        if option not in self._warned:
            self._warned.add(option)
            logger.warning("%s: %s. To lift that, add %s to `yolo export`.", self._path, fault, option)
