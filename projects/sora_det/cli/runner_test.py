"""tools/test.py: MMDetection's usual arguments, and ours."""

from __future__ import annotations

import argparse
import json
import os

from sora_det.cli.launching import add_launcher, note_local_rank
from sora_det.cli.options import add_data, cfg_options, data_options, data_paths
from sora_det.cli.test import add_shared, shared, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a name such as sora_det_visdrone")
    parser.add_argument("checkpoint", metavar="WEIGHTS", nargs="?", help="default: the config's load_from")
    add_data(parser, "a data set as it is shipped (default: the config's)")
    parser.add_argument("--work-dir", metavar="D", help="for the results and the report (default: runs/test)")
    parser.add_argument("--out", metavar="FILE", help="also write the predictions to this .json or .pkl file")
    parser.add_argument("--show", action="store_true", help="show each image's detections in a window")
    parser.add_argument("--wait-time", type=float, default=2, metavar="S", help="seconds per image; 0 waits for a key")
    add_shared(parser, tile=None)
    add_launcher(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.runner_test import test_with_runner

    note_local_rank(args)
    scores = test_with_runner(
        *(args.config, args.checkpoint, data_paths(args)),
        work_dir=args.work_dir,
        launcher=args.launcher,
        cfg_options=cfg_options(args),
        show=args.show,
        wait_time=args.wait_time,
        **{"data_options": data_options(args), **shared(args)},
    )
    if int(os.environ.get("RANK", 0)):
        return
    if not isinstance(scores, dict):
        show(scores, args)
    else:
        print(json.dumps(scores) if args.json else "\n".join(f"{name}: {value}" for name, value in scores.items()))
