"""What a machine does to a run. `Command` also checks that nothing hangs and that no traceback is printed."""

import os
import shutil
import signal
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from mmengine.visualization import LocalVisBackend

from helpers.breaking import (
    Command,
    before,
    half_way_through,
    in_epoch,
    kill,
    kill_worker,
    limit_files,
    limit_memory,
    no_space,
    obey_permissions,
    results,
    resuming,
    signal_group,
    training,
)
from sora_det.cli.main import main
from sora_det.engine.failures import out_of_memory
from sora_det.engine.loops import TrainLoop
from sora_det.inference.runtimes.torch_runtime import TorchRuntime
from sora_det.weights.files import load_weights

WORKERS = ("--cfg-options", "train_dataloader.num_workers=2")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (partial(limit_files, 2000), ".log"),
        (partial(before, LocalVisBackend, "add_config", partial(limit_files, 2000)), "run"),
        (partial(half_way_through, "sora_det_visdrone.py", no_space), "sora_det_visdrone.py"),
        (in_epoch(1, partial(limit_files, 4000)), ".log"),
        (partial(before, LocalVisBackend, "_dump", no_space), "run"),
        (partial(limit_files, 100_000), ".safetensors"),
    ],
    ids=["log at the start", "config of the log", "config", "log", "scalars", "weights"],
)
def test_a_full_disk_spoils_nothing(earlier, fault, named):
    kept, config = results(earlier), (earlier / "sora_det_visdrone.py").read_text()
    message = Command(resuming(earlier, "--epochs", 2), fault).message()
    assert f"{named}: cannot be written" in message
    assert results(earlier) == kept and not list(earlier.glob(".*.part*"))
    assert len((earlier / "sora_det_visdrone.py").read_text()) >= len(config)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (in_epoch(1, kill_worker, 0), "A loader worker died"),
        (partial(os.register_at_fork, after_in_child=partial(limit_files, 1000)), "--shm-size"),
    ],
    ids=["killed", "no shared memory"],
)
def test_a_failing_loader_worker_is_named(earlier, fault, advice):
    message = Command(resuming(earlier, "--epochs", 9, *WORKERS), fault).message()
    assert advice in message and "--resume" in message
    load_weights(earlier / "last.pth")


def test_an_image_that_goes_missing_is_named_also_by_a_worker(data, earlier, tmp_path):
    image = shutil.copytree(data, tmp_path / "data") / "images/train/0002.jpg"
    arguments = resuming(earlier, "--epochs", 2, "--data", tmp_path / "data", *WORKERS)
    assert Command(arguments, partial(before, TrainLoop, "run", image.unlink)).message().startswith(f"error: {image}: ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_leaves_a_checkpoint_and_a_report(earlier, number):
    command = Command(resuming(earlier, "--epochs", 3, *WORKERS), in_epoch(2, partial(signal_group, number)))
    assert "--resume" in command.message(130)
    assert torch.load(earlier / "last.pth")["meta"]["epoch"] == 2 and "2 of 3" in (earlier / "report.html").read_text()


def test_read_only_data_trains_and_a_read_only_folder_is_refused(data, earlier, tmp_path):
    closed = shutil.copytree(data, tmp_path / "closed")
    for path in (closed, *closed.rglob("*"), earlier):
        path.chmod(0o555)
    obey = partial(obey_permissions, closed)
    Command(training(closed, tmp_path / "new", "--epochs", 1), obey, SORA_DET_CACHE=str(closed / "cache")).ended()
    assert load_weights(tmp_path / "new/best.safetensors").spec.classes == ("car", "boat", "tent")
    assert "cannot be written" in Command(training(closed, closed / "run"), obey).message()
    assert "Permission denied" in Command(resuming(earlier, "--epochs", 2), obey).message()


def test_a_second_run_in_the_folder_leaves_the_first_alone(data, earlier):
    first = Command(
        resuming(earlier, "--epochs", 2), partial(half_way_through, "last.pth", partial(kill, signal.SIGSTOP))
    )
    try:
        while psutil.Process(first.process.pid).status() != psutil.STATUS_STOPPED:
            first.process.join(0.1)
        for arguments in (training(data, earlier), resuming(earlier)):
            assert "another run is training here" in Command(arguments).message()
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
    first.ended()
    assert torch.load(earlier / "last.pth")["meta"]["epoch"] == 2


def test_resume_does_not_mistake_an_older_run_for_one_without_a_checkpoint(data, one_epoch, tmp_path):
    kept = results(older := shutil.copytree(one_epoch, tmp_path / "work_dirs/sora_det_visdrone"))
    arguments, enter = (
        [each for each in training(data, None) if each not in ("--work-dir", None)],
        partial(os.chdir, tmp_path),
    )
    assert "gone" in Command([*arguments, "--data", "gone"], enter).message()
    assert list(older.parent.iterdir()) == [older]
    Command(arguments, enter, in_epoch(0, kill)).ended(-signal.SIGKILL)
    assert "sora_det_visdrone_2, stopped before" in Command([*arguments, "--resume"], enter).message()
    assert results(older) == kept


def test_a_run_out_of_memory_says_what_to_lower_and_resumes_with_checkpointing(earlier):
    scarce = partial(before, TrainLoop, "run", partial(limit_memory, 200 << 20))
    message = Command(resuming(earlier, "--epochs", 2, "--size", 2048), scarce).message()
    assert "in training. Lower --batch (now 2) or --size (now 2048), or set model.with_cp=True" in message
    Command(resuming(earlier, "--epochs", 2, "--cfg-options", "model.with_cp=True")).ended()
    assert torch.load(earlier / "last.pth")["meta"]["epoch"] == 2


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ((TrainLoop, "run_iter"), "training. Lower --batch (now 2) or train_dataloader.dataset.crops.side (now 64)"),
        ((TorchRuntime, "candidates"), "validation. Lower --size (now 64)."),
    ],
)
def test_the_fast_recipe_has_its_own_things_to_lower(data, tmp_path, place, advice):
    fault = partial(before, *place, partial(torch.empty, 1 << 58))
    message = Command(training(data, tmp_path, "--epochs", 1, config="sora_det_fast"), fault).message()
    assert advice in message and "--resume" not in message


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    "fail",
    [
        partial(torch.empty, 1 << 58),
        partial(np.empty, 1 << 58),
        partial(bytes, 1 << 60),
        partial(raise_error, RuntimeError("could not create a primitive")),
        partial(raise_error, torch.OutOfMemoryError("CUDA")),
    ],
)
def test_each_librarys_lack_of_memory_is_known(fail):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        fail()
    assert out_of_memory(caught.value)


def test_a_fault_of_the_program_keeps_its_traceback(monkeypatch):
    error = RuntimeError("could not create a primitive descriptor for a convolution")
    monkeypatch.setattr("sora_det.cli.info.run", lambda args: raise_error(error))
    with pytest.raises(RuntimeError, match="descriptor"):
        main(["info", "sora_det_fast"])
