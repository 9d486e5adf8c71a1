import shutil
import sys
from multiprocessing import forkserver

import pytest

from helpers.breaking import PRELOADED, Command, server, training
from sora_det.datasets.scenes import write_scenes

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    server.set_forkserver_preload(PRELOADED)
    yield
    forkserver._forkserver._stop()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("data"), train=6, val=2, size=64, length=16)


@pytest.fixture(scope="session")
def one_epoch(data, tmp_path_factory, fork_server):
    Command(training(data, folder := tmp_path_factory.mktemp("one_epoch"), "--epochs", 1)).ended()
    return folder


@pytest.fixture
def earlier(one_epoch, tmp_path):
    """A run of one epoch, to go on with."""
    return shutil.copytree(one_epoch, tmp_path / "run")
