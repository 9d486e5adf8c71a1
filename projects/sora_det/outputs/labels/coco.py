"""A whole COCO data set, with `images`, `categories` and `annotations`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from sora_det.evaluation.results import coco_records, json_list
from sora_det.media.locations import printable
from sora_det.outputs.results import ImageFolder, SourceResult, as_written

_KEYPOINT = {"keypoints": ["centre"], "skeleton": []}
_VISIBLE = 2


def coco_dataset(results: Sequence[SourceResult], images: ImageFolder) -> Iterator[bytes]:
    """The JSON of one or more searched images. All ids count from 1.

    A point is also given as a keypoint, and an oriented box as `polygon` and as its `segmentation`.
    """
    points = results[0].geometry == "point"
    annotation_ids = itertools.count(1)

    def annotations(image_id: int, result: SourceResult) -> Iterator[dict[str, Any]]:
        detections = as_written(result.detections())
        areas = (detections.kind.sides(detections.boxes) ** 2).round(3).tolist()
        for record, area in zip(coco_records(detections, image_id, ""), areas, strict=True):
            yield {
                "id": next(annotation_ids),
                **{
                    key: record[key] for key in ("image_id", "category_id", "bbox", "polygon", "score") if key in record
                },
                "area": area,
                "iscrowd": 0,
                "segmentation": [record["polygon"]] if "polygon" in record else [],
                **({"keypoints": [*record["bbox"][:2], _VISIBLE], "num_keypoints": 1} if points else {}),
            }

    head = {
        "info": {"description": "Predictions of SORA-DET"},
        "licenses": [],
        "categories": [
            {"id": number, "name": name, "supercategory": "", **(_KEYPOINT if points else {})}
            for number, name in enumerate(results[0].classes, 1)
        ],
        "images": [
            {
                "id": number,
                "file_name": printable(images.path_of(result.source)),
                "height": result.shape[0],
                "width": result.shape[1],
            }
            for number, result in enumerate(results, 1)
        ],
    }
    yield msgspec.json.encode(head)[:-1] + b',"annotations":'
    yield from json_list(list(annotations(*each)) for each in enumerate(results, 1))
    yield b"}"
