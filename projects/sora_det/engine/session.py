"""Starting a Runner: the device, the process group and the console."""

from __future__ import annotations

import io
import logging
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.runner import Runner
from torch import distributed

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.compat.launch import join_processes, read_launcher, use_device
from sora_det.engine.conventions import uses_our_loop
from sora_det.engine.failures import LostProcessError, disk_failure
from sora_det.engine.parallel import unwrap
from sora_det.engine.settings import RESOLVED, config_name, type_name
from sora_det.models.precision import choose_device, fast_dtype
from sora_det.weights.spec import SPEC_KEY, ModelSpec

logger = logging.getLogger("sora_det")

_runners = count()


@contextmanager
def processes(config: Config, launcher: str, device: str | None) -> Iterator[torch.device]:
    """Choose this process's device and, if a launcher started several processes, join them."""
    local_rank, world_size = read_launcher(launcher)
    chosen = choose_device(device)
    if world_size > 1 and chosen.type == "cuda":
        gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if here > gpus:
            raise UserError(f"{here} processes were started on a machine with {gpus} GPUs. Start one per GPU.")
        chosen = choose_device(f"cuda:{local_rank if gpus > 1 else 0}")  # Slurm may show each task only its own
    use_device(chosen)
    config.launcher = "pytorch" if world_size > 1 else "none"
    if world_size == 1 or distributed.is_initialized():
        yield chosen
        return
    try:
        join_processes(chosen, config.get("env_cfg", {}).get("dist_cfg", {}).get("timeout"))
        if distributed.get_rank():
            logger.setLevel(logging.ERROR)
        yield chosen
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
            raise
        cause = re.sub(r"\[[^]]*:\d+\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
        raise LostProcessError(
            f"Lost contact with another process ({cause}). Look at the other machines' messages and the network, "
            "then start again; training goes on with --resume."
        ) from error
    distributed.destroy_process_group()


def _suit_the_cpu(config: Config) -> None:
    """mmengine's DDP wrapper and `AmpOptimWrapper` need a GPU."""
    if config.get("launcher", "none") != "none" and not config.get("model_wrapper_cfg"):
        config.model_wrapper_cfg = {"type": "AerialDDP"}
    if type_name(config.get("optim_wrapper")) == "AmpOptimWrapper":
        if fast_dtype(torch.device("cpu")) == torch.float32:
            logger.warning("This processor has no bfloat16 instructions, so mixed precision is slower than float32.")
        if not uses_our_loop(config):
            config.optim_wrapper.type = "CpuAmpOptimWrapper"


def console(*, verbose: bool) -> AbstractContextManager[object]:
    """Unless `verbose`, swallow what mmengine prints: standard output is for results."""
    return nullcontext() if verbose else redirect_stdout(io.StringIO())


@contextmanager
def building(config: Config) -> Iterator[None]:
    """Around building what a config describes: turns its mistakes into one message."""
    try:
        yield
    except (TypeError, ValueError, KeyError, AssertionError, FileNotFoundError) as error:
        raise UserError(f"{config.filename}: cannot be built ({error}). Correct the config or its options.") from error


class _Runner(Runner):
    """A full disk stops it with one error and spoils no file, and mmengine's own checkpoints work as weights."""

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if fn_name in ("after_load_checkpoint", "before_save_checkpoint"):
            model, meta = unwrap(self.model), kwargs["checkpoint"].get("meta", {})
            meta.pop("config", None)  # `resume` would execute it
            if hasattr(model, "spec") and fn_name == "before_save_checkpoint":
                meta.setdefault(SPEC_KEY, model.spec.to_json())
            elif hasattr(model, "spec") and self._resume and SPEC_KEY in meta:
                model.adopt_normalisation(ModelSpec.from_json(meta[SPEC_KEY], self._load_from))
        super().call_hook(fn_name, **kwargs)

    def build_logger(self, *arguments: Any, **settings: Any) -> Any:
        built = super().build_logger(*arguments, **settings)
        for handler in built.handlers:
            if isinstance(handler, logging.FileHandler):
                handler.handleError = partial(_stop_for_disk, handler)  # type: ignore[method-assign]
        return built

    @master_only
    def dump_config(self) -> None:
        """The copy may be the very config that is being resumed."""
        write_file(Path(self.work_dir, Path(self.cfg.filename or f"{self.timestamp}.py").name), self.cfg.pretty_text)


def _stop_for_disk(handler: logging.FileHandler, record: logging.LogRecord) -> None:
    """In place of a traceback for every line that is logged."""
    error = sys.exc_info()[1]
    if error is not None and (failure := disk_failure(error, handler.baseFilename)):
        raise failure from error
    logging.FileHandler.handleError(handler, record)


def build_runner(config: Config, *, verbose: bool) -> Runner:
    """Unless `verbose`, mmengine's long account of itself goes to its log file only."""
    if get_device() == "cpu":
        _suit_the_cpu(config)
    # Unless it is told, mmengine makes the whole process fork, which is unsafe on macOS and warns on Python 3.14.
    if not config.get("env_cfg", {}).get("mp_cfg", {}).get("mp_start_method"):
        config.merge_from_dict({"env_cfg.mp_cfg.mp_start_method": multiprocessing.get_start_method()})
    # mmengine keeps loggers and visualizers by name, so a second run would write into the first one's folder.
    if number := next(_runners):
        config.experiment_name = f"{config.get('experiment_name', 'run')}_{number}"
        if config.get("visualizer"):
            config.visualizer.name = f"visualizer_{number}"
    source = Path(config.filename or "")
    if source.is_file() and source.parent.resolve() == Path(config.work_dir).resolve():
        object.__setattr__(config, "_filename", str(source.with_name(f"{config_name(config)}{RESOLVED}.py")))
    with building(config), console(verbose=verbose):
        runner = _Runner.from_cfg(config)
    for handler in runner.logger.handlers:
        if type(handler) is logging.StreamHandler and not verbose:
            handler.setStream(sys.stderr)
            handler.setLevel(logging.ERROR)
    return runner
