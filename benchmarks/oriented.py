"""What oriented boxes cost, in processor time on one core.

    python benchmarks/oriented.py nms [--check] [--peer]
    python benchmarks/oriented.py frame PHOTO... [--weights FILE]

`nms` suppresses 10,000 candidates of one class, with no cap on what is kept. `--check` compares the result with a plain
loop over shapely's overlaps. `--peer` also times Ultralytics' rotated NMS, which approximates both the overlap and the
greedy rule, and needs some 4 GB for this many.

`frame` runs one network with an upright and an oriented head, in turns, from pixels to boxes. Both are in float32 and
search the whole frame. Upright weights are given angle outputs of 0, and oriented ones lose theirs.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import shapely

from sora_det.geometry import oriented
from sora_det.geometry.kinds import GEOMETRIES

CANDIDATES = 10_000
THRESHOLDS = (0.7, 0.5, 0.1)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def rows_of(count: int, length: float, width: float, per_row: int) -> np.ndarray:
    """Objects side by side at 45 degrees, a tenth of their width apart."""
    row, place = np.divmod(np.arange(count), per_row)
    along, across = row * length * 1.1, place * width * 1.1
    centres = np.column_stack([along - across, along + across]) / np.sqrt(2)
    return np.column_stack([centres, np.tile([length, width, np.pi / 4], (count, 1))])


def candidates_around(objects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Jittered copies, best first. As from a network, those of one object have similar scores."""
    owners = np.arange(CANDIDATES) % len(objects)
    rows = objects[owners]
    rows[:, :2] += rng.normal(0, 0.12, (CANDIDATES, 2)) * rows[:, 3:4]
    rows[:, 2:4] *= np.exp(rng.normal(0, 0.1, (CANDIDATES, 2)))
    rows[:, 4] += rng.normal(0, 0.05, CANDIDATES)
    return rows[np.argsort(rng.random(len(objects))[owners] + rng.normal(0, 0.15, CANDIDATES))]


def scenes() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "500 moored ships": candidates_around(rows_of(500, 100, 16, 60), rng),
        "2,000 parked cars": candidates_around(rows_of(2000, 24, 11, 66), rng),
        "10 large ships": candidates_around(rows_of(10, 400, 60, 10), rng),
        "strewn over 1024 px": rng.uniform([0, 0, 20, 8, 0], [1024, 1024, 80, 30, np.pi], (CANDIDATES, 5)),
    }


def plain_nms(rows: np.ndarray, threshold: float) -> np.ndarray:
    outlines = shapely.polygons(oriented.corners(rows))
    tree, areas, alive = shapely.STRtree(outlines), shapely.area(outlines), np.ones(len(rows), bool)
    for index, outline in enumerate(outlines):
        if alive[index]:
            near = tree.query(outline, "intersects")
            near = near[(near > index) & alive[near]]
            shared = shapely.area(shapely.intersection(outline, outlines[near]))
            alive[near[shared > threshold * (areas[index] + areas[near] - shared)]] = False
    return np.flatnonzero(alive)


def peer_seconds(rows: np.ndarray) -> float:
    import torch
    from peer import offline_yolo

    with tempfile.TemporaryDirectory() as folder:
        offline_yolo("yolo11n-obb.yaml", Path(folder))
        from ultralytics.utils.metrics import batch_probiou
        from ultralytics.utils.nms import TorchNMS

        torch.set_num_threads(1)
        boxes, scores = torch.from_numpy(rows), torch.linspace(1, 0, len(rows))
        return seconds(lambda: TorchNMS.fast_nms(boxes, scores, THRESHOLDS[0], iou_func=batch_probiou))


def time_nms(args: argparse.Namespace) -> None:
    labels, by_name = np.zeros(CANDIDATES, np.int64), {name: rows.astype(np.float32) for name, rows in scenes().items()}
    for name, rows in by_name.items():
        for threshold in THRESHOLDS:
            run = partial(GEOMETRIES["oriented"].nms, rows, labels, threshold)
            kept, median = run(), np.median([seconds(run) for _ in range(args.repeats)])
            line = f"{name:20} IoU {threshold}  {1000 * median:5.1f} ms  {len(kept):5} kept"
            if args.check:
                line += "  as shapely" if np.array_equal(kept, plain_nms(rows, threshold)) else "  NOT AS SHAPELY"
            print(line, flush=True)
    if args.peer:
        name, rows = next(iter(by_name.items()))
        print(f"{name:20} IoU {THRESHOLDS[0]}  {1000 * peer_seconds(rows):5.0f} ms  Ultralytics")


def time_frames(args: argparse.Namespace) -> None:
    import torch

    from sora_det import Detector
    from sora_det.media.images import read_image
    from sora_det.models.build import build_network, oriented_architecture
    from sora_det.weights.angles import fit_angle_outputs
    from sora_det.weights.files import SHORTCUTS, Weights, load_weights

    def with_geometry(weights: Weights, geometry: str) -> Weights:
        architecture = oriented_architecture(weights.spec.architecture, geometry == "oriented")
        spec = msgspec.structs.replace(weights.spec, architecture=architecture, geometry=geometry)
        wanted = build_network(architecture, len(spec.classes), spec.preprocessing).state_dict()
        return replace(weights, spec=spec, state=fit_angle_outputs(weights.state, wanted))

    torch.set_num_threads(1)
    source, images = load_weights(args.weights).without(*SHORTCUTS), [read_image(path) for path in args.photos]
    both = [with_geometry(source, geometry) for geometry in ("box", "oriented")]
    for name, make in (("predicting", Detector), ("scoring", Detector.for_scoring)):
        detectors = [make(weights, tile="off", device="cpu", precision="float32") for weights in both]
        counts = [np.mean([len(detector(image)) for image in images]) for detector in detectors]
        times = [
            [[seconds(partial(detector, image)) for detector in detectors] for image in images]
            for _ in range(args.repeats)
        ]
        upright, rotated = np.median(times, axis=0).mean(axis=0)
        print(
            f"{name:11} upright {1000 * upright:4.0f} ms, {counts[0]:3.0f} boxes   "
            f"oriented {1000 * rotated:4.0f} ms, {counts[1]:3.0f} boxes   {rotated / upright - 1:+.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    nms, frame = commands.add_parser("nms"), commands.add_parser("frame")
    nms.add_argument("--check", action="store_true")
    nms.add_argument("--peer", action="store_true")
    frame.add_argument("photos", nargs="+", type=Path)
    frame.add_argument("--weights")
    for command, run in ((nms, time_nms), (frame, time_frames)):
        command.add_argument("--repeats", type=int, default=5)
        command.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
