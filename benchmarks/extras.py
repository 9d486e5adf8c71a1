"""What each of the detector's options adds to AP on a val split, and what it costs in time.

    python benchmarks/extras.py --data data/VisDrone [--classifier FILE] [--measure ap time]

AP follows the coco protocol, with threshold 0.001 and 500 boxes per image. Times are per image, from file to boxes,
for a list of --images of the split at the default threshold. The ensemble is the bundled weights at three sizes.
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
    parser.add_argument("--measure", nargs="+", default=["ap", "time"], choices=["ap", "time"])
    parser.add_argument("--images", type=int, default=16)
    args = parser.parse_args()

    split = open_dataset(args.data).split("val")
    timed = split.paths[:: max(1, len(split) // args.images)][: args.images]
    rows = {
        "size 640": {"size": 640},
        "size 960": {"size": 960},
        "size 640, tta": {"size": 640, "tta": True},
        "ensemble of 640, 960, 1280": {"weights": [at_size(size) for size in (640, 960, 1280)]},
        "tile 512": {"weights": at_size(640), "tile": 512},
    }
    if args.classifier:
        rows["size 640, classifier"] = {"size": 640, "classifier": args.classifier}
    for name, options in rows.items():
        line = f"{name:28}"
        if "ap" in args.measure:
            found = Detector(conf=0.001, max_detections=500, **options)(split.paths)
            scores = score(split, found, "coco", warn=False).summary
            line += f"  AP {scores['AP']:5.2f}  AP50 {scores['AP50']:5.2f}"
        if "time" in args.measure:
            detector = Detector(**options)
            detector(timed[:2])
            start = time.perf_counter()
            detector(timed)
            line += f"  {1000 * (time.perf_counter() - start) / len(timed):6.0f} ms"
        print(line, flush=True)


if __name__ == "__main__":
    main()
