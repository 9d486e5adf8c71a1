"""Label Studio's tasks with predictions, and the labelling configuration that they refer to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from sora_det.common.names import one_line
from sora_det.evaluation.results import json_list
from sora_det.geometry import oriented
from sora_det.geometry.boxes import to_xywh
from sora_det.outputs.results import ImageFolder, SourceResult, as_written
from sora_det.visualization.drawing import class_hex_colour

_CONTROLS = {"box": "RectangleLabels", "oriented": "RectangleLabels", "point": "KeyPointLabels"}
_POINT_WIDTH = 0.5
"""The size of a point's marker, in percent of the image's width."""


def label_studio_config(classes: Sequence[str], geometry: str) -> bytes:
    """The tags are named as in Label Studio's own template for boxes, so the tasks also fit a project from it."""
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    control = SubElement(view, _CONTROLS[geometry], name="label", toName="image")
    for label, name in enumerate(classes):
        SubElement(control, "Label", value=one_line(name), background=class_hex_colour(label))
    indent(view)
    return tostring(view, "utf-8") + b"\n"


def label_studio_tasks(results: Sequence[SourceResult], images: ImageFolder) -> Iterator[bytes]:
    """A task for each searched image, for a server whose document root is the folder above `images`."""
    return json_list([_task(result, f"{images.root.name}/{images.path_of(result.source)}")] for result in results)


def _turned_about_corners(rows: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Oriented boxes as a corner and two sides, and their rotations in degrees clockwise about that corner.

    Label Studio refuses a number above 100%, so of a box's four descriptions the least turned one that fits is taken.
    A box that is too long for any is shortened.
    """
    least = oriented.aligned(rows, np.zeros(len(rows)))
    choices = np.stack([oriented.aligned(least, least[:, 4] + turns * np.pi / 2) for turns in (0, 1, -1, 2)])
    lost = np.maximum(choices[..., 2:4] - (width, height), 0).sum(axis=2)
    choices[..., 2:4] = np.minimum(choices[..., 2:4], (width, height))
    corners = oriented.corners(choices)[..., 0, :]
    lost += np.maximum(corners - (width, height), 0).sum(axis=2)
    best = lost.argmin(axis=0), np.arange(len(rows))
    boxes_xywh = np.column_stack([np.minimum(corners[best], (width, height)), choices[best][:, 2:4]])
    return boxes_xywh, np.degrees(choices[best][:, 4]).round(4) % 360


def _task(result: SourceResult, path: str) -> dict[str, Any]:
    detections, (height, width) = as_written(result.detections()), result.shape
    kind, names = _CONTROLS[result.geometry].lower(), [one_line(name) for name in result.classes]
    if result.geometry == "oriented":
        boxes_xywh, rotations = _turned_about_corners(detections.boxes, width, height)
    else:
        boxes_xywh, rotations = to_xywh(detections.boxes), np.zeros(len(detections), int)
    percents = (boxes_xywh * 100 / (width, height, width, height)).round(6).tolist()
    rows = zip(percents, rotations.tolist(), detections.labels, detections.scores.tolist(), strict=True)
    regions: list[dict[str, Any]] = []
    for (x, y, w, h), turn, label, score in rows:
        size = {"width": _POINT_WIDTH} if result.geometry == "point" else {"width": w, "height": h, "rotation": turn}
        regions.append(
            {
                "id": f"r{len(regions) + 1}",
                "type": kind,
                "from_name": "label",
                "to_name": "image",
                "original_width": width,
                "original_height": height,
                "image_rotation": 0,
                "value": {"x": x, "y": y, **size, kind: [names[label]]},
                "score": round(score, 6),
            }
        )
    mean_score = round(float(detections.scores.mean()), 6) if regions else 0.0
    return {
        "data": {"image": f"/data/local-files/?d={quote(os.fsencode(path))}"},
        "predictions": [{"model_version": "SORA-DET", "score": mean_score, "result": regions}],
    }
