"""The `sora-det` command."""

from __future__ import annotations

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from sora_det import __version__
from sora_det.common.errors import UserError

# Each is a module of this package with `add_arguments(parser)` and `run(args)`; only the chosen one is imported.
COMMANDS = {
    "demo": "detect, fine-tune and score, in small, with nothing to download",
    "train": "train a detector on a data set",
    "train-classifier": "train a crop classifier that rescores detections",
    "test": "predict on a data set and score the result",
    "score": "score anyone's result files",
    "predict": "detect objects in photos, rasters and video",
    "export": "write a model for ONNX Runtime, OpenVINO or TensorRT, and check it",
    "info": "parameters, GFLOPs and classes of a config or of weights",
    "inspect": "count a data set's objects and look for problems",
    "table": "turn runs into tables and plots",
    "reproduce": "train and test every row of a paper's table; can be restarted",
    "compare": "draw several models' detections or feature maps side by side",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="sora-det", description="Find small objects in drone and satellite images.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = import_module(f"sora_det.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return execute(parser, argv)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Parse, call `args.run`, and turn a user's mistake into one message and an exit status."""
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    logger, notices = logging.getLogger("sora_det"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    try:
        return args.run(args) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ImportError as error:
        if "libGL" in str(error):
            fix = "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
            print(f"error: this OpenCV needs a desktop library ({error}). Replace it: {fix}", file=sys.stderr)
        elif error.name in ("torch", "torchvision", "safetensors", "mmengine", "mmdet"):
            print(f"error: this needs {error.name}, which is not installed. Install SORA-DET in full.", file=sys.stderr)
        else:
            raise
        return 2
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(notices)


class _Notices(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints each message once: training opens its data several times, and scores it every epoch."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._shown:
            self._shown.add(record.getMessage())
            super().emit(record)
