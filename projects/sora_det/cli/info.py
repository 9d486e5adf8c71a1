"""`sora-det info`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_json
from sora_det.common.names import one_line
from sora_det.weights.zoo import DEFAULT, ZOO


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CONFIG|WEIGHTS", nargs="?", help="default: the bundled weights")
    parser.add_argument("--zoo", action="store_true", help="list the models that --weights NAME picks")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.zoo:
        models = {name: {**model._asdict(), "default": name == DEFAULT} for name, model in ZOO.items()}
        lines = (
            f"{name:<18} {m.finds}{' (default)' * (name == DEFAULT)}\n{'':<18} {m.terms}" for name, m in ZOO.items()
        )
        print(json.dumps(models) if args.json else "\n".join(lines))
        return
    from sora_det.workflows.info import describe, shortcut_lines

    facts = describe(args.source)
    if args.json:
        print(json.dumps(facts))
        return
    trained = f"{facts['params_train']:,} as trained, " if "params_train" in facts else ""
    print(f"Parameters  {trained}{facts['params_fused']:,} fused")
    if facts.get("params_with_auxiliary") != facts.get("params_train"):
        print(f"            {facts['params_with_auxiliary']:,} with the branch that only training runs")
    if "gflops" in facts:
        print(f"GFLOPs      {facts['gflops']:.1f} fused, at 640 x 640")
    ground = f", at {facts['gsd']:.3g} m per pixel" if facts["gsd"] else ""
    print(f"Input       {facts['size']} px on the long side{ground}; {', '.join(map(one_line, facts['bands']))}")
    print(f"Classes     {', '.join(map(one_line, facts['classes']))}{', as points' * (facts['geometry'] == 'point')}")
    for line in shortcut_lines(facts):
        print(line)
