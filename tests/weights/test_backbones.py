import json

import pytest
import safetensors.torch
import timm
import torch

from helpers.gis_cases import grid, on_ground, write_raster, write_shapes
from sora_det import Detector, UserError
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.weights.backbones import find_backbone, load_backbone
from sora_det.weights.bands import widen_stems
from sora_det.weights.files import load_weights
from sora_det.weights.spec import RGB, weights_path
from sora_det.weights.zoo import ZOO
from sora_det.workflows.train import train

NIR = (*RGB, "nir")


def published(folder, name):
    """A folder as the hub has it, and the classifier in it."""
    model = timm.create_model(name).eval()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def test_a_widened_backbone_gives_timms_own_maps(tmp_path):
    model, backbone = published(tmp_path, "test_resnet"), TimmBackbone("test_resnet", 16, in_channels=4).eval()
    load_backbone(backbone, find_backbone(tmp_path), NIR)
    images = torch.rand(1, 4, 64, 96)
    theirs = model.forward_intermediates(images[:, :3], indices=[1, 2, 3], intermediates_only=True)
    *ours, coarsest = backbone(images)
    torch.testing.assert_close(ours, theirs)
    assert coarsest.shape[2:] == (2, 3)


def test_a_vit_sees_each_window_as_an_image_of_its_own(tmp_path):
    published(tmp_path, "test_vit")
    backbone = TimmBackbone("test_vit", window=64).eval()
    load_backbone(backbone, find_backbone(tmp_path), RGB)
    images = torch.rand(2, 3, 96, 160)
    maps = backbone(images)
    assert [96 // x.shape[2] for x in maps] == [160 // x.shape[3] for x in maps] == [4, 8, 16, 32]
    torch.testing.assert_close(maps[2][1:, :, :4, 4:8], backbone.pretrained(images[1:, :, :64, 64:128])[0])


@pytest.mark.parametrize("bands", [("blue", "green", "red"), ("grey",), ("band 1", "band 2"), ("red", "green", "nir")])
def test_a_stem_sees_the_same_in_other_bands(bands):
    kernel, grey = torch.randn(4, 3, 1, 1), torch.rand(1, 1, 2, 2)
    widened = widen_stems({"stem": kernel}, {"stem": torch.empty(4, len(bands), 1, 1)}, RGB, bands)["stem"]
    old = torch.rand(1, 3, 2, 2) if "blue" in bands else grey.expand(-1, 3, -1, -1)
    new = old.flip(1) if "blue" in bands else grey.expand(-1, len(bands), -1, -1)
    torch.testing.assert_close(torch.conv2d(new, widened), torch.conv2d(old, kernel))


@pytest.mark.parametrize("name", ["hf-hub:someone/net", "local-dir:.", "resnet18.a1_in1k", "nothing"])
def test_a_stored_architecture_names_no_source(name):
    with pytest.raises(ValueError, match="not an architecture"):
        TimmBackbone(name)


def test_files_that_are_not_that_backbone_are_refused(tmp_path):
    published(tmp_path, "test_resnet")
    wrong = (tmp_path / "model.safetensors").rename(tmp_path / "test_byobnet.safetensors")
    with pytest.raises(UserError, match="does not hold the weights of timm's test_byobnet"):
        load_backbone(TimmBackbone("test_byobnet"), find_backbone(wrong), RGB)
    (tmp_path / "config.json").unlink()
    with pytest.raises(UserError, match="does not say which network"):
        find_backbone(wrong.rename(tmp_path / "mine.safetensors"))


def test_points_on_four_deep_bands_train_from_a_backbone_into_weights_that_stand_alone(tmp_path):
    model = published(tmp_path, "test_resnet")
    raster = write_raster(tmp_path / "site" / "ortho.tif", grid(8, 8), (128, 128), bands=4, dtype="uint16")
    write_shapes(tmp_path / "site" / "trees.gpkg", on_ground(grid(8, 8), 0))
    options = {"train_dataloader.dataset.crops": {"side": 64, "per_epoch": 2}, "optim_wrapper.optimizer.lr": 1e-9}
    settings = {"work_dir": tmp_path / "run", "epochs": 1, "batch": 2, "options": options}
    last = train("sora_det_fast", raster.parent, backbone=str(tmp_path), **settings) / "last.safetensors"
    (tmp_path / "model.safetensors").unlink()

    weights = load_weights(last)
    inputs = weights.spec.preprocessing
    assert (inputs.bands, inputs.mean[:3], weights.spec.geometry) == (NIR, (0.1, 0.2, 0.3), "point")
    assert inputs.value_range == pytest.approx((20, 250), abs=25)
    assert inputs.scale.object_sides[0] * inputs.scale.gsd == pytest.approx(16, rel=0.01)
    torch.testing.assert_close(weights.state["backbone.pretrained.layer1.0.conv1.weight"], model.layer1[0].conv1.weight)
    detector = Detector(last, conf=0)
    assert len(detector(raster).points)
    with pytest.raises(UserError, match="no nir"):
        detector(write_raster(tmp_path / "colour.tif", [], (32, 32)))


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_goes_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    weights = load_weights(name)
    assert (
        weights.build().head.num_classes
        == len(weights.spec.classes)
        == len(weights.spec.preprocessing.scale.object_sides)
    )
    (tmp_path / name / "model.xml").touch()
    assert weights_path(name).resolve() == tmp_path / name
