"""Time every feature through each of its interfaces, on generated inputs, beside the peer where there is one.

    python benchmarks/everything.py [--only train score-200] [--list] [--folder D] [--clock cpu]

Prints the table of docs/speed.md, which also gives the method. Both sides get the cores that this process may use:
choose them with `taskset`. Progress goes to standard error. A row that fails says so, and the exit status is then 1.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from suite.jobs import Bench
from suite.rows import ROWS
from suite.table import line, table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="ROW", help="the rows whose names start like this")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--folder", type=Path, help="keep the generated inputs for later runs, and each job's log")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="for ratios; cpu suits a busy machine")
    args = parser.parse_args()
    if unknown := [start for start in args.only if not any(row.name.startswith(start) for row in ROWS)]:
        parser.error(f"no row's name starts with {unknown[0]!r}. See --list.")
    rows = [row for row in ROWS if row.name.startswith(tuple(args.only))]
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
