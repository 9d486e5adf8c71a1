"""Accuracy against minutes of training from scratch, beside Ultralytics, with one evaluator.

    python benchmarks/race.py --data data/VisDrone --out runs/race [--minutes 30] [--device cpu] [--only NAME...]
    python benchmarks/race.py --data hit-uav/rotate_xml --out runs/obb --minutes 20 --oriented --split test

Each contender trains in turn in a process of its own, on the cores that this one has (see `taskset`), with start-up
on the clock. Ours is `sora-det train sora_det_fast --minutes N`, its validations included. The peers are set up for
a short run: 640 px (`--size`), images cached, AdamW without accumulation, a rate that falls with the clock, no
validation, and afterwards their best test size. The latest weights are scored, never the best: val chooses nothing
for us. The protocol is `coco`, or `dota` for oriented boxes, with 500 boxes an image.

What is already in the folder is not done again, so the contenders can be run one at a time.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import race_peer
from matplotlib.figure import Figure

from sora_det import Detector
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scale import rounded
from sora_det.evaluation.protocols import score

OURS = "sora_det_fast"
UPRIGHT_PEERS = {"yolov9s": "Ultralytics YOLOv9-s", "yolo26s-p2": "Ultralytics YOLO26s-P2"}
ORIENTED_PEERS = {"yolo11n-obb": "Ultralytics YOLO11n-obb", "yolo26n-obb": "Ultralytics YOLO26n-obb"}
NAMES = {OURS: "SORA-DET", **UPRIGHT_PEERS, **ORIENTED_PEERS}
PEER_ZOOMS = (1, 1.5, 2)
"""A peer's test sizes, over the size that it trained at."""
SHARES = (1 / 4, 1 / 2)


def train_ours(args: argparse.Namespace, out: Path) -> None:
    """Leave the weights of each epoch in `out`, named by the minutes spent."""
    options = ["--data", args.data, "--minutes", args.minutes, "--device", args.device, "--work-dir", out / "run"]
    options += ["--oriented"] if args.oriented else []
    out.mkdir(parents=True)
    start, copied, last = time.monotonic(), None, out / "run" / "last.safetensors"
    process = subprocess.Popen([sys.executable, "-m", "sora_det", "train", OURS, *map(str, options)])
    running = True
    while running:
        time.sleep(0.5)
        running = process.poll() is None
        if last.exists() and (written := last.stat().st_mtime_ns) != copied:
            shutil.copy(last, out / f"{(time.monotonic() - start) / 60:.2f}.safetensors")
            copied = written
    if process.returncode:
        raise SystemExit(process.returncode)
    print(f"The command took {(time.monotonic() - start) / 60:.2f} minutes.")


def train_peer(name: str, args: argparse.Namespace, out: Path) -> None:
    batch = args.batch or (4 if args.device == "cpu" else 16)
    arguments = name, args.data, out, args.minutes, args.size, batch, args.device
    subprocess.run([sys.executable, race_peer.__file__, *map(str, arguments)], check=True)


def protocol_of(args: argparse.Namespace) -> str:
    return "dota" if args.oriented else "coco"


def deciding(args: argparse.Namespace) -> tuple[int, str]:
    """The score that decides the race, and its place in a curve's points."""
    return (2, "AP50") if args.oriented else (1, "AP")


def score_run(name: str, split: Split, args: argparse.Namespace) -> dict:
    """The test size, and minutes, AP and AP50 at some shares of the time and at the end."""
    saved = {float(path.stem): path for path in (args.out / name).glob("*.safetensors")}

    def point(minutes: float, size: int | None) -> tuple[float, float, float]:
        if name == OURS:
            found = Detector.for_scoring(saved[minutes], device=args.device)(split.paths)
        else:
            found = race_peer.detect(name, saved[minutes], split, size, args.device)
        summary = score(split, [each[:500] for each in found], protocol_of(args), warn=False).summary
        scores = f"AP {summary['AP']:.2f}, AP50 {summary['AP50']:.2f}"
        print(f"{NAMES[name]}, {minutes:.1f} minutes, {size} px: {scores}", file=sys.stderr)
        return minutes, summary["AP"], summary["AP50"]

    peer_sizes = [rounded(args.size * zoom) for zoom in PEER_ZOOMS]
    size, *larger = [Detector(saved[max(saved)]).size] if name == OURS else peer_sizes
    final, column = point(max(saved), size), deciding(args)[0]
    for other in larger:  # until the score falls
        if (trial := point(max(saved), other))[column] <= final[column]:
            break
        size, final = other, trial
    earlier = {max((m for m in saved if m <= (share + 0.01) * args.minutes), default=0) for share in SHARES} - {0}
    return {"size": size, "points": [*(point(minutes, size) for minutes in sorted(earlier)), final]}


def report(results: dict[str, dict], args: argparse.Namespace) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    column, title = deciding(args)
    curves = {name: [(point[0], point[column]) for point in result["points"]] for name, result in results.items()}
    print(f"| | Test size | {title} by minute | Final {'AP' if args.oriented else 'AP50'} |\n|---|--:|---|--:|")
    for name, result in results.items():
        axes.plot(*zip(*curves[name], strict=True), marker="o", label=NAMES[name])
        curve = ", ".join(f"{value:.2f} at {minute:.1f}" for minute, value in curves[name])
        print(f"| {NAMES[name]} | {result['size']} | {curve} | {result['points'][-1][3 - column]:.2f} |")
    label = f"{title} ({protocol_of(args)}, 500 boxes)"
    axes.set(xlabel="Minutes of training, start-up included", ylabel=label, xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.out / "race.png", dpi=110)

    peers = [curve[-1] for name, curve in curves.items() if name != OURS]
    if OURS in curves and peers:
        (spent, to_beat), ours = max(peers, key=lambda point: point[1]), curves[OURS]
        reached = next((f"by {minutes / spent:.0%} of its time" for minutes, ap in ours if ap >= to_beat), "never")
        lead = ours[-1][1] - to_beat
        print(f"The better peer ends at {to_beat:.2f} {title}. We reach that {reached}, and end {lead:+.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=30, help="on a GPU use 5")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--oriented", action="store_true", help="race on oriented boxes")
    parser.add_argument("--split", default="val", help="the split to score")
    parser.add_argument("--size", type=int, default=640, help="the peers' training size")
    parser.add_argument("--batch", type=int, help="the peers' batch; by default 4 on a CPU and 16 on a GPU")
    parser.add_argument("--only", nargs="+", choices=NAMES)
    args = parser.parse_args()
    contenders = [OURS, *(ORIENTED_PEERS if args.oriented else UPRIGHT_PEERS)]
    if others := set(args.only or ()) - set(contenders):
        parser.error(f"{others.pop()} is not in this race. Choose from: {', '.join(contenders)}.")

    split, results = open_dataset(args.data).split(args.split), {}
    for name in args.only or contenders:
        folder = args.out / name
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")  # so that a run that was cut short is never scored
            shutil.rmtree(unfinished, ignore_errors=True)
            train_ours(args, unfinished) if name == OURS else train_peer(name, args, unfinished)
            unfinished.rename(folder)
        if not (curve := folder / f"curve-{split.name}.json").exists():
            curve.write_text(json.dumps(score_run(name, split, args)))
        results[name] = json.loads(curve.read_text())
    report(results, args)


if __name__ == "__main__":
    main()
