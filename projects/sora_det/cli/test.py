"""`sora-det test`."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_data, add_json, data_options, data_paths
from sora_det.cli.score import add_protocol

if TYPE_CHECKING:
    from sora_det.evaluation.scores import Scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights", metavar="WEIGHTS", nargs="*", help="default: the bundled ones; several make an ensemble"
    )
    add_data(parser, required=True)
    parser.add_argument("--out", metavar="D", help="for the results and the report (default: runs/test)")
    add_runtime(parser)
    add_shared(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.test import test

    scores = test(
        args.weights, data_paths(args) or [], data_options=data_options(args), runtime=args.runtime, **shared(args)
    )
    show(scores, args)


def add_shared(parser: argparse.ArgumentParser, tile: str | None = "auto") -> None:
    """The arguments that tools/test.py takes too."""
    parser.add_argument(
        "--split", metavar="S", help="default: the one the weights were validated on, else val, else test"
    )
    add_protocol(parser)
    parser.add_argument("--show-dir", metavar="D", help="draw every image's detections here")
    parser.add_argument("--name", metavar="N", help="the run's name in tables (default: from the weights' path)")
    add_detector_options(parser, tile=tile)
    add_json(parser)


def shared(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in ("split", "protocol", "out", "show_dir", "name")}
    given |= {"radius": args.radius} if args.radius else {}
    return {**given, **detector_options(args), "command": shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])}


def show(scores: Scores | None, args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps(scores.to_json() if scores else {}))
    else:
        print(scores.table() if scores else "The split has no labels, so there is nothing to score.")
