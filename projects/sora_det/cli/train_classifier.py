"""`sora-det train-classifier`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from sora_det.cli.options import add_data, add_device, add_json, data_options, data_paths, positive

_OPTIONAL = ("epochs", "batch", "weights", "mix", "device", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data(parser, "a data set, as for `train`", required=True)
    parser.add_argument("--out", default="classifier.safetensors", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--weights", metavar="FILE", help="start from this ResNet-18, in safetensors (default: random)")
    parser.add_argument("--epochs", type=positive, metavar="N", help="default: 10")
    parser.add_argument("--batch", type=positive, metavar="N", help="crops per step (default: 64)")
    parser.add_argument("--mix", type=float, metavar="A", help="its share in a detection's score (default: 0.5)")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    add_device(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.train_classifier import train_classifier

    given = {name: getattr(args, name) for name in _OPTIONAL if getattr(args, name) is not None}
    result = train_classifier(data_paths(args) or [], args.out, data_options=data_options(args), **given)
    if args.json:
        print(json.dumps(asdict(result)))
    else:
        print(f"Wrote {result.path}, from {result.crops:,} crops. Give it to `predict` or `test` as --classifier.")
