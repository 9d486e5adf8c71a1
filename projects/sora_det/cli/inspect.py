"""`sora-det inspect`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_data_options, add_json, data_options, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a data set, one of its splits, or only its annotations; or several"
    )
    parser.add_argument("--out", metavar="D", default="runs/inspect", help="for the pictures (default: %(default)s)")
    parser.add_argument(
        "--size",
        type=positive,
        metavar="N",
        default=640,
        help="the input size to judge boxes by (default: %(default)s)",
    )
    add_data_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.inspect import inspect_dataset

    inspection = inspect_dataset(args.data, out=args.out, size=args.size, options=data_options(args))
    print(json.dumps(inspection.to_json()) if args.json else inspection.text())
