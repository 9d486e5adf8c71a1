"""A script for the environment of requirements-labelling.txt: plays CVAT and Label Studio on results folders.

For each folder it imports our files with the tools' own libraries, writes what they saw to `seen.json`, and exports
the labels to `exports/`, with the fullest image's last object removed as a person's correction.
"""

import json
import shutil
import sys
from pathlib import Path

import datumaro
from label_studio_sdk.converter import Converter
from label_studio_sdk.converter.utils import convert_annotation_to_yolo_obb
from label_studio_sdk.label_interface import LabelInterface


def objects(dataset):
    names = dataset.categories()[datumaro.AnnotationType.label]
    return {
        item.id: [
            [names[each.label].name, each.type.name, list(each.points), each.attributes.get("track_id")]
            for each in item.annotations
            if not each.attributes.get("outside")
        ]
        for item in dataset
    }


def play_cvat(out, seen):
    dataset = datumaro.Dataset.import_from(str(out / "cvat/annotations.xml"), "cvat")
    seen["cvat"] = objects(dataset)
    fullest = max(dataset, key=lambda item: len(item.annotations))
    dataset.put(fullest.wrap(annotations=fullest.annotations[:-1]))
    dataset.export(str(out / "exports/cvat"), "cvat")
    points = any(each.type == datumaro.AnnotationType.points for item in dataset for each in item.annotations)
    if not points:
        dataset.export(str(out / "exports/cvat-coco"), "coco_instances")
    kind = "coco_person_keypoints" if points else "coco_instances"
    shutil.copytree(out / "cvat/images", out / "coco/images")  # Datumaro takes COCO only in COCO's own folders
    (out / "coco/annotations").mkdir()
    file = shutil.copy(out / "instances.json", out / "coco/annotations")
    seen["coco"] = objects(datumaro.Dataset.import_from(file, kind))
    for video in out.glob("cvat/*.video.xml"):
        seen["video"] = objects(datumaro.Dataset.import_from(str(video), "cvat"))


def play_label_studio(out, seen):
    config = (out / "labelstudio/config.xml").read_text(encoding="utf-8")
    interface = LabelInterface(config)
    interface.validate()
    tasks = json.loads((out / "labelstudio/tasks.json").read_bytes())
    seen["valid"] = [interface.validate_task({"data": task["data"]}) for task in tasks]
    seen["faults"] = [interface.validate_prediction(task["predictions"][0], return_errors=True) for task in tasks]
    fullest = max(tasks, key=lambda task: len(task["predictions"][0]["result"]))
    wrong = json.loads(json.dumps(fullest["predictions"][0]).replace('["car"]', '["unknown"]'))
    seen["accepts anything"] = interface.validate_prediction(wrong)
    for number, task in enumerate(tasks, 1):
        regions = task["predictions"][0]["result"]
        annotation = {"id": number, "completed_by": 1, "result": regions[:-1] if task is fullest else regions}
        task |= {"id": number, "annotations": [annotation]}
    accepted = out / "accepted.json"
    accepted.write_text(json.dumps(tasks))
    converter = Converter(config, str(out), download_resources=False)
    for kind in ("JSON", "COCO") if "RectangleLabels" in config else ("JSON",):
        converter.convert(str(accepted), str(out / f"exports/labelstudio-{kind.lower()}"), kind, is_dir=False)


def play_oriented(out, seen):
    """The corners of every box, as each tool works them out."""

    def corners(path, format, kind):
        dataset = datumaro.Dataset.import_from(str(out / path), format)
        shapes = [each for item in dataset for each in item.annotations if each.type.name == kind]
        shapes.sort(key=lambda each: each.id if kind == "polygon" else 0)  # COCO's come in any order
        return dataset, [each.points if kind == "polygon" else each.as_polygon() for each in shapes]

    dataset, seen["cvat"] = corners("cvat/annotations.xml", "cvat", "rotated_bbox")
    dataset.export(str(out / "exports/cvat"), "cvat")
    shutil.copytree(out / "cvat/images", out / "coco/images")
    (out / "coco/annotations").mkdir()
    seen["coco"] = corners(shutil.copy(out / "instances.json", out / "coco/annotations"), "coco_instances", "polygon")[
        1
    ]
    shutil.copytree(out / "cvat/images", out / "as-dota/val/images")
    shutil.copytree(out / "dota/labelTxt", out / "as-dota/val/labelTxt")
    seen["dota"] = corners("as-dota", "dota", "rotated_bbox")[1]
    play_label_studio(out, seen)
    regions = json.loads((out / "labelstudio/tasks.json").read_bytes())[0]["predictions"][0]["result"]
    shares = [convert_annotation_to_yolo_obb(region | region["value"]) for region in regions]
    width, height = regions[0]["original_width"], regions[0]["original_height"]
    seen["labelstudio"] = [[(x * width, y * height) for x, y in box] for box in shares]


if __name__ == "__main__":
    for out in map(Path, sys.argv[1:]):
        seen = {}
        if out.name == "oriented":
            play_oriented(out, seen)
        else:
            play_cvat(out, seen)
            play_label_studio(out, seen)
        (out / "seen.json").write_text(json.dumps(seen, default=float))
