"""Whether what is found depends on the size of the file, with the bundled weights on VisDrone's val split.

    python benchmarks/scale.py --data data/VisDrone [--parts enlarged sheet area counts] [--images 27]

enlarged: frames enlarged to 4000 px, by the scale rule and seen whole.
sheet: sheets of nine frames, and the same frames alone. A box counts for the frame with its centre.
area: the count per chip in rasters of 1 to 400 chips, each of which is the busiest part of a frame.
counts: precision, recall and the error of the counts, with and without one box per object.

The frames are spread evenly over those of the commonest shape. Scores follow the coco protocol, with 500 boxes.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from dataclasses import replace

import numpy as np

from sora_det import Detections, Detector
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.objects import Objects
from sora_det.evaluation.protocols import score
from sora_det.geometry.boxes import clip, iou
from sora_det.geometry.detections import rescale
from sora_det.geometry.resize import fitted_shape, resize
from sora_det.inference.exclusive import one_per_object
from sora_det.media.images import read_image

CAP, ENLARGED, CHIP, CONF = 500, 4000, 208, 0.25
PARTS = ("enlarged", "sheet", "area", "counts")


def report(name: str, split: Split, results: list[Detections], start: float) -> None:
    seconds = (time.process_time() - start) / len(split)
    scores = score(split, [each[:CAP] for each in results], "coco", warn=False).summary
    zooms = dict(Counter(round(each.scale.zoom, 2) for each in results))
    print(f"{name:28} AP {scores['AP']:5.2f}  AP50 {scores['AP50']:5.2f}  {seconds:.2f} CPU s per frame  zooms {zooms}")


def compare_enlarged(split: Split, images: list[np.ndarray], weights: str | None) -> None:
    shape = images[0].shape[:2]
    large = fitted_shape(shape, ENLARGED)
    for name, tile in (("enlarged, by the rule", "auto"), ("enlarged, whole", "off")):
        detector, start = Detector.for_scoring(weights, tile=tile), time.process_time()
        report(name, split, [rescale(detector(resize(image, large)), large, shape) for image in images], start)


def compare_sheets(split: Split, images: list[np.ndarray], weights: str | None) -> None:
    detector, (height, width), results = Detector.for_scoring(weights), images[0].shape[:2], []
    start, sheets = time.process_time(), len(images) // 9
    for first in range(sheets):
        nine = images[9 * first : 9 * first + 9]
        found = detector(np.vstack([np.hstack(nine[row : row + 3]) for row in (0, 3, 6)]))
        cells = found.points // (width, height)
        for row, column in np.ndindex(3, 3):
            part = found[(cells == (column, row)).all(1)]
            results.append(replace(part, boxes=clip(part.boxes - (column * width, row * height) * 2, width, height)))
    split = split.subset(np.arange(9 * sheets))
    report("in sheets of nine", split, results, start)
    start = time.process_time()
    report("alone", split, detector(images[: 9 * sheets]), start)


def compare_areas(split: Split, images: list[np.ndarray], weights: str | None, gsd: float | None) -> None:
    """Each raster holds the same 25 chips equally often."""
    detector, objects, chips = Detector(weights, gsd=gsd), Objects.of(split), []
    for index in np.arange(25) % len(images):
        centres = (objects.boxes[objects.images == index, :2] + objects.boxes[objects.images == index, 2:]) / 2
        busiest = centres[(np.abs(centres[:, None] - centres).max(2) < CHIP / 2).sum(1).argmax()]
        left, top = (busiest - CHIP / 2).clip(0, np.array(images[index].shape[1::-1]) - CHIP).astype(int)
        chips.append(images[index][top : top + CHIP, left : left + CHIP])
    block = np.vstack([np.hstack(chips[row : row + 5]) for row in range(0, 25, 5)])
    for count, sources in (
        (1, chips),
        (25, [block]),
        (100, [np.tile(block, (2, 2, 1))]),
        (400, [np.tile(block, (4, 4, 1))]),
    ):
        results = detector(sources)
        zooms = dict(Counter(round(each.scale.zoom, 2) for each in results))
        print(f"{count:3} chip(s): {sum(map(len, results)) / count / len(sources):.2f} objects per chip  zooms {zooms}")


def compare_counts(split: Split, images: list[np.ndarray], weights: str | None) -> None:
    objects, results = Objects.of(split), Detector(weights, conf=CONF, exclusive=False)(images)
    for name, kept in (("class-wise NMS alone", results), ("one box per object", list(map(one_per_object, results)))):
        hits = error = 0
        for index, found in enumerate(kept):
            boxes, labels = objects.boxes[objects.images == index], objects.labels[objects.images == index]
            overlaps = iou(found.boxes[:, None], boxes) * (found.labels[:, None] == labels)
            for row in overlaps:
                if row.max(initial=0) >= 0.5:
                    hits, overlaps[:, row.argmax()] = hits + 1, 0
            counts = (np.bincount(each, minlength=len(split.classes)) for each in (found.labels, labels))
            error += np.abs(np.subtract(*counts)).sum()
        boxes, truths = sum(map(len, kept)), len(objects.labels)
        print(f"{name:28} P {hits / boxes:.1%}  R {hits / truths:.1%}  error of the counts {error / truths:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--images", type=int, default=27)
    parser.add_argument("--gsd", type=float, help="of the chips; by default their scale is inferred")
    args = parser.parse_args()
    split = open_dataset(args.data).split("val")
    shapes, counts = np.unique(split.shapes, axis=0, return_counts=True)
    alike = np.flatnonzero((split.shapes == shapes[counts.argmax()]).all(1))
    split = split.subset(alike[:: max(1, len(alike) // args.images)][: args.images])
    images = [read_image(path) for path in split.paths]
    if "enlarged" in args.parts:
        compare_enlarged(split, images, args.weights)
    if "sheet" in args.parts:
        compare_sheets(split, images, args.weights)
    if "area" in args.parts:
        compare_areas(split, images, args.weights, args.gsd)
    if "counts" in args.parts:
        compare_counts(split, images, args.weights)


if __name__ == "__main__":
    main()
