"""Arguments and value checks that several commands share."""

from __future__ import annotations

import argparse
from typing import Any

from sora_det.common.errors import UserError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="change config values by dotted key"
    )
    parser.add_argument(
        "--launcher", choices=("none", "pytorch", "slurm"), default="none", help="torchrun is recognised by itself"
    )


def cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    """`--cfg-options`, parsed as mmengine does; only now, since importing mmengine would slow `--help`."""
    from mmengine.config import DictAction

    parsed = argparse.Namespace()
    for pair in args.cfg_options or ():
        if "=" not in pair:
            raise UserError(f"--cfg-options {pair}: has no value. Write KEY=VALUE, as in model.neck.depth=2.")
    DictAction([], "options")(argparse.ArgumentParser(), parsed, args.cfg_options or [])
    return parsed.options
