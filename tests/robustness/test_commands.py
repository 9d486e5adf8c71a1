"""`predict`, `test` and `export` on a machine that fails them."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from helpers.breaking import Command, before, kill, limit_files
from sora_det.inference.runtimes.torch_runtime import TorchRuntime


@pytest.fixture(params=["predict", "test", "export"])
def command(request, data, one_epoch, tmp_path):
    weights, out = one_epoch / "best.safetensors", tmp_path / "out"
    return {
        "predict": ["predict", data / "images/val", "--weights", weights, "--conf", 0.001, "--out", out],
        "test": ["test", weights, "--data", data, "--out", out],
        "export": ["export", weights, "--to", "onnx", "--out", out / "model.onnx"],
    }[request.param]


def leftovers(folder):
    return [path for path in Path(folder).rglob("*") if ".part" in path.name]


def at_work(command, action):
    """In the first pass of the network, or while it is traced."""
    owner, name = (torch.nn.Conv2d, "forward") if command[0] == "export" else (TorchRuntime, "candidates")
    return partial(before, owner, name, action)


def test_a_full_disk(command, tmp_path):
    assert "cannot be written" in Command(command, partial(limit_files, 600)).message()
    assert not leftovers(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop(command, tmp_path, number):
    assert Command(command, at_work(command, partial(kill, number))).message(130) == "Stopped."
    assert not leftovers(tmp_path)


def test_out_of_memory(command):
    message = Command(command, at_work(command, partial(torch.empty, 1 << 58))).message()
    assert "out of memory. Lower --size" in message
