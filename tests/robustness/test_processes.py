"""Two processes on this machine's loopback, and the launcher."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from helpers.breaking import (
    HANG_SECONDS,
    THOROUGH,
    Command,
    free_port,
    half_way_through,
    in_epoch,
    kill,
    no_space,
    results,
    resuming,
    shorten_patience,
    two_ranks,
)

TOOLS = Path(__file__).parents[2] / "tools"

CONFIG = """
from mmengine.config import read_base
from lose_rank import LoseRank
with read_base():
    from sora_det.configs.sora_det_visdrone import *
custom_hooks = [dict(type=LoseRank)]
"""
HOOK = """
import os, signal
from mmengine.hooks import Hook

class LoseRank(Hook):
    def after_train_iter(self, runner, **_):
        if runner.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
"""
# Each process does what its rank's argument says, once both have started.
PROGRAM = """
import argparse, os, pathlib, signal, sys, time
from sora_det import UserError
from sora_det.cli.main import execute
from sora_det.engine.failures import LostProcessError

def run(args):
    here, deed = pathlib.Path(__file__).parent, args.deeds[int(os.environ["RANK"])]
    (here / f"started{os.environ['RANK']}").touch()
    while len(list(here.glob("started*"))) < 2:
        time.sleep(0.05)
    if deed == "interrupt":
        os.kill(os.getppid(), signal.SIGINT)
    if deed == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if deed == "mistake":
        raise UserError("a mistake")
    if deed == "lost":
        raise LostProcessError("lost contact")
    time.sleep(100)

parser = argparse.ArgumentParser()
parser.add_argument("deeds", nargs=2)
parser.set_defaults(run=run)
sys.exit(execute(parser))
"""


@pytest.mark.skipif(not THOROUGH, reason="slow; set SORA_DET_THOROUGH=1")
def test_the_script_names_a_lost_rank(earlier, tmp_path):
    (tmp_path / "lose_rank.py").write_text(HOOK)
    (tmp_path / "config.py").write_text(CONFIG)
    kept, variables = results(earlier), {"PYTHON": sys.executable, "PORT": free_port(), "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [TOOLS / "dist_train.sh", tmp_path / "config.py", "2", *map(str, resuming(earlier, "--epochs", 3)[2:])],
        env={**os.environ, **variables, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert done.returncode == 137 and "Traceback" not in done.stderr and done.stderr.count("error: ") == 1, done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: process 1 was killed by SIGKILL")
    assert results(earlier) == kept


def test_a_full_disk_in_one_process_ends_the_other(earlier):
    first, second = two_ranks(resuming(earlier, "--epochs", 3), [partial(half_way_through, "last.pth", no_space)])
    assert "last.pth: cannot be written" in first.message()
    assert "Lost contact with another process" in second.message(3)


def test_a_silent_process_is_given_up(earlier):
    """As when its machine has lost power, and no connection is closed."""
    arguments = resuming(earlier, "--epochs", 2)
    first, second = two_ranks(
        arguments, [in_epoch(1, shorten_patience, 0)], [in_epoch(1, partial(kill, signal.SIGSTOP), 0)]
    )
    try:
        assert "Timed out" in first.message(3)
    finally:
        second.process.kill()
        second.wait()


def test_a_process_that_never_comes_is_given_up_after_the_configs_timeout(earlier):
    group = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    arguments = resuming(earlier, "--cfg-options", "env_cfg.dist_cfg.timeout=1")
    assert "Timed out" in Command(arguments, **group).message(3)


def launch(tmp_path, *deeds, port=None):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return Command([TOOLS / "launch.py", "--nproc-per-node", 2, *address, "--", program, *deeds], OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    ("deeds", "status", "message"),
    [
        (("mistake", "mistake"), 2, "error: a mistake"),
        (("wait", "die"), 137, "error: process 1 was killed by SIGKILL"),
        (("wait", "lost"), 3, "error: lost contact"),
        (("wait", "interrupt"), 130, "Stopped."),
    ],
)
def test_the_launcher_gives_one_message_for_all(tmp_path, deeds, status, message):
    assert launch(tmp_path, *deeds).message(status).startswith(message)


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "its own PORT" in launch(tmp_path, "wait", "wait", port=taken.getsockname()[1]).message()
