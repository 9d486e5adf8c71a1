import copy
import json
import shutil

import pytest
import torch
from filelock import FileLock
from mmengine.hooks import Hook

from helpers.training_cases import NARROW, as_arguments
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.identity import was_trained_on
from sora_det.datasets.scenes import write_scenes
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.validation import DetectorValLoop
from sora_det.evaluation.record import read_record
from sora_det.weights.files import load_weights
from sora_det.workflows import runner_test
from sora_det.workflows import test as testing
from sora_det.workflows.train import train

SELDOM = {"train_cfg.val_interval": 100, "default_hooks.checkpoint.interval": 100}


def assert_same_weights(a, b):
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(load_weights(a / name).state, load_weights(b / name).state, rtol=0, atol=0)
    live = [torch.load(folder / "last.pth", weights_only=True)["training"]["live"] for folder in (a, b)]
    torch.testing.assert_close(*live, rtol=0, atol=0)


def history(folder):
    return json.loads((folder / "history.json").read_text())


def after_iteration(monkeypatch, action):
    """Call `action(runner)` after every iteration, through any one of the hooks that do nothing there."""
    monkeypatch.setattr(Hook, "after_train_iter", lambda self, runner, **_: action(runner))


def test_a_few_images_are_fitted_from_scratch(run, tmp_path):
    data = write_scenes(tmp_path / "data", train=4, val=0, size=96, length=16)
    for kind in ("images", "labels"):
        shutil.copytree(data / kind / "train", data / kind / "val")
    options = {
        "train_dataloader.dataset.augmentation": {"mosaic": 0, "scale": (1, 1), "translate": 0, "flip": 0},
        "optim_wrapper.images_per_step": 4,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "AdamW", "lr": 0.005},
        "default_hooks.param_scheduler.warmup_epochs": 0,
        "train_cfg.val_interval": 1000,
        "default_hooks.checkpoint.interval": 1000,
    }
    folder = run(tmp_path / "run", options, epochs=200, data=data, size=96, batch=4)
    rows = history(folder)
    assert rows[-1]["AP50"] > 80 and rows[-1]["loss"] < rows[0]["loss"] / 3
    # `test` is another door to the same prediction and scoring.
    scores = testing.test([folder / "best.safetensors"], data, out=folder, split="val")
    assert scores.summary["AP"] == pytest.approx(rows[-1]["AP"], abs=1e-6)
    through_runner = runner_test.test_with_runner(
        "sora_det_visdrone", folder / "last.pth", data, work_dir=tmp_path / "t", split="val"
    )
    assert through_runner.summary == scores.summary
    assert (folder / "report.html").exists() and (folder / "test" / "report.html").exists()

    # With no options, the stored thresholds count what validation said they would, which is the truth.
    split, detector = open_dataset(data).split("val"), Detector(folder / "best.safetensors")
    counted = sum(map(len, detector(split.paths)))
    assert len(detector.spec.thresholds) == len(detector.spec.count_calibration) == 3
    assert counted == read_record(folder)["scores"]["counts"]["detected"]
    assert abs(counted - len(split.labels)) <= 1 and set(detector.thresholds) != {0.25}

    # A fine-tune that ruins the weights returns its start, even when it trains at another size.
    ruined = run(tmp_path / "ruined", {"optim_wrapper.optimizer.lr": 5}, 1, data, weights=folder / "best.safetensors")
    assert history(ruined)[-1]["AP"] < rows[-1]["AP"] / 2 and read_record(ruined)["extra"]["epoch"] == 0
    assert (
        testing.test([ruined / "best.safetensors"], data, out=tmp_path / "again", split="val").summary == scores.summary
    )


def test_the_checkpoint_is_plain_data_and_holds_the_averaged_weights(unbroken):
    checkpoint = torch.load(unbroken / "last.pth", weights_only=True)
    averaged = load_weights(unbroken / "last.safetensors")
    torch.testing.assert_close(load_weights(unbroken / "last.pth").state, averaged.state, rtol=0, atol=0)
    assert averaged.spec.classes == ("car", "boat", "tent") and averaged.spec.preprocessing.size == 64
    name = "head.box.0.2.bias"
    assert not torch.equal(checkpoint["training"]["live"][f"network.{name}"], averaged.state[name])


@pytest.mark.parametrize(("stop_in_epoch", "workers"), [(0, 0), (2, 2), (3, 0)])
def test_a_resumed_run_ends_as_an_unbroken_one(run, unbroken, tmp_path, monkeypatch, stop_in_epoch, workers):
    def interrupt(runner):
        if runner.epoch == stop_in_epoch and runner.iter % 5 == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_iteration(patch, interrupt)
        run(tmp_path)
    assert (tmp_path / "report.html").exists() == (stop_in_epoch > 0)
    given = {"epochs": None, "data": None} if stop_in_epoch else {}  # the checkpoint remembers them
    run(tmp_path, {"train_dataloader.num_workers": workers}, resume=True, **given)
    assert_same_weights(tmp_path, unbroken)
    assert [row["loss"] for row in history(tmp_path)] == [row["loss"] for row in history(unbroken)]


def test_spawned_workers_give_the_same_weights(run, unbroken, tmp_path):
    """As on Windows and macOS, and as Python 3.14 starts them on Linux: nothing is inherited."""
    run(tmp_path, {"train_dataloader.num_workers": 1, "train_dataloader.multiprocessing_context": "spawn", **SELDOM})
    states = [load_weights(folder / "last.safetensors").state for folder in (tmp_path, unbroken)]
    torch.testing.assert_close(*states, rtol=0, atol=0)  # which also shows that validation leaves training untouched


def test_a_failed_write_keeps_the_earlier_checkpoint(run, unbroken, tmp_path, monkeypatch):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    before, write = (tmp_path / "last.pth").read_bytes(), type(tmp_path).write_bytes

    def run_out_of_space(path, content):
        write(path, content[:100] if path.suffix == ".pth" else content)
        if path.suffix == ".pth":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", run_out_of_space)
    with pytest.raises(UserError, match=r"last\.pth: cannot be written \(No space"):
        run(tmp_path, epochs=5, resume=True)
    assert (tmp_path / "last.pth").read_bytes() == before
    assert not list(tmp_path.glob("*.part*"))


def poison(monkeypatch, iterations):
    """Make the images of these iterations NaN, which also spoils the batch-norm statistics."""
    step, calls = TrainingStep.__call__, iter(range(1000))

    def poisoned(self, batch, parallel):
        return step(self, batch._replace(images=batch.images * torch.nan) if next(calls) in iterations else batch)

    monkeypatch.setattr(TrainingStep, "__call__", poisoned)


def test_a_lasting_non_finite_loss_stops_the_run_and_keeps_a_good_checkpoint(run, tmp_path, monkeypatch):
    poison(monkeypatch, range(5, 1000))
    with pytest.raises(UserError, match=r"not finite for 10 steps.*last good checkpoint"):
        run(tmp_path, epochs=50)
    assert len(history(tmp_path)) < 10
    load_weights(tmp_path / "last.pth").build()  # refuses any value that is not finite
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "last.pth")["training"]["live"].values())


def test_a_run_whose_weights_blow_up_resumes_from_before(run, unbroken, tmp_path, monkeypatch):
    def blow_up(runner):
        if runner.iter == 7:
            runner.model.network.head.box[0][2].bias.data.fill_(torch.inf)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite"):
        after_iteration(patch, blow_up)
        run(tmp_path)
    assert torch.load(tmp_path / "last.pth")["meta"]["epoch"] == 1
    assert_same_weights(run(tmp_path, resume=True), unbroken)


def test_best_is_the_fittest_epoch_also_across_a_resume(run, tmp_path, monkeypatch):
    scripted, states = iter([3.9, 5.1, 4.6, 2, 1]), []

    def validate(loop):
        states.append(copy.deepcopy(loop.runner.model.average.network.state_dict()))
        return {"fitness": next(scripted)}

    monkeypatch.setattr(DetectorValLoop, "run", validate)
    run(tmp_path / "a", epochs=3)
    run(tmp_path / "a", epochs=4, resume=True)
    run(tmp_path / "b", epochs=5, resume=tmp_path / "a" / "last.pth")
    for name, epoch in (("a/best", 2), ("a/last", 4), ("b/best", 5)):
        torch.testing.assert_close(
            load_weights(tmp_path / f"{name}.safetensors").state, states[epoch - 1], rtol=0, atol=0
        )


def test_a_resume_keeps_the_given_options_and_follows_an_edited_config(scenes, tmp_path):
    config = tmp_path / "mine.py"
    text = "from mmengine.config import read_base\n"
    text += "with read_base():\n    from sora_det.configs.sora_det_visdrone import *\n"
    options = {**NARROW, "optim_wrapper.optimizer": {"_delete_": True, "type": "AdamW", "lr": 1e-4}}
    config.write_text(f"{text}train_cfg.update(max_epochs=1)\n")
    train(config, scenes, work_dir=tmp_path, options=options)
    assert config.read_text().startswith(text)  # mmengine's own copy did not replace it
    config.write_text(f"{text}train_cfg.update(max_epochs=2)\n")
    train(config, work_dir=tmp_path, resume=True)
    assert [row["lr"] for row in history(tmp_path)][1:] == [pytest.approx(0.505e-4)]
    train(tmp_path / "mine.resolved.py", work_dir=tmp_path, resume=True, epochs=3)
    assert len(history(tmp_path)) == 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("custom_hooks", [{"type": "os.mkdir", "path": "ran"}]),
        ("custom_hooks", [{"type": "this"}]),
        ("model.auxiliary", {"type": "KnowledgeDistillationSingleStageDetector"}),
        ("model.test_cfg.rpn.nms.type", "exit"),
    ],
)
def test_a_checkpoints_options_cannot_name_code(run, unbroken, tmp_path, key, value):
    checkpoint = torch.load(unbroken / "last.pth")
    checkpoint["training"]["given"] = json.dumps({"options": {key: value}})
    torch.save(checkpoint, tmp_path / "last.pth")
    with pytest.raises(UserError, match=rf"{key}.*not trusted"):
        run(tmp_path, resume=True)


def test_points_are_validated_by_f1_and_the_weights_say_so(scenes, tmp_path):
    rows = [
        f"{path},{(x1 + x2) / 2},{(y1 + y2) / 2},tree"
        for split in map(open_dataset(scenes).split, ("train", "val"))
        for index, path in enumerate(split.paths)
        for x1, y1, x2, y2 in split.objects(index)[0]
    ]
    (tmp_path / "points.csv").write_text("\n".join(["image_path,x,y,label", *rows]))
    folder = tmp_path / "run"
    train("sora_det_visdrone", tmp_path / "points.csv", work_dir=folder, epochs=1, batch=6, options=NARROW)
    [row], spec = history(folder), load_weights(folder / "best.safetensors").spec
    assert row["fitness"] == row["F1"] and "AP" not in row and read_record(folder)["scores"]["protocol"] == "points"
    assert spec.geometry == "point" and len(spec.thresholds) == 1


def test_a_separate_validation_set_is_used_whole(run, scenes, tmp_path):
    other = write_scenes(tmp_path / "other", train=1, val=2, size=96, length=16)
    roots = {"train_dataloader.dataset.data_root": str(scenes), "val_dataloader.dataset.data_root": str(other)}
    assert read_record(run(tmp_path / "run", roots, epochs=1, data=None))["images"] == 2


def test_one_non_finite_batch_is_skipped(run, tmp_path, monkeypatch):
    poison(monkeypatch, [2])
    load_weights(run(tmp_path, epochs=2) / "last.safetensors").build()
    assert all(0 < row["loss"] < 100 and row["skipped_steps"] == 1 for row in history(tmp_path))
    assert "1 skipped as not finite" in (tmp_path / "report.html").read_text()


def test_weights_are_fine_tuned_on_other_classes(run, unbroken, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [van, kayak, car, hut]\n")
    frozen = {"optim_wrapper.optimizer.lr": 1e-12, "default_hooks.param_scheduler.warmup_bias_lr": 0}
    start = load_weights(unbroken / "last.safetensors")
    tuned = load_weights(run(tmp_path / "run", frozen, epochs=1, data=data, weights=start.path) / "last.safetensors")
    assert tuned.spec.classes == ("van", "kayak", "car", "hut")
    torch.testing.assert_close(tuned.state["neck.nodes.x3.conv.weight"], start.state["neck.nodes.x3.conv.weight"])
    torch.testing.assert_close(tuned.state["head.cls.1.2.weight"][2], start.state["head.cls.1.2.weight"][0])


def test_testing_on_data_with_one_split_leaves_out_what_was_trained_on(run, tmp_path):
    data = write_scenes(tmp_path / "data", train=20, val=0, size=96, length=16)
    (data / "data.yaml").write_text("train: images/train\nnames: [car, boat, tent]\n")
    weights = run(tmp_path / "run", epochs=1, data=data) / "best.safetensors"
    testing.test([weights], data, out=tmp_path / "direct")
    runner_test.test_with_runner("sora_det_visdrone", weights, data, work_dir=tmp_path / "runner")
    testing.test([weights], data, out=tmp_path / "asked", split="train")
    counts = [read_record(tmp_path / name)["images"] for name in ("run", "direct", "runner", "asked")]
    assert counts == [2, 2, 2, 20]


def test_the_named_splits_are_used_and_a_test_split_never_chooses_best(run, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for kind in ("images", "labels"):
        (data / kind / "test").mkdir()
        (path := next((data / kind / "val").glob("0010.*"))).rename(data / kind / "test" / path.name)
    (data / "data.yaml").write_text((scenes / "data.yaml").read_text() + "test: images/test\n")
    folder = run(tmp_path / "run", epochs=1, data=data, splits=["trainval", "test"])
    test, val = (open_dataset(data).split(name) for name in ("test", "val"))
    spec = load_weights(folder / "best.safetensors").spec
    assert read_record(folder)["split"] != "test" and spec.held_out != test.identify()
    assert not was_trained_on(test, spec.trained_on).any()
    assert was_trained_on(val, spec.trained_on).sum() + read_record(folder)["images"] >= len(val)
    with pytest.raises(UserError, match="has no split 'absent'"):
        run(tmp_path / "other", splits=["train", "absent"])


def test_an_earlier_or_a_running_run_is_never_trained_over(run, unbroken, tmp_path):
    with pytest.raises(UserError, match=r"holds an earlier run.*--resume"):
        run(unbroken)
    shutil.copytree(unbroken, tmp_path / "bare", ignore=shutil.ignore_patterns("last.pth"))
    with pytest.raises(UserError, match="holds an earlier run"):
        run(tmp_path / "bare", resume=True)
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another run is training here"):
        run(tmp_path)


def test_unnamed_runs_are_numbered_and_the_latest_resumes(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work_dirs" / "sora_det_visdrone_3").mkdir(parents=True)  # as a failed start leaves it
    folders = [
        train("sora_det_visdrone", scenes, epochs=1, options=NARROW, resume=r).name for r in (False, False, True)
    ]
    assert folders == ["sora_det_visdrone", "sora_det_visdrone_2", "sora_det_visdrone_2"]


def test_tensorboard_gets_the_curves(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, {"visualizer.vis_backends": [{"type": "TensorboardVisBackend"}]}, epochs=1)
    events = EventAccumulator(str(next(tmp_path.rglob("vis_data")))).Reload()
    assert events.Scalars("loss")[0].value == pytest.approx(history(tmp_path)[0]["loss"], rel=1e-4)
    assert any(tag.endswith("/AP50") for tag in events.Tags()["scalars"])


def _truncate(path):
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize(
    ("spoil", "arguments", "named"),
    [
        (shutil.rmtree, [], "data"),
        (lambda data: _truncate(data / "images/train/0003.jpg"), [], "0003.jpg"),
        (lambda data: _truncate(data / "images/val/0010.jpg"), [], "0010.jpg"),
        (lambda data: (data / "labels/train/0002.txt").write_text("0 0.5 0.5 oops 0.1\n"), [], "0002.txt"),
        (lambda data: None, ["--weights", "data/data.yaml"], "data.yaml"),
        (lambda data: None, ["--weights"], "does not fit"),
        (lambda data: None, ["--cfg-options", "train_cfg.val_every=2"], "val_every"),
        (lambda data: None, ["--size", "100"], "multiple of 32"),
        (lambda data: None, ["--device", "cuda:99"], "--device"),
        (lambda data: None, ["--resume", "gone.pth"], "gone.pth"),
        (lambda data: None, ["--cfg-options", "model.neck.deepth=2"], "deepth"),
        (lambda data: None, ["--cfg-options", "optim_wrapper.optimizer.rl=2"], "rl"),
    ],
)
def test_bad_input_gets_one_message_before_training(scenes, tmp_path, monkeypatch, capsys, spoil, arguments, named):
    monkeypatch.chdir(tmp_path)
    spoil(shutil.copytree(scenes, tmp_path / "data"))
    monkeypatch.setattr(TrainingStep, "__call__", None)
    assert main(["train", "sora_det_visdrone", "--data", "data", *arguments, *as_arguments(NARROW)]) == 2
    message = capsys.readouterr().err
    assert message.count("error: ") == 1 and named in message.partition("error: ")[2]
