"""Feeding Ultralytics' exports and reading their output, so that they give the boxes that its `predict` gives."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from sora_det.geometry import oriented
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import PAD_VALUE, Shape
from sora_det.inference.runtimes.candidates import as_detections, best_above
from sora_det.inference.runtimes.probiou import fast_nms
from sora_det.weights.exports import Export
from sora_det.weights.ultralytics import NMS_IOU

logger = logging.getLogger("sora_det")


class Letterbox:
    """Resizes bilinearly, centres the image in the padding, and keeps each anchor's best class.

    Oriented boxes come out suppressed already, by Ultralytics' rule.
    """

    def __init__(self, export: Export) -> None:
        assert export.ultralytics is not None
        self._path, self._classes, self._layout = export.path, export.spec.classes, export.ultralytics
        self._oriented = export.spec.geometry == "oriented"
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
        source = images[0].shape[:2]
        height, width = self._fit(source, shape)
        frame = layout.frame or (height + -height % layout.stride, width + -width % layout.stride)
        top, left = (frame[0] - height) // 2, (frame[1] - width) // 2
        results, batch = [], layout.batch or 1
        for start in range(0, len(images), batch):
            canvas, part = np.full((batch, *frame, layout.channels), PAD_VALUE, np.uint8), images[start : start + batch]
            for place, image in zip(canvas, part, strict=False):
                pixels = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if layout.channels == 1 else image
                place[top : top + height, left : left + width] = np.atleast_3d(cv2.resize(pixels, (width, height)))
            for output in run(canvas)[0][: len(part)]:
                read = self._read_rows if layout.gives_rows else self._read_anchors
                boxes, scores, labels = read(output.astype(np.float32, copy=False), min_score, limit)
                boxes = self._from_canvas(boxes, (left, top), (height, width), source, shape)
                results.append(as_detections(boxes, scores, labels, self._classes))
        return results

    def _from_canvas(
        self, boxes: np.ndarray, corner: tuple[int, int], seen: Shape, source: Shape, shape: Shape
    ) -> np.ndarray:
        """In pixels of `shape`. The canvas holds the `source` image resized to `seen`, from this x and y on."""
        if not self._oriented:
            scale = np.array([shape[1] / seen[1], shape[0] / seen[0]] * 2, np.float32)
            return (boxes - np.array(corner * 2, np.float32)) * scale
        # Ultralytics stretches a width as x and a height as y, whatever the angle. Only the step to `shape` is undone
        # later, so only that is done by our rule.
        rows = (boxes - (*corner, 0, 0, 0)) * [*[source[1] / seen[1], source[0] / seen[0]] * 2, 1]
        rows[:, 2:4] = np.abs(rows[:, 2:4])
        return oriented.scale(rows, shape[1] / source[1], shape[0] / source[0]).astype(np.float32)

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
        """`(4 + C, A)`: each anchor's centre, width and height, and class scores; then any angle."""
        end = 4 + len(self._classes)
        if output.shape[:-1] != (end + self._oriented,):
            raise ValueError(f"its output has shape {output.shape}, and it names {len(self._classes)} classes")
        scores = output[4:end].max(0)
        picked = best_above(scores, min_score, limit)
        rows, scores = output[:, picked].T, scores[picked]
        labels = rows[:, 4:end].argmax(1)
        if self._oriented:
            boxes = rows[:, [0, 1, 2, 3, end]]
            kept = fast_nms(boxes, labels, NMS_IOU) if np.isfinite(boxes).all() else slice(None)  # else it is reported
            return boxes[kept], scores[kept], labels[kept]
        centres, halves = rows[:, :2], rows[:, 2:4] / 2
        return np.hstack([centres - halves, centres + halves]), scores, labels

    def _read_rows(self, output: np.ndarray, min_score: float, limit: int | None) -> tuple[np.ndarray, ...]:
        """`(N, 6)`: xyxy, score and label, after the graph's own NMS or top-k.

        Oriented rows are the centre, width and height, score, label and angle.
        """
        count = len(self._classes)
        if output.shape[1:] != (6 + self._oriented,) or not 0 <= output[:, 5].min() <= output[:, 5].max() < count:
            raise ValueError(f"its output is not boxes of {count} classes")
        if min_score < self._layout.min_score:
            self._warn(f"drops scores below {self._layout.min_score:g} itself, which also lowers its AP", "conf=0.001")
        if (output[:, 4] > min_score).all() and (limit is None or limit > len(output)):
            self._warn(f"gives at most {len(output)} boxes for each image or tile, and one has more", "max_det=3000")
        rows = output[best_above(output[:, 4], min_score, limit)]
        return np.delete(rows, (4, 5), 1), rows[:, 4], rows[:, 5]

    def _warn(self, fault: str, option: str) -> None:
        if option not in self._warned:
            self._warned.add(option)
            logger.warning("%s: %s. To lift that, add %s to `yolo export`.", self._path, fault, option)
