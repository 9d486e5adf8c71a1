"""`sora-det export`."""

from __future__ import annotations

import argparse
import json

from sora_det.cli.options import add_data_options, add_json, data_options, positive
from sora_det.inference.runtimes.table import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", metavar="WEIGHTS", nargs="?", help="default: the bundled ones")
    add("--to", required=True, choices=TARGETS, help="the runtime to write for")
    add("--out", required=True, metavar="PATH", help="an .onnx file; for OpenVINO, an .xml file or a folder")
    add("--size", type=positive, metavar="N", help="long side at which images are seen (default: the weights')")
    add("--static", type=_frame, metavar="WxH", help="take only images of this size, such as 1920x1080 (default: any)")
    add("--batch", type=positive, metavar="N", help="take exactly N images (default: 1 with --static, else any number)")
    add("--no-nms", action="store_true", help="end the graph at the best candidates")
    add("--max-detections", type=positive, metavar="N", help="rows that the graph gives other programs (default: 500)")
    add("--int8", metavar="DATA", help="quantise: calibrate on this data set's train split, and score on its val")
    add("--max-drop", type=float, metavar="AP", help="the most that INT8 may lose (default: 0.7)")
    add_data_options(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from sora_det.common.errors import UserError
    from sora_det.workflows.export import MAX_DROP, export

    if args.max_drop is not None and args.int8 is None:
        raise UserError("--max-drop is for --int8. Leave it out, or name a data set with --int8.")
    result = export(
        *(args.weights, args.to, args.out),
        size=args.size,
        frame=args.static,
        batch=args.batch or (1 if args.static else None),
        nms=not args.no_nms,
        max_detections=args.max_detections,
        int8=args.int8,
        data_options=data_options(args),
        max_drop=MAX_DROP if args.max_drop is None else args.max_drop,
    )
    print(json.dumps(result.to_json()) if args.json else result.table())


def _frame(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return positive(height or width), positive(width)
