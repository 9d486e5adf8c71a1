"""`sora-det compare`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.detector_options import add_detector_options, detector_options
from sora_det.cli.options import add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="a photo, a folder or a glob")
    add("--weights", action="append", default=[], metavar="W", help="once for each model; `bundled` for our own")
    add("--name", action="append", default=[], metavar="N", help="once for each model (default: from its path)")
    add("--out", metavar="D", help="for the pictures (default: runs/compare)")
    add("--conf", type=float, metavar="C", help="the least score drawn (default: each model's own thresholds)")
    add("--features", action="store_true", help="also draw the feature maps that each model's head reads")
    add("--backbone", action="store_true", help="draw the backbone's feature maps instead")
    add_detector_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.compare import compare

    features = "backbone" if args.backbone else "neck" if args.features else None
    results = compare(
        args.images,
        args.weights,
        names=args.name,
        out=args.out,
        features=features,
        conf=args.conf,
        **detector_options(args),
    )
    if args.json:
        print(json.dumps({"images": [result._asdict() for result in results]}, default=str))
        return
    for result in results:
        print(f"{result.image}: {', '.join(f'{count:,} by {name}' for name, count in result.objects.items())}")
