"""The arguments with which MMDetection's tools and PyTorch's launchers start a Runner."""

from __future__ import annotations

import argparse
import os


def add_launcher(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options", nargs="+", action="extend", metavar="KEY=VALUE", help="change config values by dotted key"
    )
    parser.add_argument(
        "--launcher",
        choices=("none", "pytorch", "slurm", "mpi"),
        default="none",
        help="torchrun is recognised by itself",
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, metavar="N", help="as torch.distributed.launch gives")


def note_local_rank(args: argparse.Namespace) -> None:
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
