"""The report's pictures: an embedded photo, and the boxes that the template lays over it."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Split
from sora_det.evaluation.columns import DetectionRows, Rows
from sora_det.evaluation.mistakes import Mistakes
from sora_det.evaluation.points import DEFAULT_RADIUS_PIXELS, Radius
from sora_det.geometry.boxes import clip, to_xywh
from sora_det.visualization.pictures import read_picture

PICTURES = 6
MOST_BOXES = 1000  # of one kind in one picture
_LONG_SIDE = 1400
_LEAST_VIEW = 640
_MOST_PIXELS = 100_000_000

Marks = tuple[Rows, Sequence[str]]  # boxes, and a caption for each


def worst_pictures(split: Split, mistakes: Mistakes, radius: Radius | None = None) -> list[dict[str, Any]]:
    """The images with the most mistakes. Points are drawn as rings that are `radius` across."""
    pictures = []
    for image in _top_images(mistakes.per_image(len(split))):
        missed = mistakes.missed[mistakes.missed.images == image]
        boxes, captions = _marks(split, mistakes.confused, image)
        truly = mistakes.true_labels[mistakes.confused.images == image]
        marks = {
            "correct": _marks(split, mistakes.correct, image),
            "missed": (missed, [split.classes[label] for label in missed.labels]),
            "confused": (
                boxes,
                [f"{text}, but is {split.classes[n]}" for text, n in zip(captions, truly, strict=True)],
            ),
            "false": _marks(split, mistakes.false_alarms, image),
        }
        pictures.append(_picture(split, image, marks, radius.value / radius.scales[image] if radius else None))
    return pictures


def busiest_pictures(split: Split, detections: DetectionRows) -> list[dict[str, Any]]:
    """The images with the most detections."""
    ring = DEFAULT_RADIUS_PIXELS[0] if split.geometry == "point" else None
    return [
        _picture(split, image, {"found": _marks(split, detections, image)}, ring)
        for image in _top_images(np.bincount(detections.images))
    ]


def _top_images(counts: np.ndarray) -> list[int]:
    return [image for image in np.argsort(-counts, kind="stable")[:PICTURES].tolist() if counts[image]]


def _marks(split: Split, detections: DetectionRows, image: int) -> Marks:
    own = detections[detections.images == image]
    return own, [f"{split.classes[n]} {score:.2f}" for n, score in zip(own.labels, own.scores, strict=True)]


def _picture(split: Split, image: int, marks: Mapping[str, Marks], ring: float | None) -> dict[str, Any]:
    if ring:
        reach = ring / 2 * np.array([-1, -1, 1, 1])
        marks = {
            kind: (replace(rows, boxes=rows.as_points().boxes + reach), captions)
            for kind, (rows, captions) in marks.items()
        }
    height, width = split.shapes[image].tolist()
    everything = np.concatenate([rows.boxes for rows, _ in marks.values()])
    view = _view(clip(everything, width, height), width, height)
    window = split.window(image)
    ignored = to_xywh(split.ignored(image))
    layers = {"ignored": (ignored, [""] * len(ignored))} | {
        kind: (to_xywh(rows.boxes) if rows.polygons is None else rows.polygons.reshape(-1, 8), captions)
        for kind, (rows, captions) in marks.items()
    }
    return {
        "name": Path(split.paths[image]).name + (f" at {window[0]}, {window[1]}" if window else ""),
        "view": view,
        "points": bool(ring),
        "cropped": view[2:] != (width, height),
        "photo": _photo(split.paths[image], window, view) if width * height <= _MOST_PIXELS else None,
        "counts": {kind: len(boxes) for kind, (boxes, _) in marks.items()},
        "layers": {
            kind: list(zip(shapes[:MOST_BOXES].astype(float).round(1).tolist(), captions, strict=False))
            for kind, (shapes, captions) in layers.items()
        },
    }


def _view(boxes: np.ndarray, width: int, height: int) -> tuple[int, ...]:
    """x, y, w, h of a view of all the boxes, close to 16:10, so that a few small objects can be seen."""
    low, high, size = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0), np.array([width, height])
    shape = np.array([1, 10 / 16])
    sides = np.minimum(shape * max(1.15 * ((high - low) / shape).max(), _LEAST_VIEW), size).astype(int)
    corner = np.clip((low + high - sides) / 2, 0, size - sides).astype(int)
    return (*corner.tolist(), *sides.tolist())


def _photo(path: str, window: Sequence[int] | None, view: Sequence[int]) -> str | None:
    """A view of an image as base64 JPEG; None without the image, which scoring does not need."""
    left, top = window[:2] if window else (0, 0)
    try:
        pixels = read_picture(path, _LONG_SIDE, (left + view[0], top + view[1], *view[2:]))
    except UserError:
        return None
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return base64.b64encode(jpeg.tobytes()).decode()
