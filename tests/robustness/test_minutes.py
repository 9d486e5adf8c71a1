"""`--minutes` in real processes. Their clock moves with the iterations, so nothing here is timed."""

import json
import re
import signal
from functools import partial

import torch

from helpers.breaking import Command, clock, in_epoch, kill, results, resuming, training, two_ranks

SELDOM = {"train_cfg.val_interval": 100, "default_hooks.checkpoint.interval": 2}


def history(folder):
    return json.loads((folder / "history.json").read_text())


def test_two_processes_with_workers_and_other_clocks_are_killed_resume_and_end_in_time(data, tmp_path):
    options = {**SELDOM, "train_dataloader.num_workers": 1}
    arguments = training(data, tmp_path, "--minutes", 10, config="sora_det_fast", options=options)
    ours, theirs = partial(clock, 30), partial(clock, 1)
    first, second = two_ranks(arguments, [ours], [theirs, in_epoch(5, kill, 0)])
    second.ended(-signal.SIGKILL)
    assert "Lost contact" in first.message(3)
    for rank in two_ranks(resuming(tmp_path, config="sora_det_fast"), [ours], [theirs]):
        rank.ended()
    rows = history(tmp_path)
    assert [row["epoch"] for row in rows] == list(range(1, 11)) and rows[-1]["minutes"] == 10 and "AP" in rows[-1]


def test_minutes_after_epochs_survive_a_kill_and_epochs_follow_minutes(data, tmp_path):
    minute, options = partial(clock, 60), {**SELDOM, "train_dataloader.batch_size": 6}
    Command(training(data, tmp_path, "--epochs", 11, options=options), minute).ended()
    kept = results(tmp_path)
    assert "already taken 11 minutes" in Command(resuming(tmp_path, "--minutes", 5), minute).message()
    assert results(tmp_path) == kept

    Command(resuming(tmp_path, "--minutes", 20), minute, in_epoch(12, kill, 0)).ended(-signal.SIGKILL)
    Command(resuming(tmp_path), minute).ended()
    assert history(tmp_path)[-1]["minutes"] == 20 and len(history(tmp_path)) == 16

    assert "16 epochs already" in Command(resuming(tmp_path, "--epochs", 3), minute).ended().text
    Command(resuming(tmp_path, "--epochs", 18), minute).ended()
    assert torch.load(tmp_path / "last.pth")["meta"]["epoch"] == 18 and history(tmp_path)[-1]["minutes"] == 22


def test_a_budget_that_the_start_uses_up_ends_at_once_and_says_so(data, tmp_path):
    command = Command(training(data, tmp_path, "--minutes", 1e-6, config="sora_det_fast")).ended()
    assert "leaves no time to train" in command.text and len(history(tmp_path)) == 1


def test_every_timed_epoch_logs_its_loss_and_its_true_length(data, tmp_path):
    Command(training(data, tmp_path, "--minutes", 10, options=SELDOM), partial(clock, 30)).ended()
    lines = next(tmp_path.rglob("scalars.json")).read_text().splitlines()
    logged = [row["loss"] for row in map(json.loads, lines) if "loss" in row]
    torch.testing.assert_close(logged, [row["loss"] for row in history(tmp_path)])
    assert re.findall(r"Epoch\(train\) *\[\d+\]\[(.*?)\]", next(tmp_path.rglob("*.log")).read_text()) == ["2/2"] * 10
