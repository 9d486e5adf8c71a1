"""The shell scripts, with real processes."""

import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.config import Config

from helpers.training_cases import NARROW, as_arguments
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.compat.launch import read_launcher
from sora_det.engine.session import processes
from sora_det.workflows import run_folder
from sora_det.workflows import test as testing

TOOLS = Path(__file__).parents[2] / "tools"

WITNESS = """
import os, torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

@HOOKS.register_module()
class Witness(Hook):
    def __init__(self):
        self.scored, self.first = [], None
    def before_train_iter(self, runner, batch_idx, data_batch):
        self.first = data_batch.images if self.first is None else self.first
    def after_val_iter(self, runner, batch_idx, data_batch, outputs):
        self.scored.append((runner.epoch, os.path.basename(data_batch["img_path"])))
    def after_train(self, runner):
        model = runner.model.module
        seen = dict(
            live=model.state_dict(), averaged=model.average.network.state_dict(), scored=self.scored, first=self.first,
            cache=runner.train_dataloader.dataset.samples.images.cache.address.name,
        )
        torch.save(seen, f"{runner.work_dir}/rank{runner.rank}.pt")
"""
CHECK = """
import argparse, json, os
from sora_det.cli.train import add_arguments

add_arguments(parser := argparse.ArgumentParser())
print(json.dumps([vars(parser.parse_args()), dict(os.environ)]))
"""
CHECKING_PYTHON = f"""#!/bin/bash
while [[ $1 != */train.py ]]; do shift; done
exec {sys.executable} check.py "${{@:2}}"
"""
CONFIG = """
from mmengine.config import read_base
from witness import Witness
with read_base():
    from sora_det.configs.sora_det_visdrone import *
custom_hooks = [dict(type=Witness)]
"""


def launch(script, *arguments, cwd, **variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    env = {**os.environ, "PYTHON": sys.executable, "PORT": port, "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(cwd), env.get("PYTHONPATH")]))
    env |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run([TOOLS / script, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_two_processes_end_with_equal_weights_and_score_each_image_once(scenes, tmp_path):
    (tmp_path / "witness.py").write_text(WITNESS)
    (tmp_path / "config.py").write_text(CONFIG)
    ends = []
    for capture in (False, True):  # DDP's own reduction, and the one that follows a captured pass
        options = as_arguments({**NARROW, "optim_wrapper.capture": capture, "optim_wrapper.precision": "float32"})
        folder = tmp_path / str(capture)
        options += ["--data", scenes, "--epochs", 2, "--work-dir", folder, "--launcher", "pytorch"]
        assert "Epoch(train)" in launch("dist_train.sh", "config.py", 2, *options, cwd=tmp_path)
        a, b = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close([a["live"], a["averaged"]], [b["live"], b["averaged"]], rtol=0, atol=0)
        assert not torch.equal(a["first"], b["first"]) and a["cache"] == b["cache"]
        assert sorted(a["scored"] + b["scored"]) == [(e, f"{n:04d}.jpg") for e in (1, 2) for n in range(9, 14)]
        ends.append(a["live"])
    torch.testing.assert_close(*ends, rtol=1e-2, atol=1e-3)


def test_two_processes_score_as_one_does(tmp_path):
    from sora_det.datasets.scenes import write_scenes
    from sora_det.weights.spec import BUNDLED

    data = write_scenes(tmp_path / "data", train=1, val=3, size=256, length=44)
    arguments = ["sora_det_visdrone", BUNDLED, 2, "--data", data, "--size", 256, "--json", "--out", "all.json"]
    scores = json.loads(launch("dist_test.sh", *arguments, cwd=tmp_path))
    alone = testing.test([], data, size=256, out=tmp_path / "alone", device="cpu")
    assert scores["AP50"] > 5
    assert scores["AP"] == pytest.approx(alone.summary["AP"], abs=0.05)
    assert len({row["image_id"] for row in json.loads((tmp_path / "all.json").read_text())}) == 3


def started_with(script, *arguments, cwd, **variables):
    """The arguments and the environment that the script hands to tools/train.py, which is not run."""
    (cwd / "check.py").write_text(CHECK)
    (python := cwd / "python").write_text(CHECKING_PYTHON)
    python.chmod(0o755)
    return json.loads(launch(script, *arguments, cwd=cwd, PYTHON=str(python), **variables))


def test_one_process_takes_the_launcher_and_the_rank_that_scripts_pass(tmp_path):
    args, variables = started_with("dist_train.sh", "x.py", 1, "--launcher", "pytorch", "--local_rank=0", cwd=tmp_path)
    with mock.patch.object(os, "environ", variables):
        assert read_launcher(args["launcher"]) == (0, 1)
    with mock.patch.object(os, "environ", {"WORLD_SIZE": "4"}), mock.patch("sora_det.workflows.train.train"):
        assert main(["train", "sora_det_fast", "--local-rank", "3"]) == 0 and read_launcher("pytorch") == (3, 4)


def test_the_slurm_script_starts_training_under_srun(tmp_path):
    """`srun` here is a stand-in that notes its options and starts one task."""
    (srun := tmp_path / "srun").write_text(
        '#!/bin/bash\necho "$@" > srun.txt\nwhile [[ $1 != "$PYTHON" ]]; do shift; done\n'
        'SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 MASTER_ADDR=127.0.0.1 exec "$@"\n'
    )
    srun.chmod(0o755)
    arguments, path = ["gpu", "job", "x.py", "my run", "--epochs", 1], f"{tmp_path}:{os.environ['PATH']}"
    args, variables = started_with("slurm_train.sh", *arguments, cwd=tmp_path, GPUS="4", PATH=path)
    assert "--ntasks 4 --ntasks-per-node 4 --gres gpu:4" in (tmp_path / "srun.txt").read_text()
    assert (args["config"], args["work_dir"], args["epochs"], args["launcher"]) == ("x.py", "my run", 1, "slurm")
    with mock.patch.object(os, "environ", variables):
        assert read_launcher("slurm") == (0, 1)


def test_mpis_variables_become_torchruns(monkeypatch):
    ranks = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "8"}
    monkeypatch.setattr(os, "environ", variables := {**ranks, "MASTER_ADDR": "127.0.0.1"})
    assert read_launcher("mpi") == (1, 8) and variables["RANK"] == "5"


def test_slurms_variables_become_torchruns(monkeypatch):
    slurm = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_NTASKS": "16", "SLURM_NODELIST": "node[3-4]"}
    monkeypatch.setattr(os, "environ", slurm)
    monkeypatch.setattr(subprocess, "check_output", lambda command, text: "node3\nnode4\n")
    assert read_launcher("slurm") == (1, 16)
    assert (slurm["RANK"], slurm["MASTER_ADDR"]) == ("9", "node3")


@pytest.mark.parametrize(
    ("gpus", "variables", "index"),
    [
        (1, {}, 0),
        (4, {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "2"}, 2),
        (1, {"WORLD_SIZE": "4", "LOCAL_RANK": "2"}, 0),
        (1, {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, None),
    ],
)
def test_each_process_takes_its_gpu(monkeypatch, gpus, variables, index):
    """PyTorch's own `set_device` runs, down to the call into the driver."""
    taken = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    monkeypatch.setattr(torch._C, "_cuda_setDevice", taken.append, raising=False)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for name, value in {"is_available": True, "device_count": gpus, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr("sora_det.models.precision.usable_gpus", lambda: list(range(gpus)))
    with (
        pytest.raises(UserError, match="one per GPU") if index is None else nullcontext(),
        processes(Config(), "none", None),
    ):
        pass
    assert taken == ([] if index is None else [index])


def test_processes_that_see_different_checkpoints_do_not_start(unbroken, monkeypatch):
    monkeypatch.setattr(run_folder, "all_gather_object", lambda mine: [mine, None])
    with pytest.raises(UserError, match="not the same on every machine"):
        run_folder.recall(unbroken / "last.pth", {})
