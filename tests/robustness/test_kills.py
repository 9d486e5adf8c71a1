"""SIGKILL, again and again in one run. SORA_DET_KILL_SEED draws other moments."""

import json
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from functools import partial

import psutil
import torch

from helpers.breaking import (
    HANG_SECONDS,
    THOROUGH,
    Command,
    after_cpu_seconds,
    half_way_through,
    in_epoch,
    kill,
    note_workers,
    resuming,
    training,
)
from sora_det.weights.files import load_weights

SEED = int(os.environ.get("SORA_DET_KILL_SEED", 0))


def writing(name, epoch):
    return in_epoch(epoch, partial(half_way_through, name, kill), 0)


def draw_kill(rng, epoch):
    """Somewhere between an epoch's start and the middle of its checkpoint."""
    if rng.random() < 0.3:
        return [writing(rng.choice(["last.safetensors", "last.pth"]), epoch)]
    return [in_epoch(epoch, partial(after_cpu_seconds, rng.uniform(0.001, 0.2), kill), 0), writing("last.pth", epoch)]


def saved_epoch(folder):
    """Whatever a kill leaves can be used."""
    for path in folder.glob("[!.]*.safetensors"):
        load_weights(path)
    return torch.load(folder / "last.pth")["meta"]["epoch"] if (folder / "last.pth").exists() else 0


def outcome(folder):
    states = [load_weights(folder / f"{name}.safetensors").state for name in ("best", "last")]
    checkpoint = torch.load(folder / "last.pth")
    rows = [{**row, "minutes": 0} for row in json.loads((folder / "history.json").read_text())]
    return states, checkpoint["training"]["live"], checkpoint["optimizer"]["state"], rows


def break_and_compare(config, data, tmp_path, epochs, kills):
    """`kills` pairs the faults with the epochs that must be saved after them. Only the first command has options."""
    whole, folder = tmp_path / "whole", tmp_path / "broken"
    Command(training(data, whole, "--epochs", epochs, config=config)).ended()
    arguments = training(data, folder, "--epochs", epochs, config=config)
    for faults, saved in kills:
        Command(arguments, *faults).ended(-signal.SIGKILL)
        assert saved_epoch(folder) == saved
        arguments = resuming(folder, config=config)
    Command(arguments).ended()
    torch.testing.assert_close(outcome(folder), outcome(whole), rtol=0, atol=0)
    assert not list(folder.glob(".*.part*")) and f"{epochs} of {epochs}" in (folder / "report.html").read_text()


def test_many_kills_end_with_the_weights_of_an_unbroken_run(data, tmp_path):
    """Of four epochs, the last has no mosaic."""
    rng, counts = random.Random(SEED), (2, 2, 5, 5) if THOROUGH else (0, 0, 1, 1)
    drawn = [[(draw_kill(rng, epoch), epoch) for _ in range(count)] for epoch, count in enumerate(counts)]
    kills = [
        *drawn[0],
        ([writing("best.safetensors", 0)], 0),
        ([writing("last.pth", 0)], 0),
        *drawn[1],
        *drawn[2],
        ([writing("history.json", 2)], 3),
        ([partial(half_way_through, "sora_det_visdrone.py", kill)], 3),
        *drawn[3],
        ([writing("history.json", 3)], 4),
        ([partial(half_way_through, "report.html", kill)], 4),
    ]
    assert len(kills) == (20 if THOROUGH else 8)
    break_and_compare("sora_det_visdrone", data, tmp_path, 4, kills)


def test_so_does_the_fast_recipe(data, tmp_path):
    rng = random.Random(SEED)
    break_and_compare("sora_det_fast", data, tmp_path, 3, [(draw_kill(rng, epoch), epoch) for epoch in (1, 2)])


def test_a_report_from_before_is_replaced_after_a_kill_at_the_very_end(earlier):
    Command(resuming(earlier, "--epochs", 2), writing("report.html", 1)).ended(-signal.SIGKILL)
    Command(resuming(earlier)).ended()
    assert "2 of 2" in (earlier / "report.html").read_text()


def test_loader_workers_end_with_a_killed_run(data, tmp_path):
    """With so many boxes, the batches that wait fill the workers' pipe."""
    crowded = shutil.copytree(data, tmp_path / "data")
    for labels in (crowded / "labels/train").iterdir():
        labels.write_text("".join(f"0 {x / 50} {y / 50} 0.1 0.1\n" for x in range(5, 45) for y in range(5, 45)))
    arguments = training(crowded, tmp_path / "run", options={"train_dataloader.num_workers": 2})
    faults = in_epoch(0, kill, 0), in_epoch(0, partial(note_workers, tmp_path / "workers"), 0)
    Command(arguments, *faults).ended(-signal.SIGKILL)
    workers = (tmp_path / "workers").read_text().split()
    assert len(workers) == 2
    deadline = time.monotonic() + HANG_SECONDS
    while (left := [pid for pid in map(int, workers) if running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


def running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
