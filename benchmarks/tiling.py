"""Our merging of tiles beside SAHI's, on VisDrone's val split, with the bundled weights.

    python benchmarks/tiling.py --data data/VisDrone [--tile 512] [--every 8]

Every tile and the whole image are run once, and both mergers get the same detections.

Scores follow the coco protocol: threshold 0.001 and 500 boxes per image.
"""

from __future__ import annotations

import argparse
import time
from functools import cache

import numpy as np

from sora_det import Detections, Detector
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.geometry.detections import best_first
from sora_det.inference.tiling.grid import Window, plan_windows
from sora_det.inference.tiling.merging import Merger
from sora_det.media.images import read_image

CAP, SIZE = 500, 640

Views = list[tuple[Window, Detections]]


@cache
def whole_image_detector(size: int) -> Detector:
    return Detector.for_scoring(size=size, tile="off", max_detections=CAP)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--tile", type=int, default=512)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth image")
    args = parser.parse_args()
    split = open_dataset(args.data).split("val")
    compare_merging(split.subset(np.arange(0, len(split), args.every)), args.tile)


if __name__ == "__main__":
    main()
