"""Starting a Runner: the device, the process group and the console."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from itertools import count

import torch
from mmengine.config import Config
from mmengine.runner import Runner
from torch import distributed

from sora_det.common.errors import UserError
from sora_det.compat.launch import join_processes, read_launcher, use_device
from sora_det.models.precision import choose_device

_runners = count()


@contextmanager
def processes(config: Config, launcher: str, device: str | None) -> Iterator[torch.device]:
    """Choose this process's device and, if a launcher started several processes, join them."""
    local_rank, world_size = read_launcher(launcher)
    chosen = choose_device(device)
    if world_size > 1 and chosen.type == "cuda" and torch.cuda.device_count() > 1:
        chosen = choose_device(f"cuda:{local_rank}")
    use_device(chosen)
    config.launcher = "pytorch" if world_size > 1 else "none"
    if world_size == 1 or distributed.is_initialized():
        yield chosen
        return
    join_processes(chosen)
    if distributed.get_rank():
        logging.getLogger("sora_det").setLevel(logging.ERROR)
    yield chosen
    distributed.destroy_process_group()


def console(*, verbose: bool) -> AbstractContextManager[object]:
    """Unless `verbose`, swallow what mmengine prints: standard output is for results."""
    return nullcontext() if verbose else redirect_stdout(io.StringIO())


def build_runner(config: Config, *, verbose: bool) -> Runner:
    """Unless `verbose`, mmengine's long account of itself goes to its log file only."""
    # mmengine keeps loggers and visualizers by name, so a second run would write into the first one's folder.
    if number := next(_runners):
        config.experiment_name = f"{config.get('experiment_name', 'run')}_{number}"
        if config.get("visualizer"):
            config.visualizer.name = f"visualizer_{number}"
    try:
        with console(verbose=verbose):
            runner = Runner.from_cfg(config)
    except (TypeError, ValueError, KeyError) as error:
        raise UserError(f"{config.filename}: cannot be built ({error}). Correct the config or its options.") from error
    for handler in runner.logger.handlers:
        if type(handler) is logging.StreamHandler and not verbose:
            handler.setStream(sys.stderr)
            handler.setLevel(logging.ERROR)
    return runner
