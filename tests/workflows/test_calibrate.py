import json
import shutil
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from helpers.deploy_cases import THIN_SPEC, write_weights
from helpers.training_cases import NARROW
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.datasets.annotations import Kind
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scenes import write_scenes
from sora_det.deploy.calibration import calibration_crops
from sora_det.inference.inputs import as_reader
from sora_det.inference.runtimes.onednn import has_kernels
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.spec import Preprocessing, Scale
from sora_det.workflows import calibrate as workflow
from sora_det.workflows.train import train

needs_int8 = pytest.mark.skipif(not has_kernels(torch.float32), reason="INT8 needs an x86 processor with AVX2")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=2, val=3, size=96, length=16)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "w.safetensors", THIN_SPEC)


@pytest.fixture
def path(plain, tmp_path):
    return shutil.copy(plain, tmp_path / "w.safetensors")


@pytest.fixture
def lenient(monkeypatch):
    """A few objects and any score are enough, and no gate is trained."""
    monkeypatch.setattr(workflow, "MIN_OBJECTS", 1)
    monkeypatch.setattr(workflow, "MIN_SCORE", 0)
    monkeypatch.setattr(workflow, "calibrate_skipping", lambda weights, *_: weights)


def scores(value):
    return SimpleNamespace(headline="AP", summary={"AP": value})


def run(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@needs_int8
def test_calibrated_weights_run_in_int8_and_say_so(plain, path, scenes, lenient, tmp_path, capsys):
    int8 = run(capsys, "calibrate", path, "--data", scenes)["int8"]
    assert int8["enabled"] and int8["images"] == 3
    torch.testing.assert_close(load_weights(path).state, load_weights(plain).state, rtol=0, atol=0)
    assert run(capsys, "info", path)["int8"] == int8
    photo = open_dataset(scenes).split("val").paths[0]
    [ran] = run(capsys, "predict", photo, "--weights", path, "--out", tmp_path / "out", "--device", "cpu")["executions"]
    assert ran["precision"] == "int8" and f"{int8['objects']} validation objects" in ran["precision_reason"]


@pytest.mark.parametrize(
    ("before", "after", "objects", "reason"),
    [
        (30, 29.71, 300, ""),
        (30, 29.69, 300, "INT8 lost 0.31 AP in validation"),
        (30, 30, 299, "validation had 299 objects, and it takes 300 to judge INT8"),
        (0.2, 0.0, 5000, "validation scored 0.2 AP, too little to judge INT8"),
        (30, float("nan"), 5000, "INT8 lost 30.00 AP in validation"),
    ],
)
def test_int8_is_allowed_only_on_evidence(before, after, objects, reason):
    finding = workflow.judge(scores(before), scores(after), MagicMock(kinds=np.full(objects, Kind.OBJECT)))
    assert (finding.enabled, finding.reason) == (not reason, reason)


@needs_int8
def test_a_loss_is_tried_again_with_more_layers_in_float(path, scenes, lenient, monkeypatch):
    layers = []
    for second in (29.9, 29):
        points = iter([30, 28, 30, second])
        monkeypatch.setattr(workflow, "main_scores", lambda *_, points=points: scores(next(points)))
        int8 = workflow.calibrate(path, scenes).spec.int8
        assert (int8.enabled, int8.score_loss) == ((True, 0.1) if second > 29 else (False, 2))
        layers.append(sum(".mean." in name for name in load_weights(path).extras))
    assert layers[0] < layers[1]


def test_a_calibration_that_fails_or_is_stopped_leaves_the_trained_weights(plain, path, scenes, monkeypatch, caplog):
    splits = open_dataset(scenes).for_training()
    monkeypatch.setattr(workflow, "add_shortcuts", MagicMock(side_effect=[MemoryError("no room"), KeyboardInterrupt]))
    workflow.calibrate_run(path, *splits, 10, "cpu")
    assert "stays uncalibrated (no room)" in caplog.text
    with pytest.raises(KeyboardInterrupt):
        workflow.calibrate_run(path, *splits, 10, "cpu")
    assert path.read_bytes() == plain.read_bytes()


@needs_int8
def test_a_deadline_shortens_validation_and_says_so(path, scenes, lenient, caplog):
    caplog.set_level("INFO", "sora_det")
    weights = workflow.add_shortcuts(load_weights(path), *open_dataset(scenes).for_training(), time.monotonic())
    assert weights.spec.int8.images == 1 and "time to validate on 1 of 3 images" in caplog.text


@needs_int8
def test_training_calibrates_and_fine_tuning_inherits_nothing(scenes, lenient, tmp_path, monkeypatch):
    def trained(name, **arguments):
        folder = train("sora_det_visdrone", scenes, work_dir=tmp_path / name, epochs=1, options=NARROW, **arguments)
        return load_weights(folder / "best.safetensors")

    with monkeypatch.context() as patch:
        patch.setattr(workflow, "MIN_SECONDS", 0)
        first = trained("first")
    assert first.spec.int8 and first.extras
    second = trained("second", weights=first.path)
    assert second.spec.int8 is None and not second.extras
    save_weights(first.path, first.spec, second.state)
    assert load_weights(first.path).spec.int8 is None


def test_only_runs_that_are_long_and_have_enough_objects_give_time():
    few, many = (MagicMock(kinds=np.full(count, Kind.OBJECT)) for count in (299, 300))
    cases = [(60, many), (1000, many), (36000, many), (1000, few), (1000, None)]
    assert [workflow.calibration_seconds(*each) for each in cases] == [0, 60, 240, 0, 0]


def test_the_zoo_and_checkpoints_are_not_overwritten(path, scenes, tmp_path):
    with pytest.raises(UserError, match=r"came with SORA-DET\. Give --out"):
        workflow.calibrate("thermal", scenes)
    with pytest.raises(UserError, match="is a checkpoint's name"):
        workflow.calibrate(path, scenes, tmp_path / "last.pth")


def test_crops_hold_objects_of_each_class_at_the_trained_scale():
    pixels, corners = np.zeros((700, 9000, 3), np.uint8), np.array([[8000, 100], *[[200, 660]] * 50])
    pixels[100:120, 8000:8020], pixels[660:680, 200:220] = 200, 100
    boxes, labels = np.hstack([corners, corners + 20]), np.arange(51).clip(max=1)
    split = MagicMock(__len__=lambda _: 1, source=lambda *_: as_reader(pixels), gsd=lambda _: 0.1, labels=labels)
    split.configure_mock(kinds=np.full(51, Kind.OBJECT), owners=0 * labels, clipped_boxes=lambda: boxes)
    crops = list(calibration_crops(split, Preprocessing(64, scale=Scale(frames=False, zoom=1, gsd=0.2))))
    assert [(crop.shape, crop.max()) for crop in crops[:2]] == [((320, 320, 3), 200), ((320, 320, 3), 100)]
    assert all((crop[..., 0] > 0).sum() == 100 for crop in crops)
