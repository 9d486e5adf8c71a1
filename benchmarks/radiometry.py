"""What outliers and undeclared fill on a tenth of a raster cost in the rest of it.

    python benchmarks/radiometry.py --data data/VisDrone

Each photo becomes a float raster with an added strip, a tenth of the whole, of the values in question. The count is of
annotated objects that the bundled weights find (IoU of 0.5, any class), beside those found with a harmless strip.
"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from sora_det import Detector
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.boxes import iou
from sora_det.media.images import read_image

BLACK, WHITE = 300.0, 1300.0


def strips(shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
    share = np.random.default_rng(0).random(shape)
    return {
        "nothing (NaN)": np.full(shape, np.nan),
        "fill of -32767": np.full(shape, -32767),
        "glint at 3 times white": 3 * WHITE + 100 * share,
        "fire, from white to 50 times": WHITE * (1 + 49 * share),
        "fire, from white to 5 times": WHITE * (1 + 4 * share),
        "fire that fades into the scene": (BLACK + WHITE) / 2 + 20 * WHITE * np.exp(-5 * share),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="VisDrone, with its val split")
    parser.add_argument("--photos", type=int, default=8)
    args = parser.parse_args()

    split, detector, hits = open_dataset(args.data).split("val"), Detector(size=640, tile="off"), Counter[str]()
    for index in np.linspace(0, len(split) - 1, args.photos, dtype=int):
        ground_truth = split.boxes[split.offsets[index] : split.offsets[index + 1]]
        values = BLACK + read_image(split.paths[index]) * ((WHITE - BLACK) / 255)
        for name, strip in strips((len(values) // 9, values.shape[1], 1)).items():
            boxes = detector(np.vstack([values, strip.repeat(3, axis=2)]).astype(np.float32)).boxes
            hits[name] += int((iou(ground_truth[:, None], boxes[None]) >= 0.5).any(axis=1).sum())
    clean = next(iter(hits.values()))
    for name, count in hits.items():
        print(f"{name:32}{count:6}{count / clean:8.1%}")


if __name__ == "__main__":
    main()
