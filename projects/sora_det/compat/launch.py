"""mmengine's launcher assumes a GPU for every process, and chooses its device once, on import."""

from __future__ import annotations

import os
import subprocess
from datetime import timedelta

import torch
from mmengine.device import utils as device_utils
from torch import distributed

from sora_det.common.errors import UserError


def use_device(device: torch.device) -> None:
    """Make the Runner put the model on `device`."""
    device_utils.DEVICE = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device)


def read_launcher(launcher: str) -> tuple[int, int]:
    """This process's rank on its machine, and the number of processes. Other variables become torchrun's."""
    env = os.environ
    if launcher == "slurm":
        if "SLURM_PROCID" not in env:
            raise UserError("--launcher slurm: this is not a Slurm task. Start it with tools/slurm_train.sh.")
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_NTASKS"])
        env.setdefault("MASTER_PORT", "29500")
        if "MASTER_ADDR" not in env:
            hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_NODELIST"]], text=True)
            env["MASTER_ADDR"] = hosts.split()[0]
    elif launcher == "mpi":
        if "OMPI_COMM_WORLD_RANK" not in env:
            raise UserError("--launcher mpi: Open MPI's mpirun did not start this process. Use tools/dist_train.sh.")
        env.update(RANK=env["OMPI_COMM_WORLD_RANK"], WORLD_SIZE=env["OMPI_COMM_WORLD_SIZE"])
        env.update(LOCAL_RANK=env["OMPI_COMM_WORLD_LOCAL_RANK"])
        env.setdefault("MASTER_PORT", "29500")
        if "MASTER_ADDR" not in env:
            raise UserError("--launcher mpi: MASTER_ADDR is not set. Set it to the first machine's address.")
    elif launcher == "pytorch" and "WORLD_SIZE" not in env:
        raise UserError("--launcher pytorch: torchrun did not start this process. Use tools/dist_train.sh.")
    return int(env.get("LOCAL_RANK", 0)), int(env.get("WORLD_SIZE", 1))


def join_processes(device: torch.device, timeout: float | None = None) -> None:
    """Form the process group before the Runner would, with a backend that suits the device.

    Args:
        timeout: seconds to wait for a silent process; by default PyTorch's.
    """
    patience = None if timeout is None else timedelta(seconds=timeout)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
