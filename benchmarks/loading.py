"""What one training sample costs on one core, with the image cache and beyond it.

python benchmarks/loading.py --data data/VisDrone [--split train] [--size 640]
"""

import argparse
import time

import cv2

from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.training import Augmentation, Draw, TrainingSet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="train")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    cv2.setNumThreads(0)
    split = open_dataset(args.data).split(args.split)
    for label, budget in (("cached", None), ("not cached", 0)):
        images = ImageCache(split, args.size, budget)
        for index in range(images.held):
            images[index]
        samples = TrainingSet(split, Augmentation(args.size), images)
        start = time.process_time()
        for index in range(args.samples):
            samples[Draw(0, index)]
        print(f"{label:11} {1000 * (time.process_time() - start) / args.samples:6.1f} ms per sample")
    print(f"The cache takes {images.needed / len(split) / 2**20:.2f} MiB per image.")


if __name__ == "__main__":
    main()
