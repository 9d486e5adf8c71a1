"""Arguments and value checks that several commands share."""

from __future__ import annotations

import argparse
from typing import Any

from sora_det.common.errors import UserError
from sora_det.datasets.options import LABEL_FORMATS, UNLABELLED, DataOptions


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_data(
    parser: argparse.ArgumentParser, help: str = "a data set as it is shipped", *, required: bool = False
) -> None:
    """Add `--data`, which may be repeated, and the options that say how to read it."""
    parser.add_argument("--data", action="append", metavar="DATA", required=required, help=f"{help}; may be repeated")
    add_data_options(parser)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data, where its files leave a choice").add_argument
    add("--labels", metavar="PATH", help="the annotation file, folder or GIS layer to use")
    add("--label-format", choices=LABEL_FORMATS, metavar="F", help="the format to read: %(choices)s")
    add("--label-field", metavar="F", help="the field of a GIS layer that holds the class")
    add("--area", metavar="FILE", help="a GIS layer of the ground that was labelled")
    add("--bands", type=_names, metavar="A,B", help="the bands to train on, by name or number")
    add("--unlabelled", choices=UNLABELLED, help="what images without labels are (default: background if they are few)")


def data_paths(args: argparse.Namespace) -> str | list[str] | None:
    """What `add_data` was given, for `open_dataset`: one path, several, or None."""
    return args.data[0] if args.data and len(args.data) == 1 else args.data


def data_options(args: argparse.Namespace) -> DataOptions:
    return DataOptions(
        labels=args.labels,
        label_field=args.label_field,
        area=args.area,
        bands=args.bands,
        label_format=args.label_format,
        unlabelled=args.unlabelled,
    )


def _names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as red,green,blue or 4,1,2")
    return names


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    """`--cfg-options`, parsed as mmengine does; only now, since importing mmengine would slow `--help`."""
    from mmengine.config import DictAction

    parsed = argparse.Namespace()
    for pair in args.cfg_options or ():
        if "=" not in pair:
            raise UserError(f"--cfg-options {pair}: has no value. Write KEY=VALUE, as in model.neck.depth=2.")
    DictAction([], "options")(argparse.ArgumentParser(), parsed, args.cfg_options or [])
    return parsed.options
