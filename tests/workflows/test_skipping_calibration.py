import json
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from helpers.dataset_cases import write
from helpers.gates import bright_cells
from helpers.painted import ShapeFinder, assert_same, paint
from helpers.training_cases import ARCHITECTURE, narrow_network
from sora_det import Detector, UserError
from sora_det.cli.main import main
from sora_det.datasets.dataset import open_dataset
from sora_det.engine.gate_training import train_gate
from sora_det.evaluation.agreement import found_by, isolated
from sora_det.inference.splits import detect_split
from sora_det.models.build import build_network
from sora_det.models.gate import Gate
from sora_det.weights.files import Weights, load_weights, save_weights
from sora_det.weights.skipping import GATE_PREFIX, Skipping
from sora_det.weights.spec import ModelSpec, Preprocessing
from sora_det.workflows import skipping as workflow

SIDE = 512
CROWD = [(x, y, x + 10, y + 10) for x in range(8, 160, 16) for y in range(8, 120, 16)]
LONE = (400, 400, 410, 410)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Three images of a crowd of 70 and one lone object, and an empty image."""
    root = tmp_path_factory.mktemp("painted")
    (root / "images").mkdir()
    for index, boxes in enumerate([[*CROWD, LONE]] * 3 + [[]]):
        Image.fromarray(paint((SIDE, SIDE), boxes)).save(root / "images" / f"{index}.png")
        rows = [f"0 {(x + 5) / SIDE} {(y + 5) / SIDE} {10 / SIDE} {10 / SIDE}\n" for x, y, _, _ in boxes]
        write(root / "labels" / f"{index}.txt", "".join(rows))
    write(root / "classes.txt", "shape")
    dataset = open_dataset(root)
    return dataset.split(dataset.split_names[0])


class OneColourFinder(ShapeFinder):
    """Finds the shapes without a search for each shade, and none on an input smaller than `least`."""

    least = 0

    def _find(self, image):
        shapes = np.where(image[..., 1:2] == 255, paint((1, 1), [(0, 0, 1, 1)]), 0).astype(np.uint8)
        found = super()._find(shapes)
        return found[found.bounds[:, 0] < (np.inf if len(image) >= self.least else 0)]


def checked(monkeypatch, split, gate, least=0):
    finder = OneColourFinder(SIDE)
    finder.least = least
    monkeypatch.setattr(workflow, "open_weights", lambda *_: finder)
    monkeypatch.setattr(workflow, "GateRunner", lambda _: gate)
    dense = list(detect_split(Detector.for_scoring(finder), split))
    return workflow.check_gate(Weights(finder.spec, {}, "painted"), split, dense).spec.skipping


def test_a_gate_that_loses_nothing_is_turned_on(monkeypatch, split):
    found = checked(monkeypatch, split, bright_cells)
    assert (found.enabled, found.found, found.lost, found.isolated, found.score_loss) == (True, 213, 0, 3, 0)
    assert found.skipped == pytest.approx(1 - 3 / 4 * (192 * 160 + 64 * 64) / SIDE**2, abs=1e-3)


def test_a_faint_lone_object_lowers_the_threshold(monkeypatch, split):
    def gate(image):
        logits = 5 * bright_cells(image)
        logits[40:] = logits[40:].clip(max=-3)
        return logits

    found = checked(monkeypatch, split, gate)
    assert -5 < found.threshold < -3 and found.enabled and not found.isolated_lost


def test_a_network_that_needs_its_whole_input_does_not_skip(monkeypatch, split):
    found = checked(monkeypatch, split, bright_cells, least=SIDE)
    assert (found.enabled, found.reason) == (False, "it lost 213 of 213 objects")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, ""),
        ({"lost": 5}, "5 of 1,000 objects"),
        ({"isolated_lost": 1}, "1 of 50 isolated"),
        ({"found": 199, "lost": 0}, "takes 200"),
        ({"score_loss": 0.3}, "fell by 0.30"),
        ({"skipped": 0.005}, "too little empty ground"),
    ],
)
def test_what_keeps_skipping_off(change, reason):
    measured = Skipping(0, found=1000, lost=4, isolated=50, score_loss=0.29, skipped=0.5)
    objection = workflow.objection(msgspec.structs.replace(measured, **change))
    assert reason in objection and bool(objection) == bool(reason)


def test_a_detection_finds_one_object_and_neighbours_are_not_isolated():
    objects = np.array([[0, 0, 10, 10], [3, 0, 13, 10], [100, 0, 110, 10]])
    assert found_by(objects, np.array([[2, 0, 12, 10], [108, 0, 118, 10]])).tolist() == [False, True, False]
    assert isolated(objects, 86).tolist() == [False, False, True] and not isolated(objects, 88).any()
    assert not len(found_by(objects[:0], objects)) and not found_by(objects, objects[:0]).any()


def test_training_teaches_a_gate_where_objects_are(split):
    with torch.no_grad():
        gate = train_gate(split, Preprocessing(SIDE), steps=30)
        logits = gate(torch.from_numpy(paint((128, 128), [(83, 35, 93, 45)])).permute(2, 0, 1)[None])[0]
    assert logits[4:6, 10:12].max() > logits[8:].max() + 1


@pytest.mark.parametrize("geometry", ["point", "oriented"])
def test_training_takes_any_geometry_and_bands_and_ends_in_time(split, geometry):
    boxes = np.tile(split.boxes[:, :2] + 5, 2) if geometry == "point" else split.boxes
    other, inputs = replace(split, geometry=geometry, boxes=boxes), Preprocessing(SIDE, bands=("green",))
    gate = train_gate(other, inputs, time.monotonic() + 0.3, steps=10**6)
    assert gate(torch.zeros(1, 1, 32, 64, dtype=torch.uint8)).isfinite().all()


def test_a_network_with_global_attention_gets_no_gate(split):
    architecture = {**ARCHITECTURE, "neck": {"type": "YOLOv9Neck", "attention": "simam"}}
    weights = Weights(ModelSpec(architecture, ("shape",)), build_network(architecture, 1).state_dict(), "simam")
    calibrated = workflow.calibrate_skipping(weights, split, split, [], [])
    assert calibrated.spec.skipping is None and not calibrated.extras


@pytest.fixture
def closed(tmp_path):
    """Weights whose network boxes everything, behind a gate that never opens."""
    spec = ModelSpec(ARCHITECTURE, ("shape",), Preprocessing(64), skipping=Skipping(1000, enabled=True))
    state = narrow_network(1).state_dict()
    state["head.cls.3.2.bias"].fill_(5)
    save_weights(path := tmp_path / "closed.safetensors", spec, {**state, **Gate().state_dict(prefix=GATE_PREFIX)})
    return path


def test_when_the_stored_gate_is_used(closed):
    image, dense = paint((64, 64), []), Detector(closed, skip=False, device="cpu")
    assert len(dense(image)) and dense(image).skipped == 0
    for options in ({}, {"conf": 0.2}, {"precision": "float32", "skip": True}):
        found = Detector(closed, device="cpu", **options)(image)
        assert (len(found), found.skipped) == (0, 1)
    assert_same(Detector(closed, device="cpu")(image, conf=0.1), dense(image, conf=0.1))
    for detector in (Detector(closed, precision="float32"), Detector.for_scoring(closed)):
        assert len(detector(image))


def test_the_summary_gives_the_share_skipped(closed, tmp_path, capsys):
    Image.fromarray(paint((64, 64), [])).save(photo := tmp_path / "photo.png")
    command = ["predict", str(photo), "--weights", str(closed), "--device", "cpu", "--out", str(tmp_path / "out")]
    for more, share in (([], 1), (["--no-skip"], 0)):
        main([*command, *more])
        summary = json.loads((tmp_path / "out" / "summary.json").read_text())
        assert summary["skipped"] == share and bool(summary["counts"]) != share
        assert ("Skipped as empty: 100%" in capsys.readouterr().out) == share


def test_a_missing_or_damaged_gate_is_named(closed):
    weights = load_weights(closed)
    with pytest.raises(UserError, match=r"closed.safetensors: has no gate.*calibrate"):
        Detector(weights.without("skipping"), skip=True)
    with pytest.raises(UserError, match=r"closed.safetensors.*gate.edges is not finite"):
        Detector(replace(weights, extras={**weights.extras, "gate.edges": weights.extras["gate.edges"] / 0}), skip=True)
