"""These tests run where there is a GPU, and are skipped elsewhere. `make gpu-check` fails without one."""

import os

import pytest

from sora_det.inference.runtimes import cuda_graphs
from sora_det.models.precision import choose_device


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    device = choose_device()
    if device.type != "cuda":
        (pytest.fail if os.environ.get("SORA_DET_NEEDS_GPU") else pytest.skip)("PyTorch has no GPU to run on")
    monkeypatch.setattr(cuda_graphs, "_eager_jobs", set())
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)  # so that float32 can be compared with the CPU's
    return device
