"""`sora-det reproduce`."""

from __future__ import annotations

import argparse
import json
import shlex
import sys

from sora_det.cli.options import add_device, add_json, cfg_options, positive
from sora_det.cli.table import list_paper_tables
from sora_det.common.errors import UserError
from sora_det.evaluation.papers import paper_tables


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("table", metavar="TABLE", choices=paper_tables(), help="one of those listed below")
    add("--data", metavar="DATA", required=True, help="the table's data set, as it is shipped")
    add("--out", metavar="D", default="work_dirs/reproduce", help="for runs and tables (default: %(default)s)")
    add("--epochs", type=positive, metavar="N", help="default: the paper's")
    add("--batch", type=positive, metavar="N", help="default: the paper's")
    add("--size", type=positive, metavar="N", help="default: the paper's")
    add("--split", metavar="S", help="to test on (default: the paper's if the data has it, else val)")
    add("--transfer", metavar="W", help="YOLOv9 weights to start from; {scale} stands for each row's s, m, c or e")
    add("--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="change every row's config")
    add("--only", nargs="+", action="extend", default=[], metavar="ROW", help="work on these rows, by name or config")
    add("--include", nargs="+", action="extend", default=[], metavar="RUN", help="add these runs to the table")
    add("--dry-run", action="store_true", help="only list the rows and how far they are")
    add_device(parser)
    add_json(parser)
    list_paper_tables(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.visualization.table_formats import as_data, markdown
    from sora_det.workflows.reproduce import reproduce

    names = ("out", "epochs", "batch", "size", "split", "transfer", "only", "include", "device", "dry_run")
    steps, tables = reproduce(
        args.table,
        args.data,
        options=cfg_options(args),
        command=shlex.join(["sora-det", *sys.argv[1:]]),
        **{name: getattr(args, name) for name in names},
    )
    main, files = tables or ([], [])
    if args.json:
        runs = [step._asdict() for step in steps]
        print(json.dumps({"runs": runs, "tables": list(map(as_data, main)), "files": files}, default=str))
    elif main:
        print("\n".join(map(markdown, main)), end="")
    else:
        width = max(len(step.name) for step in steps)
        print("\n".join(f"{step.name:{width}}  {step.status:8}  {step.folder}" for step in steps))
    if failed := [step.name for step in steps if step.error]:
        raise UserError(f"These rows failed, as told above: {'; '.join(failed)}. The same command tries them again.")
