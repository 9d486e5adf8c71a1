"""Time SORA-DET beside its peers, in one run and at equal threads, on generated inputs.

    python benchmarks/run.py [SUITE] [--only ROW...] [--list] [--folder D] [--clock cpu]

headline   training, a frame and a 4K photo: the README's figures (the default)
features   every feature through each of its interfaces, on small inputs of unusual shapes
large      rasters of up to 40,000 px, and scoring a whole val split
gpu        training and detection on a GPU

Prints a Markdown table; docs/speed.md gives the method. Both sides get the cores that this process may use: choose
them with `taskset`. A peer that is not installed is left out. If a row fails, the exit status is 1.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from suite.jobs import Bench
from suite.rows import SUITES
from suite.table import line, table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", choices=SUITES, help="default: headline; with --only, all")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="the rows whose names start like this")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--folder", type=Path, help="keep the generated inputs for later runs, and each job's log")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="for ratios; cpu suits a busy machine")
    args = parser.parse_args()
    suites = [args.suite] if args.suite else list(SUITES) if args.only else ["headline"]
    rows, starts = [row for suite in suites for row in SUITES[suite]], tuple(args.only or [""])
    if unknown := [start for start in starts if not any(row.name.startswith(start) for row in rows)]:
        parser.error(f"no row's name starts with {unknown[0]!r}. See --list.")
    rows = [row.as_installed() for row in rows if row.name.startswith(starts)]
    if args.list:
        print("\n".join(f"{row.name:24}{row.interface:9}{row.what}" for row in rows))
        return 0

    with tempfile.TemporaryDirectory() as scratch, Bench((args.folder or Path(scratch)).resolve()) as bench:
        try:
            for row in rows:
                for job in row.jobs:
                    if error := bench.run(job).error:
                        print(f"{row.name}: {job.function} failed:\n{error}", file=sys.stderr)
                print(line(row, bench.results, args.clock), file=sys.stderr, flush=True)
        finally:  # also after Ctrl-C
            print(table([row for row in rows if set(row.jobs) <= bench.results.keys()], bench.results, args.clock))
    return any(result.error for result in bench.results.values())


if __name__ == "__main__":
    sys.exit(main())
