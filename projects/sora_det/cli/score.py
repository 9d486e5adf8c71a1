"""`sora-det score`."""

from __future__ import annotations

import argparse
import json
import math
import shlex
from contextlib import suppress

from sora_det.cli.options import add_data_options, add_json, data_options, positive
from sora_det.common.errors import UserError
from sora_det.evaluation.names import PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a data set, or only its annotations")
    parser.add_argument(
        "results",
        metavar="RESULTS",
        nargs="+",
        help="a COCO results file, or DOTA's Task1 or VisDrone's text files, or a folder or zip of them",
    )
    parser.add_argument("--split", metavar="S", help="the split that the results are for (default: val, else test)")
    add_protocol(parser)
    parser.add_argument("--gsd", type=_above_zero, metavar="M", help="for points: the images' metres per pixel")
    parser.add_argument(
        "--conf", type=float, metavar="C", help="also count the scores above C; points are scored at it"
    )
    parser.add_argument("--max-detections", type=positive, metavar="N", help="replace the protocol's cap on detections")
    parser.add_argument("--out", metavar="D", help="write the run's record, scores.json, and report.html here")
    parser.add_argument("--name", metavar="N", help="the detector's name in both (default: that of RESULTS)")
    add_data_options(parser)
    add_json(parser)


def add_protocol(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        help="default: points for points, dota for oriented boxes, else the data set's official one, else coco",
    )
    parser.add_argument(
        "--radius",
        type=_above_zero,
        metavar="M",
        help="how far a point may lie from its object: metres, or pixels if the GSD is unknown (default: from the "
        "labels' spacing)",
    )


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.score import score_results

    if args.name and args.out is None:
        raise UserError("--name names the record that --out writes. Add --out FOLDER.")
    names = ("split", "protocol", "radius", "gsd", "conf", "max_detections", "out", "name")
    options, reading = {key: getattr(args, key) for key in names}, data_options(args)
    stated = {**options, **reading.to_dict(), "bands": args.bands and ",".join(args.bands)}
    given = [f"--{key.replace('_', '-')}={value}" for key, value in stated.items() if value is not None]
    command = shlex.join(["sora-det", "score", args.data, *args.results, *given])
    scores = score_results(args.data, args.results, **options, data_options=reading, command=command)
    print(json.dumps(scores.to_json()) if args.json else scores.table())


def _above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
