"""`sora-det train` and tools/train.py."""

from __future__ import annotations

import argparse
import time

from sora_det.cli.launching import add_launcher, note_local_rank
from sora_det.cli.options import (
    add_data,
    add_device,
    cfg_options,
    data_options,
    data_paths,
    positive,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a name such as sora_det_fast")
    add_data(parser, "a data set as it is shipped; the classes come from it")
    parser.add_argument("--splits", type=_pair, metavar="TRAIN,VAL", help="the splits to train and to validate on")
    parser.add_argument("--work-dir", metavar="D", help="for the weights and the report (default: work_dirs/CONFIG)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive, metavar="N")
    length.add_argument(
        "--minutes", type=float, metavar="N", help="end after this time, with the schedule fitted to it"
    )
    parser.add_argument("--batch", type=positive, metavar="N", help="images per iteration and process")
    parser.add_argument("--size", type=positive, metavar="N", help="the images' long side, a multiple of 32")
    parser.add_argument("--oriented", action="store_true", help="learn oriented boxes from rotated boxes or polygons")
    parser.add_argument(
        "--weights", nargs="?", const="bundled", metavar="W", help="fine-tune these weights; alone, the bundled ones"
    )
    parser.add_argument(
        "--backbone", metavar="NAME", help="a pretrained timm backbone, such as resnet18.a1_in1k, or its file"
    )
    parser.add_argument(
        "--transfer", metavar="FILE", help="start from the blocks shared with another model, such as yolov9s.pt"
    )
    parser.add_argument(
        "--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help="go on with a stopped run"
    )
    parser.add_argument("--amp", action="store_true", help="mixed precision, even where it is not the fastest")
    parser.add_argument("--auto-scale-lr", action="store_true", help="scale the learning rate with the batch")
    parser.add_argument("--verbose", action="store_true", help="also print mmengine's log")
    add_device(parser)
    add_launcher(parser)
    parser.set_defaults(stopped="Stopped. The same command with --resume goes on from the last finished epoch.")


def _pair(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) != 2 or not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not two names, as in train,val")
    return names


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    from sora_det.workflows.train import train

    names: tuple[str, ...] = ("work_dir", "epochs", "minutes", "batch", "size", "weights", "transfer", "backbone")
    names += ("splits", "oriented", "amp", "auto_scale_lr", "device", "launcher", "verbose")
    note_local_rank(args)
    train(
        args.config,
        data_paths(args),
        data_options=data_options(args),
        resume=True if args.resume == "auto" else args.resume,
        started=started,
        options=cfg_options(args),
        **{name: getattr(args, name) for name in names},
    )
