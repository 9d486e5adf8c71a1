"""`sora-det calibrate`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_data, add_device, add_json, data_options, data_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", help="a weights file, or a name of the zoo")
    add_data(parser, "the data set that it was trained on, or one like the imagery to come", required=True)
    add("--out", metavar="FILE", help="where the calibrated weights go (default: WEIGHTS itself)")
    add("--splits", type=lambda text: text.split(","), metavar="TRAIN,VAL", help="those to fit and to validate on")
    add("--only", choices=("int8", "skipping"), help="leave the other shortcut as it is")
    add("--minutes", type=float, metavar="M", help="take about this long at most")
    add_device(parser)
    add_json(parser)
    parser.set_defaults(stopped="Stopped. The weights are as they were.")


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.calibrate import calibrate

    given = {name: getattr(args, name) for name in ("splits", "only", "minutes", "device")}
    result = calibrate(args.weights, data_paths(args) or (), args.out, data_options=data_options(args), **given)
    print(json.dumps(result.to_json()) if args.json else result.table())
