"""Real `sora-det` processes, forked from a server that has imported everything, and faults to plant in them."""

import ctypes
import errno
import gc
import multiprocessing
import os
import resource
import runpy
import signal
import socket
import sys
import tempfile
import warnings
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import torch

from helpers.training_cases import NARROW, as_arguments
from sora_det.cli.main import main
from sora_det.engine import budget
from sora_det.engine.loops import TrainLoop

PRELOADED = [
    *("pytest", "torch._dynamo", "torch.utils.cpp_extension", "torch.distributed.run", "mmdet.visualization"),
    *("mmdet.models", "mmdet.datasets", "mmdet.engine", "mmdet.evaluation", "matplotlib.backends.backend_svg"),
    *("sora_det.registry", "sora_det.workflows.train", "sora_det.workflows.test", "sora_det.visualization.report"),
    *(
        "torchvision",
        "sora_det.inference.runtimes.torch_runtime",
        "sora_det.workflows.predict",
        "sora_det.workflows.export",
    ),
    *("sora_det.deploy.exporter", "sora_det.cli.main"),
]
HANG_SECONDS = 240
THOROUGH = bool(os.environ.get("SORA_DET_THOROUGH"))
FAST = {"train_dataloader.dataset.crops.side": 64}
server = multiprocessing.get_context("forkserver")


def training(data, folder, *more, config="sora_det_visdrone", options=None):
    settings = {**NARROW, **(FAST if config == "sora_det_fast" else {}), **(options or {})}
    return ["train", config, "--data", data, "--work-dir", folder, "--device", "cpu", *more, *as_arguments(settings)]


def resuming(folder, *more, config="sora_det_visdrone"):
    return ["train", config, "--work-dir", folder, "--device", "cpu", "--resume", *more]


class Command:
    """Starts `sora-det`, or a Python file, in a process group of its own. Each of `faults` is called there first."""

    def __init__(self, arguments, *faults, **variables):
        self._errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
        plan = [str(each) for each in arguments], faults, environment, self._errors.name
        self.process = server.Process(target=_child, args=plan)
        self.process.start()

    def wait(self):
        self.process.join(HANG_SECONDS)
        hung, self.status = self.process.is_alive(), self.process.exitcode
        if hung:
            os.killpg(self.process.pid, signal.SIGKILL)
        with self._errors:
            self.text = Path(self._errors.name).read_text()
        assert not hung and "Traceback" not in self.text, self.text
        return self

    def ended(self, status=0):
        assert self.wait().status == status, self.text
        return self

    def message(self, status=2):
        """The one message with which it ended."""
        lines = self.ended(status).text.splitlines()
        endings = [line for line in lines if line.startswith(("error: ", "Stopped"))]
        assert endings == lines[-1:], self.text
        return endings[0]


def _child(arguments, faults, environment, errors):
    gc.freeze()  # a collection would copy every page of the server
    os.setsid()
    os.environ.update(environment)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    for fault in faults:
        fault()
    if arguments[0].endswith(".py"):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    sys.exit(main(arguments))


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def two_ranks(arguments, first=(), second=()):
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [
        Command(arguments, *faults, RANK=str(rank), LOCAL_RANK=str(rank), **group)
        for rank, faults in enumerate((first, second))
    ]


def results(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix in (".pth", ".safetensors")}


# When a fault strikes.


def before(owner, name, action, when=None):
    """Call `action` before a method, the first time that `when` holds of its arguments."""
    original, pending = getattr(owner, name), [action]

    def wrapped(*arguments, **settings):
        if pending and (when is None or when(*arguments)):
            pending.pop()()
        return original(*arguments, **settings)

    setattr(owner, name, wrapped)


def in_epoch(epoch, action, iteration=1):
    """Epochs count from 0."""
    return partial(before, TrainLoop, "run_iter", action, partial(_reached, epoch, iteration))


def _reached(epoch, iteration, loop, index, batch):
    return loop.epoch >= epoch and index >= iteration


def half_way_through(name, action):
    """While the file of this name is being written."""
    before_now, (stem, suffix) = Path.write_bytes, name.split(".")

    def write_bytes(path, content):
        if path.match(f".{stem}.*.part.{suffix}"):
            before_now(path, content[: len(content) // 2])
            action()
        return before_now(path, content)

    Path.write_bytes = write_bytes


def after_cpu_seconds(seconds, action):
    signal.signal(signal.SIGPROF, lambda *_: action())
    signal.setitimer(signal.ITIMER_PROF, seconds)


# What strikes.


def kill(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def signal_group(number):
    """As a terminal and a scheduler do."""
    os.killpg(0, number)


def kill_worker():
    multiprocessing.active_children()[0].kill()


def note_workers(path):
    Path(path).write_text(" ".join(str(child.pid) for child in multiprocessing.active_children()))


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def limit_files(size):
    """No file grows past this: the nearest to a full disk that needs no mount."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def limit_memory(spare):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, resource.RLIM_INFINITY))


def clock(step):
    """An iteration takes `step` seconds, and nothing else takes any."""
    now, iterate, run = [0], TrainLoop.run_iter, TrainLoop.run

    def run_iter(*arguments):
        iterate(*arguments)
        now[0] += step

    def run_from_zero(loop):
        loop.stopwatch.started = 0
        return run(loop)

    budget.monotonic, TrainLoop.run_iter, TrainLoop.run = lambda: now[0], run_iter, run_from_zero


def shorten_patience():
    torch.distributed.group.WORLD.set_timeout(timedelta(seconds=1))


def obey_permissions(closed):
    """Root gives up its capabilities, and with them its right to write into the folder `closed`."""
    if os.geteuid() == 0:
        version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0
    with suppress(PermissionError):
        Path(closed, "probe").touch()
        raise AssertionError(f"{closed} can be written")
