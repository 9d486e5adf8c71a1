"""MMDetection's own entry points, with our configs, weights and parts."""

import sys

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner

from helpers.training_cases import NARROW
from sora_det import Detector
from sora_det.datasets.scenes import draw_scene
from sora_det.engine.config import load_config, set_data, shipped_configs
from sora_det.media.images import write_jpeg
from sora_det.weights.spec import BUNDLED

CONFIG = str(shipped_configs()["sora_det_visdrone"])


@pytest.fixture
def photo(tmp_path):
    write_jpeg(tmp_path / "photo.jpg", draw_scene(3, (240, 420), 30).image)
    return str(tmp_path / "photo.jpg")


def test_det_inferencer_agrees_with_detector(photo, tmp_path):
    from mmdet.apis import DetInferencer

    inferencer = DetInferencer(CONFIG, str(BUNDLED), device="cpu", show_progress=False)
    [found] = inferencer(photo, out_dir=str(tmp_path / "out"))["predictions"]
    expected = Detector.for_scoring(device="cpu")(photo)
    assert expected.scores[0] > 0.25 and found["labels"] == expected.labels.tolist()
    np.testing.assert_allclose(found["bboxes"], expected.boxes, atol=1e-3)
    assert (tmp_path / "out" / "vis" / "photo.jpg").exists()


def test_init_detector_follows_a_checkpoint_of_other_classes_and_widths(unbroken, photo):
    from mmdet.apis import inference_detector, init_detector

    model = init_detector(CONFIG, str(unbroken / "last.pth"), device="cpu")
    assert tuple(model.dataset_meta["classes"]) == ("car", "boat", "tent")
    expected = Detector.for_scoring(unbroken / "last.safetensors", device="cpu")(photo)
    assert len(expected) > 0
    np.testing.assert_allclose(inference_detector(model, photo).pred_instances.bboxes, expected.boxes, atol=1e-3)


def test_a_plain_runner_trains_resumes_and_tests(scenes, tmp_path):
    config = Config.fromfile(CONFIG)
    config.merge_from_dict({**NARROW, "model.classes": ["tent", "car", "boat"], "work_dir": str(tmp_path)})
    set_data(config, scenes)
    for config.train_cfg.max_epochs in (1, 2):
        config.resume = True
        runner = Runner.from_cfg(config)
        runner.train()
    assert [row["epoch"] for row in runner.train_loop.history] == [1, 2]
    assert "coco@100/AP" in runner.test()
    validated, tested = (loop.evaluator.metrics[0].detections[0] for loop in (runner.val_loop, runner.test_loop))
    assert len(tested) > 0 and np.array_equal(tested.boxes, validated.boxes)


def test_a_checkpoint_cannot_make_the_runner_execute_a_config(run, unbroken, tmp_path):
    checkpoint = torch.load(unbroken / "last.pth")
    checkpoint["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    torch.save(checkpoint, tmp_path / "last.pth")
    run(tmp_path, epochs=5, resume=True)
    assert torch.load(tmp_path / "last.pth")["meta"]["epoch"] == 5
    assert not (tmp_path / "ran").exists()


def test_our_parts_mix_into_an_ordinary_config(scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pkg_resources", None)  # as with setuptools 82 and later
    (tmp_path / "mixed.py").write_text(f"""
_base_ = "mmdet::_base_/default_runtime.py"
custom_imports = dict(imports=["sora_det.registry"])
work_dir = {str(tmp_path)!r}
model = dict(
    type="YOLOX",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[0] * 3, std=[255] * 3, pad_size_divisor=32),
    backbone=dict(type="SORABackbone", widths=(8, 16, 16, 32, 32), depth=1),
    neck=dict(type="FPN", in_channels=[16, 16, 32, 32], out_channels=16, num_outs=4),
    bbox_head=dict(type="DFLHead", num_classes=3, in_channels=[16] * 4),
    test_cfg=dict(score_thr=0.0, max_per_img=7),
)
pipeline = [
    dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), dict(type="Resize", scale=(64, 64)),
    dict(type="PackDetInputs"),
]
dataset = dict(type="AerialDataset", data_root={str(scenes)!r}, pipeline=pipeline)
sampler = dict(type="DefaultSampler", shuffle=False)
train_dataloader = dict(batch_size=3, sampler=sampler, dataset=dict(dataset, split="train"))
val_dataloader = dict(batch_size=2, sampler=sampler, dataset=dict(dataset, test_mode=True))
val_evaluator = dict(type="AerialMetric", protocol="voc")
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=4, val_interval=4)
val_cfg = dict(type="ValLoop")
optim_wrapper = dict(optimizer=dict(type="Adam", lr=0.003))
default_hooks = dict(checkpoint=dict(interval=-1, save_last=False))
randomness = dict(seed=0)
""")
    runner = Runner.from_cfg(load_config(tmp_path / "mixed.py"))
    before = runner.model.backbone.stages.downs[0].conv.weight.clone()
    runner.train()
    assert runner.message_hub.get_scalar("train/loss_box").min() > 0
    assert not torch.equal(runner.model.backbone.stages.downs[0].conv.weight, before)
    [metric] = runner.val_loop.evaluator.metrics
    assert metric.scores.protocol == "voc" and [len(found) for found in metric.detections] == [7] * 5
    assert 64 < max(found.boxes.max() for found in metric.detections) <= 96


def test_mmdetections_batches_give_the_same_loss_as_ours(scenes):
    from mmdet.registry import DATASETS, MODELS
    from mmengine.dataset import pseudo_collate

    from sora_det.datasets.augment import Sample
    from sora_det.engine.data import collate
    from sora_det.media.images import read_image

    model = MODELS.build(load_config(CONFIG, NARROW).model)
    pipeline = [{"type": name} for name in ("LoadImageFromFile", "mmdet.LoadAnnotations", "mmdet.PackDetInputs")]
    dataset = DATASETS.build({"type": "AerialDataset", "data_root": str(scenes), "pipeline": pipeline})
    theirs, split = pseudo_collate([dataset[0], dataset[1]]), dataset.split
    ours = collate([Sample(read_image(split.paths[i]), *split.objects(i), split.ignored(i)) for i in (0, 1)])
    expected = model.network.loss(ours.images, model.network.make_targets(ours.ground_truths, (96, 96)))
    torch.testing.assert_close(model(**theirs, mode="loss"), expected)
