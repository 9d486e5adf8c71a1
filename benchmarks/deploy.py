"""Time exported models on the CPU: YOLOv9-s beside Ultralytics, and SORA-DET fused and unfused in each runtime.

    python benchmarks/deploy.py --data data/VisDrone [--networks yolov9-s sora-det] [--folder D]

"frame" is one decoded 1360 x 765 image at a time, from pixels to boxes after NMS. "folder" is per JPEG file of a list.
YOLOv9-s has the weights of benchmarks/fresh_weights.py, which give both sides a street scene's number of boxes.
Ultralytics' export is timed as it comes, for a 640 px square, and made for the frame's own 640 x 384.
With --folder the exports are kept there, and are not made again.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from fresh_weights import CONF, make_weights
from predict import FRAME

from sora_det import Detector
from sora_det.compat.telemetry import silence_telemetry
from sora_det.datasets.dataset import open_dataset
from sora_det.deploy.exporter import Exporter
from sora_det.deploy.int8 import Plan
from sora_det.deploy.saving import save
from sora_det.geometry.resize import fitted_shape, resize
from sora_det.media.images import read_image
from sora_det.weights.files import load_weights

Times = dict[str, tuple[float, float, float]]
THEIR_EXPORTS = {"square": 640, "fitted": (384, 640)}


def export_ours(folder: Path, weights: Path | None, name: str, frames: list[str]) -> None:
    stored = load_weights(weights)
    for fused in (True, False) if weights is None else (True,):
        stem = folder / (name if fused else f"{name}-unfused")
        if not stem.with_suffix(".onnx").exists():
            save(Exporter(stored.build(), stored.spec, "onnx", stem.with_suffix(".onnx"), fused=fused).in_float())
        if not (int8 := Path(f"{stem}-int8.xml")).exists():
            images = [resize(read_image(path), fitted_shape(FRAME, 640)) for path in frames[:8]]
            save(Exporter(stored.build(), stored.spec, "openvino", int8, fused=fused).in_int8(images, Plan()))


def export_theirs(folder: Path, frames: list[str], classes: tuple[str, ...]) -> None:
    from ultralytics import YOLO

    make_weights(folder, "s", frames, classes)
    for name, size in THEIR_EXPORTS.items():
        written = YOLO(folder / "theirs.pt").export(format="openvino", imgsz=size)
        shutil.move(written, folder / f"{name}_openvino_model")


def measure(
    detect: Callable[[list], list[int]], paths: list[str], seconds: float, read: Callable = read_image
) -> tuple[float, float, float]:
    """Median milliseconds per frame, milliseconds per file of a folder, and mean boxes, in about `seconds` each."""
    images = [read(path) for path in paths[:8]]
    boxes = statistics.mean(detect([image])[0] for image in images[:4])
    times: list[float] = []
    while sum(times) < seconds or len(times) < 8:
        start = time.perf_counter()
        detect([images[len(times) % len(images)]])
        times.append(time.perf_counter() - start)
    detect(paths[:4])
    files = (paths * 10)[: max(16, len(times))]
    start = time.perf_counter()
    detect(files)
    return 1000 * statistics.median(times), 1000 * (time.perf_counter() - start) / len(files), boxes


def time_ours(folder: Path, name: str, paths: list[str], seconds: float) -> Times:
    times = {}
    for form in (name, f"{name}-unfused") if name == "sora-det" else (name,):
        weights = None if name == "sora-det" else folder / "ours.safetensors"
        for label, model, options in (
            ("PyTorch", weights, {}),
            ("OpenVINO", folder / f"{form}.onnx", {"runtime": "openvino"}),
            ("OpenVINO INT8", folder / f"{form}-int8.xml", {}),
            ("PyTorch float32", weights, {"precision": "float32"}),
            ("OpenVINO float32", folder / f"{form}.onnx", {"runtime": "openvino", "precision": "float32"}),
            ("ONNX Runtime float32", folder / f"{form}.onnx", {"runtime": "onnxruntime"}),
        ):
            if form == name:
                detector = Detector(model, device="cpu", conf=CONF, **options)
            else:  # the product always fuses
                with (
                    mock.patch("sora_det.inference.runtimes.torch_runtime.fuse", lambda network, **_: network.eval()),
                    mock.patch("sora_det.inference.runtimes.sparse_head.SparseHeadNetwork.fits", return_value=False),
                ):
                    detector = Detector(model, device="cpu", conf=CONF, **options)
            times[f"{form}, {label}"] = measure(lambda group, run=detector: list(map(len, run(group))), paths, seconds)
    return times


def time_theirs(folder: Path, paths: list[str], seconds: float) -> Times:
    from ultralytics import YOLO

    def detect(model: YOLO, group: list) -> list[int]:
        if isinstance(group[0], np.ndarray):
            return [len(model.predict(group[0], conf=CONF, device="cpu", verbose=False)[0])]
        (listing := folder / "files.txt").write_text("\n".join(group))
        return [len(each) for each in model.predict(listing, conf=CONF, device="cpu", verbose=False, stream=True)]

    times = {}
    for label, file in (
        ("predict", "theirs.pt"),
        *((f"OpenVINO, {name}", f"{name}_openvino_model") for name in THEIR_EXPORTS),
    ):
        model = YOLO(folder / file, task="detect")
        times[f"Ultralytics {label}"] = measure(partial(detect, model), paths, seconds, cv2.imread)
        if label == "predict":  # it leaves one core idle
            torch.set_num_threads(os.cpu_count())
            times["Ultralytics predict, all cores"] = measure(partial(detect, model), paths, seconds, cv2.imread)
            torch.set_num_threads(max(os.cpu_count() - 1, 1))
    return times


def apart(function: Callable, *arguments: object) -> Times:
    """In a process of its own: Ultralytics changes the thread settings of the one that imports it."""
    with ProcessPoolExecutor(1, get_context("spawn"), silence_telemetry) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--networks", nargs="*", choices=("yolov9-s", "sora-det"), default=["yolov9-s", "sora-det"])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure; 0 only makes the exports")
    args = parser.parse_args()
    split = open_dataset(args.data).split("val")
    paths = [path for path, shape in zip(split.paths, split.shapes, strict=True) if tuple(shape) == FRAME]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=scratch, YOLO_VERBOSE="0")
        (folder := (args.folder or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        times: Times = {}
        for name in args.networks:
            is_shared = name == "yolov9-s"
            if is_shared and not (folder / "fitted_openvino_model").exists():
                apart(export_theirs, folder, paths, split.classes)
            export_ours(folder, folder / "ours.safetensors" if is_shared else None, name, paths)
            if args.seconds:
                times |= apart(time_theirs, folder, paths, args.seconds) if is_shared else {}
                times |= time_ours(folder, name, paths, args.seconds)
    print(f"{'':42}{'frame ms':>10}{'folder ms':>11}{'boxes':>7}")
    for label, (frame, listed, boxes) in times.items():
        print(f"{label:42}{frame:10.1f}{listed:11.1f}{boxes:7.0f}")
    for ours in ("OpenVINO INT8", "OpenVINO"):
        for theirs in (label for label in times if label.startswith("Ultralytics")):
            frame, listed = (times[theirs][case] / times[f"yolov9-s, {ours}"][case] for case in (0, 1))
            print(f"{ours} against {theirs}: {frame:.2f}x per frame, {listed:.2f}x in a folder")


if __name__ == "__main__":
    main()
