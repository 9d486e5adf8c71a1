"""The options that stand in for a camera's missing metadata, as `predict` and `survey` both take them."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sora_det.media.placing import StandIns


def add_camera_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "positions on the ground", "The first four apply where a file records none."
    ).add_argument
    add("--height", type=float, metavar="M", help="metres above the take-off point")
    add("--pitch", type=float, metavar="DEG", help="the camera's pitch: -90 is straight down")
    add("--heading", type=float, metavar="DEG", help="the camera's heading, clockwise from north")
    add("--focal-length", type=float, metavar="MM", help="the 35 mm equivalent")
    add("--dem", metavar="FILE", help="a GeoTIFF of the ground's elevations (default: level ground)")
    add(
        "--takeoff",
        type=float,
        metavar="M",
        help="the take-off point's elevation in the DEM; without one, its height above the ground in view",
    )


def stand_ins(args: argparse.Namespace) -> StandIns:
    from sora_det.media.placing import StandIns

    return StandIns(args.height, args.pitch, args.heading, args.focal_length, args.dem, args.takeoff)
