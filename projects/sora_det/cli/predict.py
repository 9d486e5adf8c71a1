"""`sora-det predict`."""

from __future__ import annotations

import argparse
import os
import sys

from sora_det.cli.camera_options import add_camera_options, stand_ins
from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_json, positive
from sora_det.outputs.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a photo, raster or video, a folder, a glob or an address")
    add("--weights", action="append", metavar="W", help="repeat for an ensemble (default: the bundled weights)")
    add("--out", default="runs/predict", metavar="D", help="the folder for results (default: %(default)s)")
    add("--conf", type=score, metavar="C", help="the least score kept (default: the weights' own per class, else 0.25)")
    add(
        "--format",
        action="append",
        default=[],
        choices=FORMATS,
        metavar="F",
        help=f"one of {', '.join(FORMATS)}; may be repeated. predictions.json is always written, and for a "
        "georeferenced raster a GeoPackage unless another layer format is named",
    )
    add("--no-drawings", action="store_true", help="write no drawings, annotated video or review.html")
    add(
        "--bands",
        type=_bands,
        metavar="R,G,B",
        help="a raster's bands to use, by number from 1 or by name; one for grey",
    )
    add("--area", metavar="FILE", help="search rasters only within this layer's polygons")
    add("--zones", metavar="FILE", help="count the objects of rasters in each of this layer's polygons")
    add("--centres", "--centers", action="store_true", help="give a raster's layers points instead of boxes")
    add("--track", action="store_true", help="give objects in video stable ids, and count the distinct ones")
    add("--every", type=positive, default=1, metavar="N", help="search only every Nth frame of a video")
    add_detector_options(parser)
    add_runtime(parser)
    add_camera_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from sora_det.workflows.predict import predict

    summary = predict(
        args.sources,
        out=args.out,
        weights=args.weights,
        conf=args.conf,
        formats=args.format,
        drawings=not args.no_drawings,
        bands=args.bands,
        track=args.track,
        every=args.every,
        area=args.area,
        zones=args.zones,
        centres=args.centres,
        stand_ins=stand_ins(args),
        runtime=args.runtime,
        **detector_options(args),
    )
    if summary.sources and args.json:
        print(summary.to_json())
    elif summary.sources:
        print(f"{summary.report()}\nResults are in {args.out}")
        if summary.label_next and not args.no_drawings:
            print(f"To check them, open {os.path.join(args.out, 'review.html')}")
    if summary.errors:
        print(f"error: {len(summary.errors)} source(s) failed; see summary.json in {args.out}", file=sys.stderr)
    return 1 if summary.errors else 0


def score(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def _bands(text: str) -> list[int | str]:
    parts = [part.strip() for part in text.split(",")]
    return [part if part[:1].isalpha() else positive(part) for part in parts]
