"""`sora-det table`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_json
from sora_det.evaluation.names import PROTOCOLS
from sora_det.evaluation.papers import paper_tables

_FORMATS = ("markdown", "csv", "latex")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="*", help="a folder written by train, test or score --out")
    parser.add_argument("--out", metavar="D", default="runs/table", help="for tables and plots (default: %(default)s)")
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        action="append",
        help="write only this; may be repeated, and the first is printed (default: all)",
    )
    parser.add_argument(
        "--paper", choices=paper_tables(), metavar="TABLE", help="follow this table and quote its figures"
    )
    parser.add_argument("--protocol", choices=PROTOCOLS, help="default: the paper's, else each run's own")
    parser.add_argument("--ablation", action="store_true", help="add each run's gain over the first")
    parser.add_argument("--per-class", action="store_true", help="print the table of AP50 by class")
    add_json(parser)
    list_paper_tables(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.visualization.table_formats import WRITERS, as_data
    from sora_det.workflows.table import make_tables

    formats = args.format or _FORMATS
    options = {name: getattr(args, name) for name in ("out", "paper", "protocol", "ablation", "per_class")}
    main, files = make_tables(args.runs, formats=formats, **options)
    if args.json:
        print(json.dumps({"tables": list(map(as_data, main)), "files": files}, default=str))
    else:
        print("\n".join(map(WRITERS[formats[0]][1], main)), end="")


def list_paper_tables(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "tables:\n" + "\n".join(f"  {name:8}{table.title}" for name, table in paper_tables().items())
