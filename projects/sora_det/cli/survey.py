"""`sora-det survey`."""

from __future__ import annotations

import argparse
import sys

from sora_det.cli.camera_options import add_camera_options, stand_ins
from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_json, positive
from sora_det.cli.predict import score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a flight's photos or videos: files, a folder or a glob")
    add("--out", default="runs/survey", metavar="D", help="the folder for results (default: %(default)s)")
    add("--results", metavar="FILE", help="any detector's COCO results, with file_name, to use instead of detecting")
    add("--weights", action="append", metavar="W", help="repeat for an ensemble (default: the bundled weights)")
    add("--conf", type=score, metavar="C", help="the least score kept (default: the weights'; all of --results)")
    add("--every", type=positive, default=1, metavar="N", help="search only every Nth frame of a video")
    add_camera_options(parser)
    add_detector_options(parser)
    add_runtime(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from sora_det.workflows.survey import survey

    summary = survey(
        args.sources,
        out=args.out,
        results=args.results,
        weights=args.weights,
        conf=args.conf,
        every=args.every,
        stand_ins=stand_ins(args),
        runtime=args.runtime,
        **detector_options(args),
    )
    print(summary.to_json() if args.json else f"{summary.table()}\nResults are in {args.out}; open review.html there.")
    if summary.errors:
        print(f"error: {len(summary.errors)} source(s) failed; see summary.json in {args.out}", file=sys.stderr)
    return 1 if summary.errors else 0
