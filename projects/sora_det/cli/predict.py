"""`sora-det predict`."""

from __future__ import annotations

import argparse
import os

from sora_det.cli.job_options import add_job_options, exit_status, job_options, one_stop_message
from sora_det.cli.options import positive
from sora_det.outputs.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a photo, raster or video, a folder, a glob or an address")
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
    add_job_options(parser, out="runs/predict", default_conf="the weights' own per class, else 0.25")


def run(args: argparse.Namespace) -> int:
    from sora_det.workflows.predict import predict

    with one_stop_message(args):
        summary = predict(
            args.sources,
            formats=args.format,
            drawings=not args.no_drawings,
            bands=args.bands,
            track=args.track,
            area=args.area,
            zones=args.zones,
            centres=args.centres,
            **job_options(args),
        )
    if summary.sources and args.json:
        print(summary.to_json())
    elif summary.sources:
        print(f"{summary.report()}\nResults are in {args.out}")
        if summary.label_next and not args.no_drawings:
            print(f"To check them, open {os.path.join(args.out, 'review.html')}")
    return exit_status(summary.errors, args.out)


def _bands(text: str) -> list[int | str]:
    parts = [part.strip() for part in text.split(",")]
    return [part if part[:1].isalpha() else positive(part) for part in parts]
