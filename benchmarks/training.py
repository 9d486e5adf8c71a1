"""Steady-state training through the Runner, beside Ultralytics: same network, same images.

    python benchmarks/training.py --data data/VisDrone [--scale s] [--batch 4] [--peer-options cache=ram compile=True]

Each side trains in a process of its own, by its usual entry point, with its defaults but for the warm-up, so that
both take one optimiser step per 64 images. They take turns, a round at a time, and so meet the same machine.
YOLOv9's PGI branch is off, since the peer's network has none.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import yaml
from peer import offline_yolo, write_yolo


class Turns:
    """Called after every iteration of one side: times its rounds, and waits between them."""

    def __init__(self, pipe: Connection, args: argparse.Namespace) -> None:
        self.pipe, self.args = pipe, args
        self.left, self.start = args.warmup, time.perf_counter()

    def __call__(self, *_: Any, **__: Any) -> None:
        import torch

        self.left -= 1
        if self.left:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.pipe.send((time.perf_counter() - self.start, peak / 2**30))
        if not self.pipe.recv():
            raise SystemExit
        self.left, self.start = self.args.iterations, time.perf_counter()


def train_ours(pipe: Connection, args: argparse.Namespace, folder: Path) -> None:
    from mmengine.hooks import Hook

    from sora_det.engine.config import load_config, set_data
    from sora_det.engine.session import build_runner, processes

    options = {
        "model.auxiliary": None,
        "model.size": args.size,
        "train_dataloader.batch_size": args.batch,
        "train_dataloader.dataset.cache_gib": args.cache_gib,
        "train_cfg.val_interval": 1000,
        "default_hooks.param_scheduler.warmup_epochs": 0,
        "work_dir": str(folder / "ours"),
    }
    config = load_config(f"yolov9_{args.scale}_visdrone", options)
    set_data(config, args.data)
    with processes(config, "none", args.device):
        runner = build_runner(config, verbose=False)
        images = runner.train_dataloader.dataset.samples.images
        for index in range(images.held):  # as they are from the second epoch on
            images[index]
        hook = Hook()
        hook.after_train_iter = Turns(pipe, args)
        runner.register_hook(hook, "LOWEST")
        runner.train()


def train_peer(pipe: Connection, args: argparse.Namespace, folder: Path) -> None:
    model = offline_yolo(f"yolov9{args.scale}.yaml", folder)
    model.add_callback("on_train_batch_end", Turns(pipe, args))
    model.train(
        data=write_yolo(args.data, folder / "data"),
        imgsz=args.size,
        batch=args.batch,
        device=args.device,
        optimizer="SGD",
        warmup_epochs=0,
        val=False,
        plots=False,
        project=folder / "peer",
        **{key: yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in args.peer_options)},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", choices="smce", default="s")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--device")
    parser.add_argument("--warmup", type=int, default=3, help="untimed iterations; on a GPU use 50")
    parser.add_argument("--iterations", type=int, default=4, help="per round; on a GPU use 200")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--cache-gib", type=float, help="our image cache; 0 shows the cost of having none")
    parser.add_argument("--peer-options", nargs="*", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        sides = {}
        for name, target in (("SORA-DET", train_ours), ("Ultralytics", train_peer)):
            pipe, other_end = context.Pipe()
            process = context.Process(target=target, args=(other_end, args, Path(folder)))
            process.start()
            other_end.close()
            sides[name] = pipe, process, []
        for pipe, _, _ in sides.values():
            pipe.recv()
        for _ in range(args.rounds):
            for pipe, _, rounds in sides.values():
                pipe.send(True)
                rounds.append(pipe.recv())
        for pipe, process, _ in sides.values():
            pipe.send(False)
            process.join()

    print(f"YOLOv9-{args.scale}, {args.size} px, batch {args.batch}, {args.rounds} rounds of {args.iterations}")
    rates = []
    for name, (_, _, rounds) in sides.items():
        each = [args.iterations * args.batch / seconds for seconds, _ in rounds]
        rates.append(statistics.harmonic_mean(each))
        print(f"{name:12} {rates[-1]:7.2f} images/s ({min(each):.2f} to {max(each):.2f}), peak {rounds[-1][1]:.1f} GiB")
    print(f"Ratio        {rates[0] / rates[1]:7.2f}")


if __name__ == "__main__":
    main()
