"""`sora-det survey`."""

from __future__ import annotations

import argparse

from sora_det.cli.job_options import add_job_options, exit_status, job_options, one_stop_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a flight's photos or videos: files, a folder or a glob")
    add("--results", metavar="FILE", help="any detector's COCO results, with file_name, to use instead of detecting")
    add_job_options(parser, out="runs/survey", default_conf="the weights'; all of --results")


def run(args: argparse.Namespace) -> int:
    from sora_det.workflows.survey import survey

    with one_stop_message(args):
        summary = survey(args.sources, results=args.results, **job_options(args))
    if summary is None:
        return 0
    print(summary.to_json() if args.json else f"{summary.table()}\nResults are in {args.out}; open review.html there.")
    return exit_status(summary.errors, args.out)
