"""The rows of the table in tests/README.md that belong to no one part, and a check of that table."""

import importlib
import itertools
import json
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers.dataset_cases import coco_content, make_scenes, write
from helpers.painted import ShapeFinder, assert_boxes, paint
from helpers.stored_cases import EPOCHS, unpack
from sora_det import Detector
from sora_det.cli.main import main
from sora_det.datasets.training import TrainingSet
from sora_det.geometry.nms import nms
from sora_det.media.images import read_image, write_jpeg
from sora_det.models.heads.dfl import BINS, decode_boxes
from sora_det.workflows import test as testing
from sora_det.workflows.score import score_results
from sora_det.workflows.train import train

TESTS = Path(__file__).parents[1]


def test_the_tests_that_the_readme_names_exist():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (TESTS / "README.md").read_text())
    assert len(named) > 50
    assert not [(file, name) for file, name in named if f"\ndef {name}(" not in (TESTS / file).read_text()]


def test_a_version_mismatch_is_named_with_its_fix(monkeypatch, capsys):
    mmdet = importlib.import_module("mmdet")
    monkeypatch.setattr("mmcv.__version__", "2.2.0")
    monkeypatch.setattr("sora_det.cli.info.run", lambda _: importlib.reload(mmdet))
    assert main(["info", "sora_det_visdrone"]) == 2
    assert re.fullmatch(r"error: MMCV==2\.2\.0 is installed.*pip uninstall mmcv.*\n", capsys.readouterr().err)


def test_the_order_and_numbers_of_categories_do_not_change_a_score(tmp_path):
    scenes = make_scenes(6)
    rows = [(image, *row) for image, scene in enumerate(scenes) for row in scene.objects if row[0] != "van"]
    found = [{"image_id": i, "category_name": n, "bbox": [x, y, r - x, b - y], "score": 1} for i, n, x, y, r, b in rows]
    results = write(tmp_path / "results.json", json.dumps(found))
    for ids in [(1, 2, 3), (0, 1, 2), (3, 1, 2), (90, 7, 0)]:
        content = coco_content(scenes, ids)
        content["categories"].reverse()
        scores = score_results(write(tmp_path / f"{ids[0]}.json", json.dumps(content)), results)
        assert {name: round(row["AP"]) for name, row in scores.per_class.items()} == {"car": 100, "van": 0, "bus": 100}


def test_detections_do_not_depend_on_the_clock(monkeypatch):
    box, hours = [150, 130, 230, 200], itertools.count(0, 3600)
    for name in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: next(hours))
    for found in Detector(ShapeFinder(), tile=256, size=256)([paint((400, 500), box)] * 3):
        assert_boxes(found, box, within=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_logits_leave_no_duplicates_at_8000_px_with_200_classes(dtype):
    """Two neighbouring cells see one box of 320 px, whose area is past the largest float16."""
    anchors, sides = torch.tensor([[7801.0, 7801, 32], [7833, 7801, 32]]), torch.tensor([[5, 5, 5, 5], [6, 5, 4, 5]])
    boxes = decode_boxes(30 * torch.nn.functional.one_hot(sides, BINS).flatten(1).to(dtype), anchors).numpy()
    np.testing.assert_allclose(boxes, [[7641, 7641, 7961, 7961]] * 2, atol=0.01)
    kept = nms(np.tile(boxes, (200, 1)), np.arange(400) // 2, 0.7, 1000)
    assert kept.tolist() == list(range(0, 400, 2))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """One more epoch of a long run, validated in tiles on an image that is twice the size of those it learned."""
    folder, draws = unpack(tmp_path_factory.mktemp("resumed")), []
    data, draw = folder / "data", TrainingSet.__getitem__
    write_jpeg(image := data / "images/val/0000.jpg", np.pad(read_image(image), ((0, 96), (0, 96), (0, 0)), "edge"))
    np.savetxt(labels := data / "labels/val/0000.txt", np.loadtxt(labels) * [1, 0.5, 0.5, 0.5, 0.5], "%g")
    options = {"default_hooks.deploy.tile": 128, "train_dataloader.num_workers": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingSet, "__getitem__", lambda self, each: draws.append(each) or draw(self, each))
        train("sora_det_visdrone", data, work_dir=folder / "run", epochs=EPOCHS + 1, resume=True, options=options)
    return folder, draws


def test_a_resume_draws_no_sample_of_an_earlier_epoch(resumed):
    assert [draw.epoch for draw in resumed[1]] == [EPOCHS] * 4


def test_training_validates_in_tiles_as_test_does(resumed):
    run, data = resumed[0] / "run", resumed[0] / "data"
    test = partial(testing.test, [run / "last.pth"], data, split="val")  # named: three of its images also trained
    tiled, whole = (test(out=run / str(tile), tile=tile) for tile in (128, "off"))
    validated = json.loads((run / "history.json").read_text())[-1]["AP"]
    assert validated == pytest.approx(tiled.summary["AP"], abs=1e-6) != whole.summary["AP"]
