"""`sora-det info`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_json
from sora_det.common.names import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CONFIG|WEIGHTS", nargs="?", help="default: the bundled weights")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.info import describe

    facts = describe(args.source)
    if args.json:
        print(json.dumps(facts))
        return
    print(f"Parameters  {facts['params_train']:,} as trained, {facts['params_fused']:,} fused")
    if facts["params_with_auxiliary"] != facts["params_train"]:
        print(f"            {facts['params_with_auxiliary']:,} with the branch that only training runs")
    print(f"GFLOPs      {facts['gflops']:.1f} fused, at 640 x 640")
    print(f"Input       {facts['size']} px on the long side")
    print(f"Classes     {', '.join(map(one_line, facts['classes']))}")
