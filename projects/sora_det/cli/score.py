"""`sora-det score`."""

from __future__ import annotations

import argparse
import json
import shlex

from sora_det.cli.options import add_json, positive
from sora_det.common.errors import UserError
from sora_det.evaluation.names import PROTOCOLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a data set, or only its annotations")
    parser.add_argument("results", metavar="RESULTS", help="a COCO results file, or a folder or zip of VisDrone text")
    parser.add_argument("--split", metavar="S", help="the split that the results are for (default: val, else test)")
    parser.add_argument("--protocol", choices=PROTOCOLS, help="default: the data set's official one, else coco")
    parser.add_argument("--max-detections", type=positive, metavar="N", help="replace the protocol's cap on detections")
    parser.add_argument("--out", metavar="D", help="write the run's record, scores.json, and report.html here")
    parser.add_argument("--name", metavar="N", help="the detector's name in both (default: that of RESULTS)")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.score import score_results

    if args.name and args.out is None:
        raise UserError("--name names the record that --out writes. Add --out FOLDER.")
    options = {key: getattr(args, key) for key in ("split", "protocol", "max_detections", "out", "name")}
    given = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value is not None]
    command = shlex.join(["sora-det", "score", args.data, args.results, *given])
    scores = score_results(args.data, args.results, **options, command=command)
    print(json.dumps(scores.to_json()) if args.json else scores.table())
