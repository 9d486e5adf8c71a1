"""What `predict` and `survey` share: options, and how they end."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sora_det.cli.camera_options import add_camera_options, stand_ins
from sora_det.cli.detector_options import add_detector_options, add_runtime, detector_options
from sora_det.cli.options import add_json, positive


def add_job_options(parser: argparse.ArgumentParser, *, out: str, default_conf: str) -> None:
    add = parser.add_argument
    add("--weights", action="append", metavar="W", help="repeat for an ensemble (default: the bundled weights)")
    add("--out", default=out, metavar="D", help="the folder for results (default: %(default)s)")
    add("--conf", type=_score, metavar="C", help=f"the least score kept (default: {default_conf})")
    add("--every", type=positive, default=1, metavar="N", help="search only every Nth frame of a video")
    add_detector_options(parser)
    add_runtime(parser)
    add_camera_options(parser)
    add_json(parser)


def job_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for the workflows."""
    plain = {name: getattr(args, name) for name in ("weights", "out", "conf", "every", "runtime")}
    return {**plain, "stand_ins": stand_ins(args), **detector_options(args)}


@contextmanager
def one_stop_message(args: argparse.Namespace) -> Iterator[None]:
    """Of several processes that are stopped, only the last says so."""
    from sora_det.workflows.prediction.ranks import Stopped

    try:
        yield
    except Stopped as stop:
        args.stopped = str(stop)
        raise


def exit_status(errors: Sequence[str], out: str) -> int:
    """1, with a last line, if any source failed."""
    if errors:
        print(f"error: {len(errors)} source(s) failed; see summary.json in {out}", file=sys.stderr)
    return 1 if errors else 0


def _score(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")
