from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers.deploy_cases import write_weights
from helpers.gis_cases import grid, on_ground, write_raster, write_shapes
from helpers.training_cases import ARCHITECTURE
from sora_det import Detector, UserError
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scenes import write_scenes
from sora_det.engine.config import load_config
from sora_det.engine.data import AerialTrainingSet
from sora_det.weights.files import load_weights
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale
from sora_det.workflows import fitting
from sora_det.workflows.train import train


@pytest.fixture
def data(tmp_path):
    return write_scenes(tmp_path / "data", train=2, val=1, size=96)


def test_options_win_also_when_they_are_given_as_dicts(data):
    given = {"model": {"size": 160, "bbox_head": {"box_width": 48}}, "train_dataloader.dataset.crops": {"side": 256}}
    cfg, split = load_config("sora_det_fast", given), open_dataset(data).split("train")
    fitting.fit(cfg, given, lambda: split, torch.device("cpu"))
    assert (cfg.model.size, cfg.model.bbox_head.box_width, cfg.train_dataloader.dataset.crops.side) == (160, 48, 256)
    assert cfg.model.backbone.widths == list(cfg.fit_to_data.cpu_network.backbone.widths)


def test_data_without_objects_gets_a_message(data, tmp_path):
    for path in data.glob("labels/*/*.txt"):
        path.write_text("")
    with pytest.raises(UserError, match="no objects to learn"):
        train("sora_det_fast", data, work_dir=tmp_path / "run", epochs=1)


def test_fine_tuning_keeps_a_narrow_box_branch_and_refuses_another_width(data, tmp_path):
    head = {**ARCHITECTURE["bbox_head"], "box_width": 32}
    start = write_weights(tmp_path / "w.safetensors", ModelSpec({**ARCHITECTURE, "bbox_head": head}, ("kite",)))
    settings = {"epochs": 1, "batch": 2, "weights": start}
    run = train(
        "sora_det_fast", data, work_dir=tmp_path / "a", options={"optim_wrapper.optimizer.lr": 1e-12}, **settings
    )
    before, after = (load_weights(path).state["head.box.0.2.weight"] for path in (start, run / "last.safetensors"))
    torch.testing.assert_close(after, before)
    with pytest.raises(UserError, match="does not fit the model"):
        train("sora_det_fast", data, work_dir=tmp_path / "b", options={"model.bbox_head.box_width": 64}, **settings)


def test_images_like_the_training_ones_are_predicted_as_they_were_validated(tmp_path):
    data = write_scenes(tmp_path / "data", train=2, val=1, size=256)
    options = {"train_dataloader.dataset.crops.per_epoch": 2}
    run = train("sora_det_fast", data, work_dir=tmp_path / "run", epochs=1, batch=2, size=64, options=options)
    photo, weights = next(data.glob("images/val/*")), run / "last.safetensors"
    by_default, whole = (Detector(weights, conf=0, **tile)(photo) for tile in ({}, {"tile": "off"}))
    assert len(whole) and by_default.boxes.tolist() == whole.boxes.tolist()


def test_few_labels_of_known_classes_keep_the_weights_scale_at_a_gentle_rate(tmp_path):
    split = open_dataset(write_scenes(tmp_path, train=2, val=1, size=96)).split("train")
    split = replace(split, shapes=np.array([[720, 1280]] * 2))
    chosen = {}
    for classes in (split.classes, ("kite",)):
        spec = ModelSpec(ARCHITECTURE, classes, Preprocessing(1120, scale=Scale(frames=True, zoom=1)))
        cfg = load_config("sora_det_fast")
        start = load_weights(write_weights(tmp_path / "w.safetensors", spec))
        fitting.fit(cfg, {}, lambda: split, torch.device("cpu"), start=start)
        chosen[classes] = cfg.model.size, cfg.optim_wrapper.optimizer.lr
    assert chosen[split.classes] == (1120, 0.0002)
    assert chosen["kite",][0] != 1120 and chosen["kite",][1] == 0.004


def test_georeferenced_chips_with_labels_in_pixels_train_at_one_scale_in_metres(tmp_path):
    (tmp_path / "classes.txt").write_text("tree\n")
    for split, gsds in (("train", (0.5, 0.5, 0.25)), ("val", (0.4,))):
        (tmp_path / "labels" / split).mkdir(parents=True)
        for number, gsd in enumerate(gsds):
            write_raster(tmp_path / "images" / split / f"{number}.tif", [], (64, 64), gsd, east=99 * number)
            (tmp_path / "labels" / split / f"{number}.txt").write_text("0 .5 .5 .125 .125\n")
    training = AerialTrainingSet(str(tmp_path), 128)
    assert (training.preprocessing.scale.gsd, training.preprocessing.scale.object_sides) == (0.5, (16,))
    assert training.samples.images.zooms.tolist() == [1, 1, 0.5]


@pytest.mark.parametrize(("half", "nms_iou"), [(3, 0.5), (16, 0.7)])
def test_on_a_map_nms_is_stricter_unless_the_labels_overlap(tmp_path, half, nms_iou):
    write_raster(tmp_path / "ortho.tif", [])
    write_shapes(tmp_path / "ships.gpkg", on_ground(grid(16, 16), half))
    cfg = load_config("sora_det_fast")
    fitting.fit(cfg, {}, lambda: open_dataset(tmp_path).split("train"), torch.device("cpu"))
    assert cfg.model.nms_iou == nms_iou


def test_few_labels_of_known_classes_change_the_kernels_and_not_the_statistics(data, tmp_path):
    start = write_weights(tmp_path / "w.safetensors", ModelSpec(ARCHITECTURE, open_dataset(data).classes))
    run = train("sora_det_fast", data, work_dir=tmp_path / "run", epochs=2, batch=2, size=96, weights=start)
    before, after = (load_weights(path).state for path in (start, run / "last.safetensors"))
    layer = "head.cls.0.0"
    torch.testing.assert_close(after[f"{layer}.bn.running_mean"], before[f"{layer}.bn.running_mean"])
    assert not torch.equal(after[f"{layer}.conv.weight"], before[f"{layer}.conv.weight"])
