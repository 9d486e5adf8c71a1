"""The `dota` protocol from files to scores, in CPU time, beside DOTA's devkit if that is given.

    python benchmarks/dota_scoring.py LABELS RESULTS [--devkit DOTA_devkit]

LABELS is a `labelTxt` folder, and RESULTS one of Task1 files. The devkit needs its `polyiou` extension built. It gives
AP50 alone; we also give AP75, AP and the scores by size. Each of our runs starts with an empty cache.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from sora_det.workflows.score import score_results


def ours(labels: Path, results: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SORA_DET_CACHE"] = cache
        return score_results(labels, results, protocol="dota").summary["AP50"]


def devkit(folder: Path) -> Callable[[Path, Path], float]:
    sys.path.insert(0, str(folder))
    evaluate = import_module("dota_evaluation_task1").voc_eval

    def work(labels: Path, results: Path) -> float:
        classes = [file.stem.removeprefix("Task1_") for file in results.glob("Task1_*.txt")]
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            listing = Path(scratch, "images.txt")
            listing.write_text("\n".join(file.stem for file in labels.glob("*.txt")))
            patterns = str(results / "Task1_{:s}.txt"), str(labels / "{:s}.txt"), str(listing)
            return 100 * statistics.mean(evaluate(*patterns, name, 0.5, True)[2] for name in classes)

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--devkit", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    for name, work in {"SORA-DET": ours, **({"devkit": devkit(args.devkit)} if args.devkit else {})}.items():
        seconds = []
        for _ in range(args.repeats):
            start = time.process_time()
            ap50 = work(args.labels, args.results)
            seconds.append(time.process_time() - start)
        print(f"{name}: AP50 {ap50:.4f} in {statistics.median(seconds):.3f} s (median of {args.repeats})")


if __name__ == "__main__":
    main()
