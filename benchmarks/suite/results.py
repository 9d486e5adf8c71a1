"""Generated detections, and the COCO files that the peers in scoring read."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from sora_det.datasets.annotations import Kind, Split
from sora_det.geometry.boxes import from_xywh, to_xywh
from sora_det.geometry.detections import Detections, best_first

DETECTIONS = 500


def random_boxes(rng: np.random.Generator, count: int, height: int, width: int) -> np.ndarray:
    sides = np.ceil(rng.lognormal(3.1, 0.7, (count, 1)) * rng.lognormal(0, 0.25, (count, 2)))
    return np.hstack([rng.normal(0.5, 0.18, (count, 2)).clip(0, 0.9) * (width, height), sides]).round()


def make_detections(split: Split, image: int, rng: np.random.Generator) -> Detections:
    """Near misses and wrong classes around an image's objects, and clutter."""
    objects, labels = split.objects(image)
    near = min(4 * len(objects), DETECTIONS * 4 // 5)
    picks, error = rng.integers(len(objects) or 1, size=near), rng.uniform(0.02, 0.25, near)
    boxes = to_xywh(objects[picks])
    boxes = np.abs(boxes + rng.normal(size=(near, 4)) * error[:, None] * np.tile(boxes[:, 2:], 2))
    boxes = np.vstack([boxes, random_boxes(rng, DETECTIONS - near, *split.shapes[image])])
    guesses = rng.integers(len(split.classes), size=DETECTIONS)
    guesses[:near] = np.where(rng.random(near) < 0.6, labels[picks], guesses[:near])
    scores = rng.random(DETECTIONS) ** 3 / 4
    scores[:near] += (guesses[:near] == labels[picks]) * rng.random(near) * (0.75 - 3 * error)
    return best_first(Detections(from_xywh(boxes), scores, guesses, split.classes))


def coco_annotations(split: Split) -> dict:
    images, boxes = split.owners, to_xywh(split.boxes)
    return {
        "images": [
            {"id": index, "file_name": Path(path).name, "height": height, "width": width}
            for index, (path, (height, width)) in enumerate(zip(split.paths, split.shapes.tolist(), strict=True))
        ],
        "categories": [{"id": n, "name": name} for n, name in zip(split.category_ids, split.classes, strict=True)],
        "annotations": [
            {
                "id": row + 1,
                "image_id": int(images[row]),
                "category_id": split.category_ids[split.labels[row]],
                "bbox": boxes[row].tolist(),
                "area": float(split.areas[row]),
                "iscrowd": 0,
            }
            for row in np.flatnonzero(split.kinds == Kind.OBJECT).tolist()
        ],
    }


def write_coco(folder: Path, split: Split, predictions: Path) -> None:
    """`instances.json` and `results.json`, as pycocotools takes them. The images' names are their numbers."""
    records = [each | {"image_id": int(each["image_id"])} for each in json.loads(predictions.read_bytes())]
    (folder / "results.json").write_text(json.dumps(records))
    (folder / "instances.json").write_text(json.dumps(coco_annotations(split)))
