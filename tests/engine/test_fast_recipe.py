"""`sora_det_fast` and `--minutes`. The clock is a stand-in that moves with the work done, so nothing here is timed."""

import json
import shutil

import pytest
import torch

from helpers.training_cases import NARROW
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.datasets.scenes import write_scenes
from sora_det.engine import budget
from sora_det.engine.config import load_config
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.validation import DetectorValLoop
from sora_det.weights.files import load_weights
from sora_det.workflows import fitting
from sora_det.workflows.train import train

TINY = {key: value for key, value in NARROW.items() if key.startswith("model.")} | {"train_dataloader.batch_size": 2}


def history(folder):
    return json.loads((folder / "history.json").read_text())


class Clock:
    """An iteration takes `step` seconds and a validation `validation`, after 20 seconds of start-up."""

    def __init__(self, monkeypatch, step, validation=1, stop_at=None):
        self.now, self.rates = 20, []
        train_step, validate = TrainingStep.__call__, DetectorValLoop.run

        def timed_step(inner, *arguments):
            if stop_at and self.now > stop_at:
                raise KeyboardInterrupt
            self.now += step
            self.rates.append(inner.wrapper.param_groups[0]["lr"])
            return train_step(inner, *arguments)

        def timed_validation(loop):
            self.now += validation
            return validate(loop)

        monkeypatch.setattr(budget, "monotonic", lambda: self.now)
        monkeypatch.setattr(TrainingStep, "__call__", timed_step)
        monkeypatch.setattr(DetectorValLoop, "run", timed_validation)


@pytest.mark.parametrize("config", ["sora_det_fast", "sora_det_visdrone"])
def test_a_run_ends_in_its_minutes_with_its_schedule_complete(config, scenes, tmp_path, monkeypatch):
    clock = Clock(monkeypatch, step=10, validation=12)
    rows = history(train(config, scenes, work_dir=tmp_path, minutes=10, options=TINY, started=0))
    assert 570 < clock.now <= 600 and rows[-1]["minutes"] == pytest.approx(clock.now / 60)
    assert len(rows) == 10 and "AP" in rows[-1] and 1 <= sum("AP" in row for row in rows[:-1]) <= 2
    peak = clock.rates.index(max(clock.rates))
    assert clock.rates[peak:] == sorted(clock.rates[peak:], reverse=True) and clock.rates[-1] < 0.1 * max(clock.rates)


@pytest.mark.parametrize(("seconds", "step", "validation"), [(60, 0.05, 2), (1800, 0.7, 100), (36000, 2, 30)])
def test_the_budget_is_kept_at_any_length(seconds, step, validation):
    plan, now, validating = budget.Budget(seconds / 60), 5.0, 0
    plan.validation_pixels = validation / step / 0.3 * 1000
    for left in range(plan.epochs, 0, -1):
        began, ending = now, False
        plan.start_epoch(now, left)
        while not ending:
            ending, now = plan.start_iteration(now, 1000), now + step
        assert now - began < 601  # so that a stop loses ten minutes at most
        if left > 1 and plan.can_validate(now):
            plan.validated(validation)
            now, validating = now + validation, validating + validation
    assert seconds - 10 < now + validation < seconds and validating <= 0.05 * seconds and plan.progress > 0.99


def test_a_stopped_run_goes_on_with_the_time_left_and_can_be_given_more(scenes, tmp_path, monkeypatch):
    def resume(**arguments):
        with monkeypatch.context() as patch:
            clock = Clock(patch, step=20)
            return history(train("sora_det_fast", work_dir=tmp_path, resume=True, started=0, **arguments)), clock

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        Clock(patch, step=20, stop_at=300)
        train("sora_det_fast", scenes, work_dir=tmp_path, minutes=10, options=TINY, started=0)
    rows, clock = resume()
    assert len(rows) == 10 and 9.5 < rows[-1]["minutes"] < 10.4 and clock.now < 400
    assert resume()[0] == rows
    assert 14.5 < resume(minutes=15)[0][-1]["minutes"] < 15.4


def test_with_epochs_a_resumed_run_ends_as_an_unbroken_one(scenes, tmp_path, monkeypatch):
    options = {**TINY, "model.size": 96, fitting.SIDE: 64, "train_dataloader.batch_size": 6}
    whole = train("sora_det_fast", scenes, work_dir=tmp_path / "a", epochs=3, options=options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        Clock(patch, step=10, stop_at=75)
        train("sora_det_fast", scenes, work_dir=tmp_path / "b", epochs=3, options=options)
    assert len(history(tmp_path / "b")) == 1
    broken = train("sora_det_fast", work_dir=tmp_path / "b", resume=True)
    states = [load_weights(folder / "last.safetensors").state for folder in (whole, broken)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_it_learns_from_few_images_and_stores_the_size_that_it_chose(tmp_path):
    data = write_scenes(tmp_path / "data", train=6, val=0, size=128, length=24)
    for kind in ("images", "labels"):
        shutil.copytree(data / kind / "train", data / kind / "val")
    options = {fitting.SIDE: 96, "train_cfg.val_interval": 100, "default_hooks.checkpoint.interval": 100}
    folder = train("sora_det_fast", data, work_dir=tmp_path / "run", epochs=35, batch=4, options=options, device="cpu")
    assert history(folder)[-1]["AP50"] > 50
    assert Detector(folder / "best.safetensors").size == 128
    narrow = load_config("sora_det_fast").fit_to_data.cpu_network.backbone.widths
    assert load_weights(folder / "best.safetensors").spec.architecture["backbone"]["widths"] == list(narrow)


def test_it_fine_tunes_whatever_network_the_weights_are_of(unbroken, scenes, tmp_path):
    start = load_weights(unbroken / "last.safetensors")
    frozen = {"optim_wrapper.optimizer.lr": 1e-12}
    train("sora_det_fast", scenes, work_dir=tmp_path, epochs=1, weights=start.path, options=frozen)
    tuned = load_weights(train("sora_det_fast", work_dir=tmp_path, epochs=2, resume=True) / "last.safetensors")
    kernels = [name for name in start.state if name.endswith("conv.weight")]
    torch.testing.assert_close([tuned.state[name] for name in kernels], [start.state[name] for name in kernels])


@pytest.mark.parametrize(("device", "gib", "batch"), [("cuda", 78, 32), ("cuda", 4, 8), ("cpu", 64, 4), ("cpu", 0, 2)])
def test_the_batch_follows_the_machine(device, gib, batch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gib * 2**30, 80 * 2**30))
    monkeypatch.setattr(fitting, "available_memory", lambda: gib * 2**30)
    assert fitting._choose_batch(4, 320, torch.device(device)) == batch


@pytest.mark.parametrize("minutes", ["0", "-3", "nan", "inf"])
def test_minutes_that_make_no_sense_are_refused(scenes, tmp_path, capsys, minutes):
    assert (
        main(["train", "sora_det_fast", "--data", str(scenes), "--work-dir", str(tmp_path), f"--minutes={minutes}"])
        == 2
    )
    assert "Give a number above 0" in capsys.readouterr().err


def test_epochs_and_minutes_exclude_each_other(scenes):
    with pytest.raises(UserError, match="Give one of the two"):
        train("sora_det_fast", scenes, epochs=3, minutes=3)
