"""`sora-det predict`."""

from __future__ import annotations

import argparse
import sys

from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_json, positive
from sora_det.outputs.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a photo, raster or video, a folder, a glob or a stream's address")
    add("--weights", action="append", metavar="W", help="repeat for an ensemble (default: the bundled weights)")
    add("--out", default="runs/predict", metavar="D", help="the folder for results (default: %(default)s)")
    add("--conf", type=_score, default=0.25, metavar="C", help="the least score kept (default: %(default)s)")
    add(
        "--format",
        action="append",
        default=[],
        choices=FORMATS,
        metavar="F",
        help=f"one of {', '.join(FORMATS)}; may be repeated. predictions.json (coco) is always written",
    )
    add("--no-drawings", action="store_true", help="write no drawings and no annotated video")
    add("--bands", type=_bands, metavar="R,G,B", help="the bands of a TIFF to use, from 1: three, or one for grey")
    add("--track", action="store_true", help="give objects in video stable ids, and count the distinct ones")
    add("--every", type=positive, default=1, metavar="N", help="search only every Nth frame of a video")
    add_detector_options(parser)
    add_runtime(parser)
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
        runtime=args.runtime,
        **detector_options(args),
    )
    if summary.sources:
        print(summary.to_json() if args.json else f"{summary.table()}\nResults are in {args.out}")
    if summary.errors:
        print(f"error: {len(summary.errors)} source(s) failed; see summary.json in {args.out}", file=sys.stderr)
    return 1 if summary.errors else 0


def _score(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def _bands(text: str) -> list[int]:
    bands = [positive(part.strip()) for part in text.split(",")]
    if len(bands) not in (1, 3):
        raise argparse.ArgumentTypeError(f"{text!r} is not one band or three, such as 3,2,1")
    return bands
