"""`train --oriented`, and MMDetection's ways to run what it leaves."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.structures import DetDataSample

from helpers.deploy_cases import write_weights
from helpers.rotated_data import write_bars
from helpers.training_cases import ARCHITECTURE, NARROW
from sora_det import Detector, UserError
from sora_det.datasets import dataset as datasets
from sora_det.engine.config import load_config
from sora_det.engine.data import AerialTrainingSet
from sora_det.geometry import oriented
from sora_det.weights.files import load_weights
from sora_det.weights.spec import ModelSpec
from sora_det.workflows import fitting, runner_test
from sora_det.workflows.train import train

BARS = [(30, 30, 44, 12, 35), (90, 60, 50, 14, -60)]
SHORT = {"train_dataloader.dataset.crops": {"per_epoch": 4, "side": 64}, "model.size": 96}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("bars"), {"train": [BARS] * 2, "val": [BARS]})


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """From upright weights, and resumed without the option."""
    folder = tmp_path_factory.mktemp("oriented")
    start = write_weights(folder / "upright.safetensors", ModelSpec(ARCHITECTURE, ("ship",)))
    train(
        "sora_det_fast", data, work_dir=folder / "run", epochs=1, batch=2, oriented=True, weights=start, options=SHORT
    )
    with pytest.MonkeyPatch.context() as patch:
        opened, recognise = [], datasets.recognise
        patch.setattr(datasets, "recognise", lambda *arguments: opened.append(1) or recognise(*arguments))
        train("sora_det_fast", work_dir=folder / "run", epochs=2, resume=True)
    assert len(opened) == 1
    return folder / "run"


def fitted(config, split, options=None, start=None):
    cfg = load_config(config, options)
    fitting.fit(cfg, options or {}, lambda: split, torch.device("cpu"), start=start)
    return cfg


def test_a_run_learns_angles_and_validates_by_dota(trained):
    weights, history = load_weights(trained / "last.safetensors"), json.loads((trained / "history.json").read_text())
    assert (weights.spec.geometry, weights.spec.architecture["bbox_head"]["type"]) == ("oriented", "OrientedDFLHead")
    assert weights.state["head.box.0.2.weight"][-3:].any() and [row["loss_angle"] > 0 for row in history] == [True] * 2
    assert json.loads((trained / "scores.json").read_text())["scores"]["protocol"] == "dota"


def test_mmdetection_predicts_what_the_detector_does(trained, data, tmp_path):
    weights, photo = trained / "last.safetensors", next(data.glob("val/images/*"))
    expected = Detector.for_scoring(weights)(photo)
    inferencer = DetInferencer(str(trained / "sora_det_fast.py"), str(weights), "cpu", show_progress=False)
    [sample] = inferencer(str(photo), return_datasamples=True, out_dir=str(tmp_path))["predictions"]
    found = sample.pred_instances
    assert len(found) and found.polygons.shape[1:] == (4, 2)
    np.testing.assert_allclose(found.rboxes[:5], expected.boxes[:5], atol=0.01)
    np.testing.assert_allclose(found.bboxes[:5], expected.bounds[:5], atol=0.01)

    def predict(factor):
        resized = DetDataSample(metainfo={"img_shape": (64, 64), "scale_factor": (factor, factor)})
        return inferencer.model.predict([torch.zeros(3, 64, 64)], [resized])[0].pred_instances.rboxes.numpy()

    np.testing.assert_allclose(oriented.bounds(predict(0.5)), 2 * oriented.bounds(predict(1)), atol=0.01)


def test_the_runners_test_follows_the_weights(trained, data, tmp_path):
    scores = runner_test.test_with_runner("sora_det_visdrone", trained / "last.safetensors", data, work_dir=tmp_path)
    assert scores.protocol == "dota" and len(json.loads((tmp_path / "predictions.json").read_text())[0]["polygon"]) == 8


@pytest.mark.parametrize(("config", "section"), [("sora_det_fast", "crops"), ("yolov9_s_visdrone", "augmentation")])
def test_oriented_weights_stay_oriented_unless_told_otherwise(trained, data, config, section):
    split, start = datasets.open_dataset(data).split("train"), load_weights(trained / "last.safetensors")
    cfg = fitted(config, split, start=start)
    assert (cfg.model.geometry, cfg.train_dataloader.dataset[section].rotate) == ("oriented", 180)
    cfg = fitted(config, split, {"model.geometry": "box"}, start)
    assert cfg.model.geometry == "box" and "rotate" not in cfg.train_dataloader.dataset[section]


def test_without_the_option_rotated_labels_train_upright_with_a_notice(data, scenes, caplog):
    with caplog.at_level(logging.INFO, "sora_det"):
        for root, noticed in ((scenes, False), (data, True)):
            assert "geometry" not in fitted("sora_det_fast", datasets.open_dataset(root).split("train")).model
            assert ("--oriented" in caplog.text) == noticed


def test_labels_without_angles_are_refused(scenes):
    split = datasets.open_dataset(scenes).split("train")
    for labels, message in ((split, "no angle to learn"), (replace(split, geometry="point"), "labelled with points")):
        with pytest.raises(UserError, match=message):
            fitted("sora_det_fast", labels, {"model.geometry": "oriented"})


@pytest.mark.parametrize(("config", "message"), [("faster_rcnn_visdrone", "an R-CNN"), ("sora_det_stock", "pipelines")])
def test_what_cannot_learn_angles_is_refused(data, tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        train(config, data, work_dir=tmp_path, oriented=True)


def test_upright_boxes_are_not_rotated(data):
    with pytest.raises(UserError, match="Add --oriented"):
        AerialTrainingSet(str(data), 64, augmentation={"rotate": 30})


def test_the_dota_config_trains_on_whole_images_at_their_own_resolution(tmp_path):
    data = write_bars(tmp_path / "data", {"train": [BARS], "val": [BARS]}, (128, 320), header="gsd:0.4")
    run = train("sora_det_dota", data, work_dir=tmp_path / "run", epochs=1, options={**NARROW, **SHORT})
    spec = load_weights(run / "last.safetensors").spec
    assert (spec.geometry, spec.preprocessing.scale.zoom, spec.preprocessing.scale.gsd) == ("oriented", 1, None)
