"""A training iteration and a prediction for every model, and whether the model is on the fast path.

    python benchmarks/models.py [CONFIG...] [--size 640] [--batch 2]
    python benchmarks/models.py yolov9_th_e_visdrone --memory 384 768 1536 [--cfg-options model.with_cp=False]

An iteration is forward, loss and backward, as the Runner does them, on noise with 50 small boxes per image; the
optimiser's step, which comes once in 16 to 64 images, is left out. A prediction is `Detector` on one square image,
NMS included. `--memory` gives the peak of two iterations with their optimiser steps, each size in a new process.
"""

import argparse
import copy
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine import DefaultScope, MMLogger
from mmengine.optim import build_optim_wrapper

from sora_det.cli.options import cfg_options
from sora_det.engine.config import load_config
from sora_det.engine.data import Batch
from sora_det.engine.optim.ema import ModelEMA
from sora_det.models.detectors.network import Network, total_loss
from sora_det.models.losses.targets import GroundTruth
from sora_det.models.precision import choose_device

FAMILIES = [f"{family}_{scale}" for family in ("yolov9", "yolov9_th") for scale in "smce"]
CONFIGS = [
    f"{name}_visdrone" for name in ("sora_det", *FAMILIES, "yolov5_x", "yolov8_x", "faster_rcnn", "cascade_rcnn")
]
BOXES = 50


def prepare(name: str, size: int, args: argparse.Namespace) -> tuple[Any, Any, Batch]:
    """The model, its optimiser and a batch."""
    MMLogger.get_current_instance().setLevel("ERROR")
    config = load_config(name, {**cfg_options(args), "model.size": size})
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(config.model).to(choose_device(args.device))
        model.init_weights()
        wrapper = build_optim_wrapper(model, config.optim_wrapper)
    wrapper.initialize_count_status(model, 0, 0)
    rng = np.random.default_rng(0)
    images = torch.from_numpy(rng.integers(256, size=(args.batch, size, size, 3), dtype=np.uint8)).permute(0, 3, 1, 2)
    corners = rng.uniform(0, size - 32, (args.batch, BOXES, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(4, 32, corners.shape)], 2, dtype=np.float32)
    ground_truths = [GroundTruth(each, rng.integers(len(model.spec.classes), size=BOXES), each[:0]) for each in boxes]
    return model.train(), wrapper, Batch(images, ground_truths)


def reads_nothing_back(network: Network, batch: Batch) -> bool:
    """Meta tensors have no values, so a loss and gradient that run on them can be captured in a CUDA graph."""
    network = copy.deepcopy(network).to("meta")
    targets = [each.to("meta") for each in network.make_targets(batch.ground_truths, batch.images.shape[2:])]
    try:
        with mock.patch("torch.autocast"):  # it does not know this device
            total_loss(network.loss(batch.images.to("meta"), targets)).backward()
    except (RuntimeError, NotImplementedError):
        return False
    return True


def seconds(work: Callable[[], object], warmup: int, repeats: int) -> float:
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmup:])


def time_model(name: str, args: argparse.Namespace) -> tuple[float, float, str]:
    model, wrapper, batch = prepare(name, args.size, args)
    if reads_nothing_back(model.network, batch) != model.network.capturable:
        raise SystemExit(f"{name} has capturable={model.network.capturable}, and the meta device shows otherwise.")
    wrapper.due = False
    iteration = seconds(lambda: model.train_step(batch, wrapper), args.warmup, args.repeats)
    model.eval().deploy(conf=0.25)
    image = batch.images[0].permute(1, 2, 0).numpy()
    prediction = seconds(lambda: model.deployed(image), args.warmup, args.repeats)
    path = "yes" if model.network.capturable else "no: its proposals and samples depend on values"
    return iteration, prediction, path


def peak_memory(name: str, size: int, args: argparse.Namespace) -> tuple[float, float]:
    """GiB, and the second iteration's seconds."""
    model, wrapper, batch = prepare(name, size, args)
    model.average = ModelEMA(model.network, 0.9999, 2000)
    iteration = seconds(lambda: model.train_step(batch, wrapper), 1, 1)
    if wrapper.steps != 2:
        raise SystemExit(f"{name}: the gradient was not finite.")
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved() / 2**30, iteration
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, iteration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", default=CONFIGS, metavar="CONFIG")
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--device")
    parser.add_argument("--warmup", type=int, default=1, help="untimed runs; on a GPU use 10")
    parser.add_argument("--repeats", type=int, default=2, help="timed runs; on a GPU use 50")
    parser.add_argument("--memory", type=int, nargs="+", metavar="SIZE", help="measure memory at these sizes instead")
    parser.add_argument("--cfg-options", nargs="+", metavar="KEY=VALUE")
    args = parser.parse_args()

    if args.memory:
        print(f"| Config | Size | Peak at batch {args.batch} (GiB) | Iteration (s) |\n|---|--:|--:|--:|")
        for name in args.configs:
            for size in args.memory:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    peak, iteration = process.submit(peak_memory, name, size, args).result()
                print(f"| {name} | {size} | {peak:.1f} | {iteration:.1f} |", flush=True)
        return
    print(f"{args.size} px, batch {args.batch}; ratios are to the first row.\n")
    print("| Config | Iteration (ms) | Ratio | Prediction (ms) | Ratio | Fast path |\n|---|--:|--:|--:|--:|---|")
    first = None
    for name in args.configs:
        *times, path = time_model(name, args)
        first = first or times
        cells = " | ".join(f"{1000 * each:.0f} | {each / base:.1f}" for each, base in zip(times, first, strict=True))
        print(f"| {name} | {cells} | {path} |", flush=True)


if __name__ == "__main__":
    main()
