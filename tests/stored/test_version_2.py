"""Files of format version 2 still open, and still mean the same. The scripts in `v2` tell how they were made."""

import json
import shutil

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from helpers.stored_cases import V2, stored_facts, unpack
from sora_det import Detector
from sora_det.inference.runtimes.int8_layers import has_int8_kernels
from sora_det.weights.files import load_weights
from sora_det.workflows.score import score_results
from sora_det.workflows.train import train

EXPECTED = json.loads((V2 / "expected.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"), V2)


@pytest.mark.parametrize("name", ["points/best.safetensors", "points/last.pth", "model.onnx"])
def test_weights_checkpoints_and_exports_find_the_points_that_they_did(stored, name):
    facts = stored_facts(stored / name, stored / "site/ortho.tif")
    assert (facts["bands"], facts["trained_on"]) == (EXPECTED["bands"], EXPECTED["trained_on"])
    assert facts["numbers"] == pytest.approx(EXPECTED["numbers"])
    # Another CPU may round a score across the threshold, or choose the neighbouring cell.
    assert len(facts["points"]) == pytest.approx(len(EXPECTED["points"]), abs=3) and len(EXPECTED["points"]) > 100
    assert (cdist(EXPECTED["points"], facts["points"]).min(1) < 0.1).mean() > 0.9


def test_a_checkpoint_resumes_with_its_choices(stored, tmp_path):
    run = shutil.copytree(stored / "points", tmp_path / "run")
    options = {"train_dataloader.dataset.crops.per_epoch": 4}
    train("sora_det_fast", stored / "site", work_dir=run, epochs=3, resume=True, device="cpu", options=options)
    assert [row["epoch"] for row in json.loads((run / "history.json").read_text())] == [1, 2, 3]
    before, after = (load_weights(folder / "last.pth").spec for folder in (stored / "points", run))
    assert (after.preprocessing, after.geometry, after.held_out) == (before.preprocessing, "point", before.held_out)


def test_results_score_as_they_did(stored):
    validated = json.loads((stored / "points/history.json").read_text())[-1]["F1"]
    scores = score_results(stored / "site", stored / "points/test/predictions.json", split="val")
    assert validated > 90 and scores.summary["F1"] == pytest.approx(validated, abs=0.01)


@pytest.mark.parametrize(
    ("name", "options", "within"),
    [
        ("ships.safetensors", {"precision": "float32"}, 0.01),
        ("ships.safetensors", {"precision": "float32", "skip": True}, 0.01),
        ("ships.safetensors", {"precision": "int8", "skip": False}, 0.3),
        ("ships.onnx", {"precision": "float32"}, 0.01),
    ],
)
def test_oriented_weights_their_shortcuts_and_their_export_find_the_ships(tmp_path, name, options, within):
    if options["precision"] == "int8" and not has_int8_kernels():
        pytest.skip("this processor has no INT8 kernels")
    unpack(tmp_path, V2, "oriented")
    expected = np.loadtxt(tmp_path / "expected.txt")
    found = Detector(tmp_path / name, conf=0.2, **options)(tmp_path / "ships.png")
    assert len(expected) == 6
    assert cdist(expected, np.column_stack([found.boxes, found.scores]), "chebyshev").min(1).max() < within
