"""Time every protocol beside pycocotools, on 548 images with 500 detections each.

    python benchmarks/scoring.py [--data data/VisDrone]

With --data the objects are those of VisDrone's val split, repeated if it has fewer images; otherwise they are
generated. The detections are always generated: near misses and wrong classes around the objects, and clutter.
faster-coco-eval and hotcoco are timed too if they are installed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import timeit
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.evaluation.results import read_results, write_results
from sora_det.evaluation.rules import RULES
from sora_det.geometry.boxes import from_xywh, to_xywh
from sora_det.geometry.detections import Detections
from sora_det.visualization.report import write_report

DETECTIONS = 500
PEERS = {
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
    "faster_coco_eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
}


def random_boxes(rng: np.random.Generator, count: int, height: int, width: int) -> np.ndarray:
    sides = np.ceil(rng.lognormal(3.1, 0.7, (count, 1)) * rng.lognormal(0, 0.25, (count, 2)))
    return np.hstack([rng.normal(0.5, 0.18, (count, 2)).clip(0, 0.9) * (width, height), sides]).round()


def make_data(folder: Path, images: int, source: Path | None, rng: np.random.Generator) -> Split:
    root = folder / "VisDrone2019-DET-val"
    for name in ("images", "annotations"):
        (root / name).mkdir(parents=True)
    photos = [Path(path) for path in open_dataset(source).split("val").paths] if source else [folder / "blank.jpg"]
    Image.new("RGB", (1360, 765), "grey").save(folder / "blank.jpg")
    for index in range(images):
        photo = photos[index % len(photos)]
        (root / "images" / f"{index:05}.jpg").write_bytes(photo.read_bytes())
        if source:
            text = (photo.parents[1] / "annotations" / f"{photo.stem}.txt").read_text()
        else:
            boxes = random_boxes(rng, int(rng.gamma(3, 24)) + 1, 765, 1360).astype(int)
            categories = rng.choice(11, len(boxes), p=np.array([3, 22, 13, 3, 35, 5, 2, 3, 1, 1, 12]) / 100)
            rows = zip(boxes.tolist(), categories.tolist(), strict=True)
            text = "".join(f"{x},{y},{w},{h},{int(n > 0)},{n},0,0\n" for (x, y, w, h), n in rows)
        (root / "annotations" / f"{index:05}.txt").write_text(text)
    return open_dataset(root).split("val")


def make_detections(split: Split, image: int, rng: np.random.Generator) -> Detections:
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
    found = Detections(from_xywh(boxes), scores, guesses, split.classes)
    return found[np.argsort(-scores)]


def coco_truth(split: Split) -> dict:
    images, boxes = split.owners, to_xywh(split.boxes)
    return {
        "images": [{"id": index, "file_name": Path(path).name} for index, path in enumerate(split.paths)],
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
    """`truth.json` and `results.json`, as pycocotools takes them. The images' names are their numbers."""
    records = [each | {"image_id": int(each["image_id"])} for each in json.loads(predictions.read_bytes())]
    (folder / "results.json").write_text(json.dumps(records))
    (folder / "truth.json").write_text(json.dumps(coco_truth(split)))


def time_peer(name: str, ground_truth: Path, results: Path) -> tuple[float, float, float]:
    """Seconds to score, seconds with reading the files, and AP."""
    reader, evaluator = import_module(PEERS[name][0]).COCO, getattr(import_module(PEERS[name][1]), PEERS[name][2])
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        coco = reader(str(ground_truth))
        found = coco.loadRes(str(results))
        loaded = time.perf_counter()
        evaluation = evaluator(coco, found, "bbox")
        evaluation.params.maxDets = [1, 100, DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
        end = time.perf_counter()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
    return end - loaded, end - start, 100 * precision[precision > -1].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="VisDrone, for real objects")
    parser.add_argument("--images", type=int, default=548)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        split = make_data(folder / "data", args.images, args.data, rng)
        files = write_results(split, [make_detections(split, image, rng) for image in range(len(split))], folder)
        found = read_results(files[0], split)
        write_coco(folder, split, files[0])
        print(f"{len(split)} images, {(split.kinds == Kind.OBJECT).sum():,} objects, {DETECTIONS} detections each")

        peers = {n: time_peer(n, folder / "truth.json", folder / "results.json") for n in PEERS if find_spec(n)}
        scoring, whole, _ = peers["pycocotools"]
        for name, (seconds, total, ap) in peers.items():
            print(f"{name:24}{seconds:7.3f} s {scoring / seconds:6.1f}x  AP {ap:.4f}  ({total:.2f} s with reading)")
        for protocol in RULES:
            seconds = min(timeit.repeat(lambda p=protocol: score(split, found, p, warn=False), number=1, repeat=3))
            ap = score(split, found, protocol, warn=False).summary["AP"]
            print(f"{'score ' + protocol:24}{seconds:7.3f} s {scoring / seconds:6.1f}x  AP {ap:.4f}")
        for file in files:
            command = [sys.executable, "-m", "sora_det", "score", str(folder / "data"), str(file), "--json"]
            runs = timeit.repeat(
                lambda c=command: subprocess.run(c, check=True, capture_output=True), number=1, repeat=3
            )
            print(f"{'sora-det score *' + file.suffix:24}{min(runs):7.3f} s {whole / min(runs):6.1f}x  (with reading)")
        scores, start = score(split, found, warn=False), time.perf_counter()
        write_report(folder / "report.html", title="Benchmark", split=split, detections=found, scores=scores)
        print(f"{'write_report':24}{time.perf_counter() - start:7.3f} s")


if __name__ == "__main__":
    main()
