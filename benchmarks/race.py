"""Accuracy against minutes of training from scratch, beside Ultralytics, with one evaluator.

    python benchmarks/race.py --data data/VisDrone --out runs/race [--minutes 30] [--device cpu] [--only NAME...]

Each contender trains in turn in a process of its own, on the cores that this one has (see `taskset`), with start-up
on the clock. Ours is `sora-det train sora_det_fast --minutes N`, its validations included. The peers are set up for
a short run: 640 px, images cached, AdamW without accumulation, a rate that falls with the clock, no validation, and
afterwards their best test size. The latest weights are scored, never the best: val chooses nothing for us.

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
from sora_det.evaluation.protocols import score

OURS = "sora_det_fast"
NAMES = {OURS: "SORA-DET", "yolov9s": "Ultralytics YOLOv9-s", "yolo26s-p2": "Ultralytics YOLO26s-P2"}
PEER_SIZES = (640, 960, 1280)
SHARES = (1 / 4, 1 / 2)


def train_ours(args: argparse.Namespace, out: Path) -> None:
    """Leave the weights of each epoch in `out`, named by the minutes spent."""
    options = ["--data", args.data, "--minutes", args.minutes, "--device", args.device, "--work-dir", out / "run"]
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
    arguments = name, args.data, out, args.minutes, 640, 4 if args.device == "cpu" else 16, args.device
    subprocess.run([sys.executable, race_peer.__file__, *map(str, arguments)], check=True)


def score_run(name: str, split: Split, args: argparse.Namespace) -> dict:
    """The test size, and minutes, AP and AP50 at some shares of the time and at the end."""
    saved = {float(path.stem): path for path in (args.out / name).glob("*.safetensors")}

    def point(minutes: float, size: int | None) -> tuple[float, float, float]:
        if name == OURS:
            found = Detector.for_scoring(saved[minutes], device=args.device)(split.paths)
        else:
            found = race_peer.detect(name, saved[minutes], split, size, args.device)
        summary = score(split, [each[:500] for each in found], "coco", warn=False).summary
        print(f"{NAMES[name]}, {minutes:.1f} minutes, {size} px: AP {summary['AP']:.2f}", file=sys.stderr)
        return minutes, summary["AP"], summary["AP50"]

    size, *larger = [Detector(saved[max(saved)]).size] if name == OURS else PEER_SIZES
    final = point(max(saved), size)
    for other in larger:  # until the score falls
        if (trial := point(max(saved), other))[1] <= final[1]:
            break
        size, final = other, trial
    earlier = {max((m for m in saved if m <= (share + 0.01) * args.minutes), default=0) for share in SHARES} - {0}
    return {"size": size, "points": [*(point(minutes, size) for minutes in sorted(earlier)), final]}


def report(results: dict[str, dict], out: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    print("| | Test size | AP by minute | Final AP50 |\n|---|--:|---|--:|")
    for name, result in results.items():
        minutes, ap, ap50 = zip(*result["points"], strict=True)
        axes.plot(minutes, ap, marker="o", label=NAMES[name])
        curve = ", ".join(f"{value:.2f} at {minute:.1f}" for minute, value in zip(minutes, ap, strict=True))
        print(f"| {NAMES[name]} | {result['size']} | {curve} | {ap50[-1]:.2f} |")
    axes.set(xlabel="Minutes of training, start-up included", ylabel="AP (coco, 500 boxes)", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out / "race.png", dpi=110)

    peers = [result["points"][-1] for name, result in results.items() if name != OURS]
    if OURS in results and peers:
        (spent, to_beat, _), ours = max(peers, key=lambda point: point[1]), results[OURS]["points"]
        reached = next((f"by {minutes / spent:.0%} of its time" for minutes, ap, _ in ours if ap >= to_beat), "never")
        print(
            f"The better peer ends at {to_beat:.2f} AP. We reach that {reached}, and end {ours[-1][1] - to_beat:+.2f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=30, help="on a GPU use 5")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(NAMES))
    args = parser.parse_args()

    split, results = open_dataset(args.data).split("val"), {}
    for name in args.only:
        folder = args.out / name
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")  # so that a run that was cut short is never scored
            shutil.rmtree(unfinished, ignore_errors=True)
            train_ours(args, unfinished) if name == OURS else train_peer(name, args, unfinished)
            unfinished.rename(folder)
        if not (folder / "curve.json").exists():
            (folder / "curve.json").write_text(json.dumps(score_run(name, split, args)))
        results[name] = json.loads((folder / "curve.json").read_text())
    report(results, args.out)


if __name__ == "__main__":
    main()
