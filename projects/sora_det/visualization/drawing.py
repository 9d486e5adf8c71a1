"""Detections drawn on their picture, so that hundreds of small boxes stay readable.

The colour tells the class and a legend gives the counts. A box gets a label only where the label hides no other
box or label.
"""

from __future__ import annotations

import colorsys
from collections.abc import Iterable

import cv2
import numpy as np

from sora_det.geometry.boxes import clip
from sora_det.geometry.detections import Detections
from sora_det.visualization.lettering import line_mask

Colour = tuple[int, int, int]

# Bright and far apart, to stand out from asphalt, foliage and water.
_PALETTE: tuple[Colour, ...] = (
    (255, 48, 48),
    (255, 150, 0),
    (255, 255, 255),
    (0, 230, 255),
    (255, 240, 0),
    (60, 255, 60),
    (170, 110, 255),
    (255, 175, 200),
    (40, 110, 255),
    (255, 0, 230),
    (175, 255, 205),
    (190, 150, 90),
)
_GOLDEN_TURN = 0.618033988749895
_MAX_LABELLED = 2000
_MAX_NAME_LETTERS = 32
_CELLS_PER_LINE = 6
_FRACTION_BITS = 4


def class_colour(label: int) -> Colour:
    """The RGB colour of a class index."""
    if label < len(_PALETTE):
        return _PALETTE[label]
    red, green, blue = colorsys.hsv_to_rgb(label * _GOLDEN_TURN % 1, (0.95, 0.55)[label % 2], 255)
    return int(red), int(green), int(blue)


def class_hex_colour(label: int) -> str:
    """`class_colour` as `#rrggbb`."""
    return f"#{bytes(class_colour(label)).hex()}"


def draw_detections(
    image_rgb: np.ndarray,
    detections: Detections,
    track_ids: np.ndarray | None = None,
    *,
    steady: bool = False,
    scores: bool = True,
) -> np.ndarray:
    """A copy of a uint8 `(H, W, 3)` picture with upright or oriented boxes or points, labels and a legend.

    Labels give the class and score or, where `track_ids` has an id of 0 or more, that id. The legend goes in the
    corner where it hides the fewest boxes; `steady` keeps it at the top left, for the frames of a video.
    Ground truth is drawn without `scores`.
    """
    canvas = np.array(image_rgb, order="C")
    if not len(detections):
        return canvas
    height, width = canvas.shape[:2]
    line_height = max(12, round(max(height, width) / 110))
    radius = max(2, round(max(height, width) / 1200))
    boxes = detections.bounds
    if detections.geometry == "point":
        boxes = np.hstack([detections.points - radius - 0.5, detections.points + radius - 0.5])
    boxes = np.rint(clip(boxes, width - 1, height - 1)).astype(np.int32)
    taken = _Occupancy(height, width, line_height // _CELLS_PER_LINE, boxes)

    if detections.geometry == "point":
        _draw_points(canvas, detections, radius)
    elif detections.geometry == "oriented":
        _draw_oriented(canvas, detections)
    else:
        _draw_boxes(canvas, boxes, detections.labels)
    starts = _label_starts(detections, boxes, line_height)
    _draw_legend(canvas, detections, round(line_height * 1.3), taken, steady)
    for index in np.argsort(-detections.scores, kind="stable")[:_MAX_LABELLED].tolist():
        label = int(detections.labels[index])
        if track_ids is not None and track_ids[index] >= 0:
            words = [f"#{track_ids[index]}"]
        elif scores:
            words = [_short(detections.classes[label]), f" {detections.scores[index]:.2f}"]
        else:
            words = [_short(detections.classes[label])]
        # A label much wider than its box could belong to any neighbour. A point's only label is its track's id.
        box, text_width = boxes[index].tolist(), sum(map(len, words)) * line_height * 0.4
        if words[0].startswith("#") if detections.geometry == "point" else text_width <= 2.5 * (box[2] - box[0]):
            places = zip((box[1] - line_height, box[3] + 1), starts[index].tolist(), strict=True)
            _draw_label(canvas, places, words, class_colour(label), line_height, taken)
    return canvas


def _draw_boxes(canvas: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> None:
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    thickness = _thickness(canvas, boxes[:, 2:] - boxes[:, :2])
    for label in np.unique(labels).tolist():
        cv2.polylines(canvas, list(corners[labels == label]), True, class_colour(label), thickness)


def _draw_oriented(canvas: np.ndarray, detections: Detections) -> None:
    """Smooth lines between exact corners, since whole pixels would skew a small box."""
    corners = np.rint((detections.polygons - 0.5) * (1 << _FRACTION_BITS)).astype(np.int32)
    thickness = _thickness(canvas, detections.boxes[:, 2:4])
    for label in np.unique(detections.labels).tolist():
        outlines = list(corners[detections.labels == label])
        cv2.polylines(canvas, outlines, True, class_colour(label), thickness, cv2.LINE_AA, _FRACTION_BITS)


def _thickness(canvas: np.ndarray, sides: np.ndarray) -> int:
    return max(1, round(min(max(canvas.shape[:2]) / 1800, np.median(sides.min(axis=1)) / 8)))


def _label_starts(detections: Detections, bounds: np.ndarray, line_height: int) -> np.ndarray:
    """`(N, 2)`: the left end of a label above each box, and of one below. A turned box has them at its corners."""
    if detections.geometry != "oriented":
        return bounds[:, [0, 0]]
    x, y = detections.polygons.transpose(2, 0, 1)
    near = np.stack(
        [y <= y.min(axis=1, keepdims=True) + line_height / 2, y >= y.max(axis=1, keepdims=True) - line_height / 2]
    )
    return np.maximum(np.rint(np.where(near, x, np.inf).min(axis=2).T), 0).astype(np.int32)


def _draw_points(canvas: np.ndarray, detections: Detections, radius: int) -> None:
    """Dots with a dark rim, which shows on any ground."""
    for (x, y), label in zip(np.floor(detections.points).astype(int).tolist(), detections.labels.tolist(), strict=True):
        cv2.circle(canvas, (x, y), radius + 1, (0, 0, 0), cv2.FILLED)
        cv2.circle(canvas, (x, y), radius, class_colour(label), cv2.FILLED)


class _Occupancy:
    """A coarse map of the pixels that boxes and labels use."""

    def __init__(self, height: int, width: int, cell: int, boxes: np.ndarray) -> None:
        self._cell = cell
        self._height, self._width = height, width
        self._used = np.zeros((height // cell + 1, width // cell + 1), bool)
        for left, top, right, bottom in boxes.tolist():
            self.cells(top, left, bottom - top, right - left)[:] = True

    def cells(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        cell = self._cell
        return self._used[top // cell : (top + height) // cell, left // cell : (left + width) // cell]

    def is_free(self, top: int, left: int, height: int, width: int) -> bool:
        inside = 0 <= top <= self._height - height and 0 <= left <= self._width - width
        return inside and not self.cells(top, left, height, width).any()


def _draw_label(
    canvas: np.ndarray,
    places: Iterable[tuple[int, int]],
    words: list[str],
    colour: Colour,
    line_height: int,
    taken: _Occupancy,
) -> None:
    """At the first of `places`, each a top and a left, that is free."""
    mask = line_mask(words, line_height)
    for row, start in places:
        left = min(start, canvas.shape[1] - mask.shape[1])
        if taken.is_free(row, left, *mask.shape):
            taken.cells(row, left, *mask.shape)[:] = True
            patch = canvas[row : row + line_height, left : left + mask.shape[1]]
            patch[:] = colour
            _letter(patch, mask, 0 if np.dot(colour, (0.3, 0.59, 0.11)) > 125 else 255)
            return


def _draw_legend(canvas: np.ndarray, detections: Detections, line_height: int, taken: _Occupancy, steady: bool) -> None:
    """Counts by class, most first. Left out of tiny pictures."""
    counts = np.bincount(detections.labels)
    labels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    rows = [(class_colour(label), [_short(detections.classes[label]), f": {counts[label]:,}"]) for label in labels]
    room = max(canvas.shape[0] // 2 // line_height, 2)
    if len(rows) > room:
        rows[room - 1 :] = [((0, 0, 0), [f"{len(rows) - room + 1} more classes: {counts[labels[room - 1 :]].sum():,}"])]
    masks = [line_mask(words, line_height) for _, words in rows]
    margin = line_height // 4
    height = len(rows) * line_height + 2 * margin
    width = max(mask.shape[1] for mask in masks) + line_height + 2 * margin
    if height * 1.5 > canvas.shape[0] or width * 1.5 > canvas.shape[1]:
        return
    places = [(top, left) for top in (0, canvas.shape[0] - height) for left in (0, canvas.shape[1] - width)]
    top, left = min(
        places[:1] if steady else places, key=lambda place: taken.cells(place[0], place[1], height, width).sum()
    )
    taken.cells(top, left, height, width)[:] = True
    panel = canvas[top : top + height, left : left + width]
    panel //= 3
    for index, ((colour, _), mask) in enumerate(zip(rows, masks, strict=True)):
        line = panel[margin + index * line_height :, margin:][:line_height]
        line[margin:-margin, : line_height - 2 * margin] = colour
        _letter(line[:, line_height - margin :][:, : mask.shape[1]], mask, 255)


def _letter(patch: np.ndarray, mask: np.ndarray, grey: int) -> None:
    cover = mask[..., None].astype(np.uint16)
    patch[:] = (patch * (255 - cover) + grey * cover) // 255


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LETTERS else f"{name[: _MAX_NAME_LETTERS - 1]}…"
