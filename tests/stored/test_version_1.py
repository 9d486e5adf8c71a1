"""Files that the first release wrote still open, and still mean the same. `v1/make.py` tells how they were made."""

import json
import shutil

import numpy as np
import pytest
import torch

from helpers.stored_cases import EPOCHS, V1, unpack
from sora_det import Detector
from sora_det.evaluation.runs import read_runs
from sora_det.weights.files import load_checkpoint, load_weights
from sora_det.workflows.info import describe
from sora_det.workflows.score import score_results
from sora_det.workflows.table import make_tables
from sora_det.workflows.train import train

EXPECTED = json.loads((V1 / "expected.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"))


def assert_finds(expected, folder, weights, **options):
    """Each clear box has a twin on the other side. Another CPU may round a score across the threshold."""
    detector = Detector.for_scoring(folder / weights, precision="float32", device="cpu", conf=0.05, **options)
    found = detector(folder / "data/images/val/0000.jpg")
    boxes, scores, names = (np.array(expected[key]) for key in ("boxes", "scores", "names"))
    twins = np.abs(boxes[:, None] - found.boxes).max(axis=2) < 0.05
    twins &= (np.abs(scores[:, None] - found.scores) < 0.001) & (names[:, None] == np.array(found.names))
    assert (scores > 0.06).sum() >= 5
    assert twins[scores > 0.06].any(axis=1).all() and twins[:, found.scores > 0.06].any(axis=0).all()


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("run/best.safetensors", None),
        ("run/last.pth", None),
        ("model.onnx", "onnxruntime"),
        ("model.onnx", "openvino"),
        ("openvino", None),
    ],
)
def test_weights_checkpoints_and_exports_detect_as_they_did(stored, name, runtime):
    assert_finds(EXPECTED["found"][name], stored, name, runtime=runtime)
    described = describe(stored / name)
    for key, value in EXPECTED["info"].items():
        assert described[key] == pytest.approx(value, abs=0.02)


def test_a_crop_classifier_rescores_as_it_did(stored):
    assert_finds(EXPECTED["rescored"], stored, "run/best.safetensors", classifier=stored / "classifier.safetensors")


@pytest.mark.parametrize("config", ["sora_det_visdrone", "{run}/sora_det_visdrone.py"])
def test_a_checkpoint_resumes_with_the_step_that_it_would_have_taken(stored, tmp_path, config):
    """The step depends on the stored options, live weights, momentum, schedule and the average's step count."""
    run, expected = shutil.copytree(stored / "run", tmp_path / "run"), EXPECTED["resumed"]
    before = load_checkpoint(run / "last.pth")
    train(config.format(run=run), stored / "data", work_dir=run, epochs=EPOCHS + 1, resume=True, device="cpu")
    after = load_checkpoint(run / "last.pth")

    *earlier, last = json.loads((run / "history.json").read_text())
    assert earlier == json.loads((stored / "run/history.json").read_text())
    assert (last["epoch"], last["loss"]) == (EPOCHS + 1, pytest.approx(expected["loss"], rel=0.01))
    for key, old, new in (
        ("live_step", before["training"]["live"], after["training"]["live"]),
        ("averaged_step", before["state_dict"], after["state_dict"]),
    ):
        step, wanted = (new[expected["tensor"]] - old[expected["tensor"]]).flatten(), torch.tensor(expected[key])
        assert (step - wanted).norm() < 0.05 * wanted.norm()
    new, old = (load_weights(folder / "best.safetensors").spec for folder in (run, stored / "run"))
    assert (new.architecture, new.classes, new.held_out) == (old.architecture, old.classes, old.held_out)
    assert new.preprocessing.size == old.preprocessing.size


def test_results_score_as_they_did(stored):
    assert EXPECTED["scores"]["AP50"] > 10
    assert score_results(stored / "data", stored / "run/test").summary == pytest.approx(EXPECTED["scores"], abs=0.01)


@pytest.mark.parametrize("record", ["run/scores.json", "run/test/scores.json"])
def test_a_runs_record_and_history_go_into_a_table(stored, record):
    written = json.loads((stored / record).read_text())
    [run] = read_runs([stored / record])
    assert (run.values["AP"], run.values["size"], run.values["epochs"]) == (written["scores"]["AP"], 96, EPOCHS)
    assert [epoch for epoch, _ in run.training.curves["AP"]] == [50, 100, 150]
    [table] = make_tables([stored / record]).main
    assert written["scores"]["AP50"] in table.rows[0].cells
