"""`sora-det test` and tools/test.py."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_data, add_json, add_runner_options, cfg_options, data_options, data_paths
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


def add_runner_arguments(parser: argparse.ArgumentParser) -> None:
    """MMDetection's usual arguments, and ours."""
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a name such as sora_det_visdrone")
    parser.add_argument("checkpoint", metavar="WEIGHTS", nargs="?", help="default: the bundled ones")
    parser.add_argument("--data", metavar="DATA", help="a data set as it is shipped (default: the config's)")
    parser.add_argument("--work-dir", metavar="D", help="for the results and the report (default: runs/test)")
    parser.add_argument("--out", metavar="FILE", help="also write the predictions to this .json file")
    add_shared(parser, tile=None)
    add_runner_options(parser)


def run_with_runner(args: argparse.Namespace) -> None:
    from sora_det.workflows.runner_test import test_with_runner

    scores = test_with_runner(
        *(args.config, args.checkpoint, args.data),
        work_dir=args.work_dir,
        launcher=args.launcher,
        cfg_options=cfg_options(args),
        **shared(args),
    )
    if int(os.environ.get("RANK", 0)) == 0:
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
