"""What tiling and its merging do to AP on VisDrone's val split, with the bundled weights.

    python benchmarks/tiling.py --data data/VisDrone [--parts merging mosaic] [--tile 512]

merging: every tile and the whole image are run once, and the same detections go to our merging and to SAHI's.
mosaic: the images, joined into one, are scanned in automatic tiles at size 640; each box counts for the image with
its centre. The images alone are run at the same two scales, so that only the seams and neighbours differ.

Scores follow the coco protocol: threshold 0.001 and 500 boxes per image.
"""

from __future__ import annotations

import argparse
import math
import time
from dataclasses import replace
from functools import cache

import numpy as np

from sora_det import Detections, Detector
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.geometry.boxes import clip
from sora_det.geometry.detections import best_first
from sora_det.geometry.resize import PAD_VALUE, fitted_shape
from sora_det.inference.tiling.grid import MAX_REDUCTION, Window, plan_windows
from sora_det.inference.tiling.merging import Merger
from sora_det.media.images import read_image

CONF, CAP, SIZE = 0.001, 500, 640

Views = list[tuple[Window, Detections]]


@cache
def whole_image_detector(size: int) -> Detector:
    return Detector(size=size, tile="off", conf=CONF, max_detections=CAP)


def see(path: str, windows: list[Window]) -> Views:
    image = read_image(path)
    crops = [image[w.top : w.top + w.height, w.left : w.left + w.width] for w in windows]
    return [(w, whole_image_detector(max(w.shape))(crop)) for w, crop in zip(windows, crops, strict=True)]


def merge(views: Views) -> Detections:
    merger = Merger([window for window, _ in views], views[0][1].classes)
    for view in views:
        merger.add(*view)
    return merger.finish()


def merge_with_sahi(views: Views, method: str, metric: str, threshold: float) -> Detections:
    from sahi.predict import POSTPROCESS_NAME_TO_CLASS
    from sahi.prediction import ObjectPrediction

    objects = [
        ObjectPrediction((box + (w.left, w.top) * 2).tolist(), int(label), name, score=float(value))
        for w, found in views
        for box, label, name, value in zip(found.boxes, found.labels, found.names, found.scores, strict=True)
    ]
    kept = POSTPROCESS_NAME_TO_CLASS[method](threshold, metric, class_agnostic=False)(objects)
    boxes = np.array([each.bbox.to_xyxy() for each in kept]).reshape(-1, 4)
    scores, labels = np.array([each.score.value for each in kept]), np.array([each.category.id for each in kept], int)
    return best_first(Detections(boxes, scores, labels, views[0][1].classes))


def report(name: str, split: Split, results: list[Detections], note: str = "") -> float:
    scores = score(split, [found[:CAP] for found in results], "coco", warn=False).summary
    print(f"{name:44} AP {scores['AP']:5.2f}  AP50 {scores['AP50']:5.2f}  {note}", flush=True)
    return scores["AP"]


def compare_merging(split: Split, tile: int) -> None:
    views = [
        see(path, plan_windows(shape, SIZE, tile))
        for path, shape in zip(split.paths, split.shapes.tolist(), strict=True)
    ]

    def run(name: str, merger: object, *settings: object) -> float:
        start = time.process_time()
        results = [merger(each, *settings) for each in views]
        return report(name, split, results, f"{1000 * (time.process_time() - start) / len(views):.0f} ms per image")

    ours = run("SORA-DET", merge)
    # SAHI's default, what it switches to at a low threshold, and that with other overlaps.
    settings = [("GREEDYNMM", "IOS", 0.5), ("NMS", "IOU", 0.5), ("NMS", "IOU", 0.6), ("NMS", "IOU", 0.7)]
    theirs = [run(f"SAHI {' '.join(map(str, each))}", merge_with_sahi, *each) for each in settings]
    print(f"Ahead of SAHI's best by {ours - max(theirs):.2f} AP")


def compare_mosaic(split: Split) -> None:
    shapes, counts = np.unique(split.shapes, axis=0, return_counts=True)
    height, width = shape = tuple(shapes[counts.argmax()].tolist())
    split = split.subset(np.flatnonzero((split.shapes == shape).all(1)))
    across = math.ceil(math.sqrt(len(split) * height / width))
    mosaic = np.full((math.ceil(len(split) / across) * height, across * width, 3), PAD_VALUE, np.uint8)
    corners = [(index % across * width, index // across * height) for index in range(len(split))]
    for path, (left, top) in zip(split.paths, corners, strict=True):
        mosaic[top : top + height, left : left + width] = read_image(path)
    found = Detector(size=SIZE, conf=CONF)(mosaic)
    cells = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2 // (width, height)
    parts = [found[cells[:, 1] * across + cells[:, 0] == index] for index in range(len(split))]
    parts = [replace(p, boxes=clip(p.boxes - c * 2, width, height)) for p, c in zip(parts, corners, strict=True)]
    joined = report(f"{len(split)} images in one of {mosaic.shape[1]} x {mosaic.shape[0]}", split, parts)

    windows = [
        Window(0, 0, *shape, shape),
        Window(0, 0, *shape, fitted_shape(shape, max(shape) // MAX_REDUCTION), True),
    ]
    views = [see(path, windows) for path in split.paths]
    alone = report("alone, at the same two scales", split, [merge(each) for each in views])
    report("alone, at full resolution", split, [each[0][1] for each in views])
    report(f"alone, whole at {SIZE} px", split, Detector(size=SIZE, conf=CONF)(split.paths))
    print(f"The mosaic differs from the images alone by {joined - alone:+.2f} AP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--parts", nargs="+", default=["merging", "mosaic"], choices=["merging", "mosaic"])
    parser.add_argument("--tile", type=int, default=512)
    args = parser.parse_args()
    split = open_dataset(args.data).split("val")
    if "merging" in args.parts:
        compare_merging(split, args.tile)
    if "mosaic" in args.parts:
        compare_mosaic(split)


if __name__ == "__main__":
    main()
