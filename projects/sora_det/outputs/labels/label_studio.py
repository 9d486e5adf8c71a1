"""Label Studio's tasks with predictions, and the labelling configuration that they refer to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from sora_det.common.names import one_line
from sora_det.evaluation.results import json_list
from sora_det.geometry.boxes import to_xywh
from sora_det.outputs.results import ImageFolder, SourceResult, as_written
from sora_det.visualization.drawing import class_hex_colour

_CONTROLS = {"box": "RectangleLabels", "point": "KeyPointLabels"}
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


def _task(result: SourceResult, path: str) -> dict[str, Any]:
    detections, (height, width) = as_written(result.detections()), result.shape
    kind, names = _CONTROLS[result.geometry].lower(), [one_line(name) for name in result.classes]
    percents = (to_xywh(detections.boxes) * 100 / (width, height, width, height)).round(6).tolist()
    regions: list[dict[str, Any]] = []
    for (x, y, w, h), label, score in zip(percents, detections.labels, detections.scores.tolist(), strict=True):
        size = {"width": _POINT_WIDTH} if result.geometry == "point" else {"width": w, "height": h, "rotation": 0}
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
