"""The options of `Detector`, as every command that detects takes them."""

from __future__ import annotations

import argparse
import math
from typing import Any

from sora_det.cli.options import add_device, positive
from sora_det.inference.runtimes.table import RUNTIMES

_NAMES = ("size", "tile", "tta", "classifier", "device", "precision", "batch")
_NAMES_IF_GIVEN = ("gsd", "max_detections", "classes", "value_range", "skip")


def add_detector_options(parser: argparse.ArgumentParser, *, tile: str | None = "auto") -> None:
    """`tile` is the command's default for `--tile`."""
    parser.add_argument(
        "--gsd", type=_gsd, metavar="M", help="the sources' metres per pixel, where the files do not say or are wrong"
    )
    parser.add_argument("--classes", type=_names, metavar="A,B", help="keep only these classes")
    parser.add_argument("--max-detections", type=positive, metavar="N", help="keep only the best N of each image")
    parser.add_argument(
        "--range",
        dest="value_range",
        type=_range,
        metavar="LOW,HIGH",
        help="the values that map to black and white; write a negative one as --range=-5,40 (default: the weights', "
        "else each source's own)",
    )
    parser.add_argument(
        "--size", type=positive, metavar="N", help="long side at which a frame is seen (default: the weights')"
    )
    parser.add_argument(
        "--tile",
        type=_tile,
        default=tile,
        metavar="N|auto|off",
        help="cut images into tiles of N px; auto shows objects at the sizes that the weights were trained on "
        f"(default: {tile or 'as the config says'})",
    )
    parser.add_argument("--tta", action="store_true", help="merge three sizes and their mirror images")
    parser.add_argument("--classifier", metavar="FILE", help="rescore with a classifier from `train-classifier`")
    add_device(parser)
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16", "float16", "int8"),
        help="float32 gives exact results (default: int8 on a CPU where validation allowed it, except in scoring; "
        "else the device's fastest)",
    )
    parser.add_argument(
        "--skip",
        action=argparse.BooleanOptionalAction,
        help="skip empty ground (default: on a CPU where validation allowed it, unless a float precision is named)",
    )
    parser.add_argument("--batch", type=positive, metavar="N", help="images or tiles per pass (default: chosen)")


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", choices=RUNTIMES, help="what runs the network; weights are converted for it")


def detector_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `Detector`."""
    given = {name: value for name in _NAMES_IF_GIVEN if (value := getattr(args, name)) is not None}
    return {name: getattr(args, name) for name in _NAMES} | given


def _tile(text: str) -> str | int:
    if text in ("auto", "off"):
        return text
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, off or a number of pixels")
    return int(text)


def _gsd(text: str) -> float:
    match _numbers(text):
        case [gsd] if gsd > 0:
            return gsd
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of metres above 0, such as 0.05")


def _range(text: str) -> tuple[float, float]:
    match _numbers(text):
        case [low, high] if low < high:
            return low, high
    raise argparse.ArgumentTypeError(f"{text!r} is not a low and a higher value, such as 0,3000")


def _numbers(text: str) -> list[float]:
    """The finite numbers between commas; none if any part is something else."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _names(text: str) -> tuple[str, ...]:
    if names := tuple(filter(None, map(str.strip, text.split(",")))):
        return names
    raise argparse.ArgumentTypeError("names no class. Give names between commas, such as car,van")
