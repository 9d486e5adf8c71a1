"""`sora-det demo`."""

from __future__ import annotations

import argparse

from sora_det.cli.options import add_device, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a photo, raster or video (default: a drawn scene)")
    parser.add_argument("--out", metavar="D", help="for everything that it makes (default: runs/demo)")
    parser.add_argument("--epochs", type=positive, default=4, metavar="N", help="of fine-tuning (default: %(default)s)")
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.workflows.demo import demo

    demo(args.source, args.out, args.epochs, args.device)
