"""What TTA, an ensemble and the crop classifier add to AP on a val split, and what they cost in time.

    python benchmarks/extras.py --data data/VisDrone [--classifier FILE] [--every 8]

AP follows the coco protocol, with threshold 0.001 and 500 boxes per image. Times are processor time per image in the
same run, from file to boxes. The ensemble is the bundled weights at two sizes.
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace

import msgspec

from sora_det import Detector
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.weights.files import Weights, load_weights
from sora_det.weights.spec import Preprocessing


def at_size(size: int) -> Weights:
    weights = load_weights()
    return replace(weights, spec=msgspec.structs.replace(weights.spec, preprocessing=Preprocessing(size)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--classifier")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth image")
    args = parser.parse_args()

    split = open_dataset(args.data).split("val")
    split = split.subset(list(range(0, len(split), args.every)))
    rows = {
        "size 640": {"size": 640},
        "size 960": {"size": 960},
        "size 640, tta": {"size": 640, "tta": True},
        "ensemble of 640 and 960": {"weights": [at_size(size) for size in (640, 960)]},
    }
    if args.classifier:
        rows["size 640, classifier"] = {"size": 640, "classifier": args.classifier}
    for name, options in rows.items():
        detector, start = Detector.for_scoring(tile="off", **options), time.process_time()
        detections = detector(list(split.paths))
        seconds = (time.process_time() - start) / len(split)
        scores = score(split, detections, "coco", warn=False).summary
        print(f"{name:28} AP {scores['AP']:5.2f}  AP50 {scores['AP50']:5.2f}  {seconds:.2f} CPU s", flush=True)


if __name__ == "__main__":
    main()
