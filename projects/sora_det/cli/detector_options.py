"""The options of `Detector`, as `predict` and `test` both take them."""

from __future__ import annotations

import argparse
from typing import Any

from sora_det.cli.options import add_device, positive
from sora_det.inference.runtimes.table import RUNTIMES

_NAMES = ("size", "tile", "tta", "classifier", "device", "precision", "batch")


def add_detector_options(parser: argparse.ArgumentParser, *, tile: str | None = "auto") -> None:
    """`tile` is the command's default for `--tile`."""
    parser.add_argument("--size", type=positive, metavar="N", help="long side of the input (default: the weights')")
    parser.add_argument(
        "--tile",
        type=_tile,
        default=tile,
        metavar="N|auto|off",
        help="cut images into tiles of N px; auto does so when shrinking would lose small objects "
        f"(default: {tile or 'as the config says'})",
    )
    parser.add_argument("--tta", action="store_true", help="merge three sizes and their mirror images")
    parser.add_argument("--classifier", metavar="FILE", help="rescore with a classifier from `train-classifier`")
    add_device(parser)
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16", "float16"), help="default: the fastest that the device has"
    )
    parser.add_argument("--batch", type=positive, metavar="N", help="images or tiles per pass (default: chosen)")


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", choices=RUNTIMES, help="what runs the network; weights are converted for it")


def detector_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `Detector`."""
    return {name: getattr(args, name) for name in _NAMES}


def _tile(text: str) -> str | int:
    if text in ("auto", "off"):
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, off or a number of pixels")
    return int(text)
