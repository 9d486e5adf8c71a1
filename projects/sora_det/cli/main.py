"""The `sora-det` command."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module

from sora_det import __version__
from sora_det.common.errors import UserError
from sora_det.common.names import for_terminal
from sora_det.common.streams import surviving_closed_pipes
from sora_det.compat import yapf_cache
from sora_det.engine.failures import LostProcessError, disk_failure, out_of_memory

ENDINGS = "SORA_DET_ENDINGS"
"""Names a folder in which a process leaves its last message, so that its launcher can print one for all."""
MISTAKE, LOST_PROCESS, STOPPED = 2, 3, 130

# Each is a module of this package with `add_arguments(parser)` and `run(args)`; only the chosen one is imported.
COMMANDS = {
    "demo": "detect, fine-tune and score, in small, with nothing to download",
    "train": "train a detector on a data set",
    "train-classifier": "train a crop classifier that rescores detections",
    "test": "predict on a data set and score the result",
    "score": "score anyone's result files",
    "predict": "detect objects in photos, rasters and video",
    "survey": "from a flight's photos to each object once, on a map",
    "calibrate": "make weights faster on a CPU, where validation allows: INT8, and skipping empty ground",
    "export": "write a model for ONNX Runtime, OpenVINO or TensorRT, and check it",
    "info": "parameters, GFLOPs and classes of a config or of weights",
    "inspect": "count a data set's objects and look for problems",
    "table": "turn runs into tables and plots",
    "reproduce": "train and test every row of a paper's table; can be restarted",
    "compare": "draw several models' detections or feature maps side by side",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and a last collection of all that PyTorch imported is time lost
        atexit.register(gc.freeze)
        warnings.filterwarnings("ignore", module=r"PIL\.")  # on odd EXIF data, which counts as missing
        if not {"-h", "--help", "--version"} & set(sys.argv):
            from sora_det.common.allocator import keep_feature_maps

            keep_feature_maps()
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="sora-det", description="Find small objects in drone and satellite images.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:
            module = import_module(f"sora_det.cli.{name.replace('-', '_')}")
            command._negative_number_matcher = re.compile(r"-\.?\d")  # as in `--range -20,40`; Python 3.14's rule
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return execute(parser, argv)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Parse, call `args.run`, and turn a mistake, a machine's failure or a stop into one message and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names may be in any script
    yapf_cache.repair()
    with surviving_closed_pipes():
        return _run(parser.parse_args(argv))


def _run(args: argparse.Namespace) -> int:
    logger, notices = logging.getLogger("sora_det"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(notices)
    stops: list[int] = []
    try:
        with _stoppable(stops):
            return args.run(args) or 0
    except (Exception, KeyboardInterrupt) as error:
        if stops or isinstance(error, KeyboardInterrupt):  # an interrupted library may raise anything
            if ending := getattr(args, "stopped", "Stopped."):  # of several processes, one speaks for all
                _say(ending)
            return STOPPED
        if (message := _explain(error, args)) is None:
            raise
        _say(f"error: {message}")
        return LOST_PROCESS if isinstance(error, LostProcessError) else MISTAKE
    finally:
        logger.removeHandler(notices)


@contextmanager
def _stoppable(stops: list[int]) -> Iterator[None]:
    """Schedulers, containers and torchrun stop a job with SIGTERM: close its files as for Ctrl-C."""

    def stop(number: int, frame: object) -> None:
        stops.append(number)
        if hasattr(signal, "SIGCHLD"):  # the loader's workers may have got the signal too, which is then no news
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = (signal.SIG_DFL, signal.default_int_handler)
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) in usual}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _explain(error: BaseException, args: argparse.Namespace) -> object | None:
    """None for a fault of the program, whose traceback is wanted."""
    if isinstance(error, UserError):
        return error
    if isinstance(error, ImportError) and "libGL" in str(error):
        fix = "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        return f"this OpenCV needs a desktop library ({error}). Replace it: {fix}"
    if isinstance(error, ImportError) and error.name in ("torch", "torchvision", "safetensors", "mmengine", "mmdet"):
        return f"this needs {error.name}, which is not installed. Install SORA-DET in full."
    mismatch, found, _ = str(error).partition(" is used but incompatible")  # as mmdet and mmyolo word it on import
    if isinstance(error, AssertionError) and found:
        fix = "Run `pip uninstall mmcv mmcv-lite mmengine mmdet`, then install SORA-DET again"
        return f"{mismatch} is installed, which SORA-DET cannot use. {fix}."
    if out_of_memory(error):
        options = " or ".join(f"--{name}" for name in ("size", "tile", "batch") if name in args)
        return f"Ran out of memory. {f'Lower {options}, or close' if options else 'Close'} other programs."
    return disk_failure(error, getattr(args, "out", None) or "The output")


def _say(message: str) -> None:
    if folder := os.environ.get(ENDINGS):
        with suppress(OSError), open(os.path.join(folder, os.environ.get("RANK", "0")), "w", errors="replace") as file:
            file.write(message)
            file.flush()
            return
    print(message, file=sys.stderr)


class _Notices(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints each message once: training opens its data several times, and scores it every epoch."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._shown: set[str] = set()

    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._shown:
            self._shown.add(record.getMessage())
            super().emit(record)
