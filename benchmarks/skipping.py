"""What skipping empty ground gains and loses, beside the dense pass of the same weights at the same precision.

    python benchmarks/skipping.py --data data/VisDrone data/SeaDronesSee --sources flight/ ortho.tif [--images 20]

Times are processor time from files to boxes, at the stored thresholds and after a warm-up. An object is lost if the
dense pass finds it and skipping does not, and gained in the opposite case. Without labels, every box counts as an
object. Data that shares no class with the weights is scored as one class. AP takes a second run of both passes.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from sora_det import Detections, Detector
from sora_det.datasets.annotations import Split, class_places
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.agreement import ISOLATION, found_by, isolated
from sora_det.evaluation.protocols import score
from sora_det.inference.splits import detect_split
from sora_det.weights.files import load_weights
from sora_det.weights.skipping import Skipping

ONE_CLASS = ("object",)


def spread(count: int, wanted: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()


def timed(results: Iterable[Detections]) -> tuple[list[Detections], float]:
    start = time.process_time()
    return list(results), time.process_time() - start


def report(name: str, passes: list[tuple[list[Detections], float]], split: Split | None = None) -> None:
    (dense, before), (sparse, after) = passes
    counts = np.zeros(5, int)
    for index, (old, new) in enumerate(zip(dense, sparse, strict=True)):
        objects = split.objects(index)[0] if split else old.bounds
        was, now = (found_by(objects, each.bounds) for each in (old, new))
        if split is None:
            was[:], now = True, [found_by(box[None], new.bounds)[0] for box in objects]
            gained = sum(not found_by(box[None], objects)[0] for box in new.bounds)
        else:
            gained = (now & ~was).sum()
        lost, alone = was & np.logical_not(now), isolated(objects, ISOLATION / old.scale.zoom)
        counts += [was.sum(), lost.sum(), gained, (was & alone).sum(), (lost & alone).sum()]
    print(
        f"{name}, {len(dense)} images: {before / len(dense):.2f} s dense, {after / len(dense):.2f} s skipping, "
        f"{before / after:.2f}x; {np.mean([each.skipped for each in sparse]):.0%} skipped; "
        "{} objects, {} lost, {} gained; {} isolated, {} lost".format(*counts),
        flush=True,
    )


def average_precision(detector: Detector, split: Split) -> float:
    results = list(detect_split(detector, split))
    if class_places(detector.classes, split.classes).max() < 0:
        split = replace(split, classes=ONE_CLASS, category_ids=(1,), labels=split.labels.clip(max=0), known=None)
        results = [replace(each, classes=ONE_CLASS, labels=0 * each.labels) for each in results]
    scores = score(split, results, warn=False)
    return scores.summary[scores.headline]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", default=[], help="data sets, of which the val split is used")
    parser.add_argument("--sources", nargs="+", default=[], type=Path, help="unlabelled images, or folders of them")
    parser.add_argument("--weights")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--images", type=int, default=20, help="of each set, spread evenly")
    parser.add_argument("--no-ap", action="store_true")
    parser.add_argument("--threshold", type=float, help="replaces the gate's, to see what a bolder one would cost")
    args = parser.parse_args()
    weights = load_weights(args.weights)
    if args.threshold is not None:
        weights = replace(weights, spec=msgspec.structs.replace(weights.spec, skipping=Skipping(args.threshold)))
    options = {"precision": args.precision, "device": "cpu"}
    detectors = [Detector(weights, skip=skip, **options) for skip in (False, True)]
    for detector in detectors:
        detector(np.zeros((540, 960, len(detector.bands)), np.uint8))
    for data in args.data:
        split = open_dataset(data).split("val")
        split = split.subset(spread(len(split), args.images))
        report(data, [timed(detect_split(each, split)) for each in detectors], split)
        if not args.no_ap:
            scorers = (Detector.for_scoring(weights, skip=skip, **options) for skip in (False, True))
            print("  AP {:.2f} dense, {:.2f} skipping".format(*(average_precision(each, split) for each in scorers)))
    for source in args.sources:
        paths = sorted(source.iterdir()) if source.is_dir() else [source]
        paths = [paths[index] for index in spread(len(paths), args.images)]
        report(str(source), [timed(each.stream(paths)) for each in detectors])


if __name__ == "__main__":
    main()
