"""Time detection from file to boxes beside Ultralytics, and on 4K images beside SAHI, with the same network.

    python benchmarks/predict.py --data data/VisDrone [--scale s] [--cases frame folder 4k] [--device cuda]

Frames are 1360 x 765 val images, seen at 640 px; each 4K image is nine of them. SAHI cuts 640 px slices that overlap
by a fifth and adds the whole image. Both it and SORA-DET see 4K images at full resolution.

No trained YOLOv9 is needed. Each side gets fresh weights, whose batch norms are set on the images and whose class
bias is shifted until as many cells pass the threshold as give a street scene's number of boxes. That number is printed.

Each side runs in its own process. Ultralytics leaves one core idle by default, so on the CPU it is also timed on all.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from fresh_weights import CONF, make_weights
from PIL import Image

from sora_det import Detector
from sora_det.datasets.dataset import open_dataset
from sora_det.media.images import read_image

FRAME = (765, 1360)


def make_4k(folder: Path, frames: list[str], count: int) -> list[str]:
    paths = [str(folder / f"4k_{index}.jpg") for index in range(count)]
    for index, path in enumerate(paths):
        nine = [read_image(frames[(9 * index + place) % len(frames)])[:720, :1280] for place in range(9)]
        Image.fromarray(np.vstack([np.hstack(nine[row : row + 3]) for row in (0, 3, 6)])).save(path, quality=92)
    return paths


def measure(case: str, detect: Callable[[list[str]], list[int]], paths: list[str]) -> tuple[float, float]:
    """Median milliseconds, and mean boxes, per image. `detect` gives each image's number of boxes."""
    times, counts = [], []
    for group in [paths] * 3 if case == "folder" else [[path] for path in paths]:
        start = time.perf_counter()
        counts += detect(group)
        times.append(1000 * (time.perf_counter() - start) / len(group))
    return statistics.median(times), statistics.mean(counts)


def time_ours(folder: Path, case: str, paths: list[str], device: str, options: dict) -> tuple[float, float]:
    detector = Detector(folder / "ours.safetensors", device=device, conf=CONF, **options)
    for _ in range(1 if device == "cpu" else 3):  # on a GPU the third run of a shape captures its graph
        detector(paths if case == "folder" and device != "cpu" else paths[0])
    return measure(case, lambda group: [len(found) for found in detector(group)], paths)


def time_theirs(folder: Path, case: str, paths: list[str], device: str, threads: int | None) -> tuple[float, float]:
    from sahi import AutoDetectionModel
    from sahi.predict import get_prediction, get_sliced_prediction
    from ultralytics import YOLO

    weights = str(folder / "theirs.pt")
    if case == "4k":
        model = AutoDetectionModel.from_pretrained(
            "ultralytics", model_path=weights, confidence_threshold=CONF, device=device, image_size=640
        )
        get_prediction(read_image(paths[0])[:640, :640], model)

        def detect(group: list[str]) -> list[int]:
            return [len(get_sliced_prediction(group[0], model, 640, 640, verbose=0).object_prediction_list)]
    else:
        model = YOLO(weights)

        def detect(group: list[str]) -> list[int]:
            return [len(model.predict(path, imgsz=640, conf=CONF, device=device, verbose=False)[0]) for path in group]

        detect(paths[:1])
    if threads:  # after its first call, which sets them
        torch.set_num_threads(threads)
    return measure(case, detect, paths)


def apart(function: Callable, *arguments: object) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--scale", default="s", choices="smce")
    parser.add_argument("--cases", nargs="+", default=["frame", "folder", "4k"], choices=["frame", "folder", "4k"])
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--photos", type=int, default=3, help="4K images")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", help="SORA-DET's")
    args = parser.parse_args()

    split = open_dataset(args.data).split("val")
    frames = [path for path, shape in zip(split.paths, split.shapes.tolist(), strict=True) if tuple(shape) == FRAME]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=name)
        apart(make_weights, folder, args.scale, frames, split.classes)
        for case in args.cases:
            paths = (
                make_4k(folder, frames, args.photos)
                if case == "4k"
                else frames[:: max(1, len(frames) // args.frames)][: args.frames]
            )
            ours, boxes = apart(time_ours, folder, case, paths, args.device, {"precision": args.precision})
            print(f"{case:7} {'SORA-DET':34} {ours:8.1f} ms {boxes:6.0f} boxes")
            for threads in (None, torch.get_num_threads()) if args.device == "cpu" else (None,):
                theirs, boxes = apart(time_theirs, folder, case, paths, args.device, threads)
                peer = f"{'SAHI' if case == '4k' else 'Ultralytics'}, {f'{threads} threads' if threads else 'defaults'}"
                print(f"{case:7} {peer:34} {theirs:8.1f} ms {boxes:6.0f} boxes   ratio {theirs / ours:.2f}", flush=True)


if __name__ == "__main__":
    main()
