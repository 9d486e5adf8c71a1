import json
import os
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from mmengine import MessageHub
from torch import nn

from helpers.training_cases import ARCHITECTURE, NARROW, as_arguments, disturb, narrow_network
from helpers.zoo_cases import NARROW_BASELINES, network_of, noise
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.datasets.scenes import write_scenes
from sora_det.engine.hooks.checkpoints import as_checkpoint
from sora_det.models.blocks import ELAN, RepNCSP
from sora_det.models.layers import SPPELAN, AConv, ADown, Rep, Residual
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.foreign_names import to_our_names
from sora_det.weights.spec import ModelSpec
from sora_det.weights.transfer import transfer_weights
from sora_det.workflows.train import train

CLASSES = tuple("abcdefghij")
THEIR_NAMES = {
    ELAN: {"enter": "cv1", "m1": "cv2", "m2": "cv3", "leave": "cv4"},
    RepNCSP: {"worked": "cv1", "kept": "cv2", "leave": "cv3", "units": "m"},
    Residual: {"0": "cv1", "1": "cv2"},
    Rep: {"big": "conv1", "small": "conv2"},
    AConv: {"strided": "cv1"},
    ADown: {"strided": "cv1", "pooled": "cv2"},
    SPPELAN: {"enter": "cv1", "leave": "cv5"},
}


def renamed(module):
    if not list(module.children()):
        return module
    names = THEIR_NAMES.get(type(module), {})
    return nn.ModuleDict({names.get(name, name): renamed(child) for name, child in module.named_children()})


def their_layout(network, pgi):
    """A YOLOv9 as numbered layers, with the numbers that the published model files give them."""

    def stages(owner):
        return [
            owner.downs[0],
            *(layer for stage in range(1, 5) for layer in (owner.downs[stage], owner.blocks[stage])),
        ]

    def nodes(neck):
        return [node[0] if isinstance(node, nn.Sequential) else node for node in neck.nodes.values()]

    def projections(owner):
        return [nn.ModuleDict({"conv": conv}) for conv in owner.composite.project]

    backbone, side = network.backbone, network.auxiliary
    layers, numbers = stages(backbone.stages), [*range(10), 12, 15, 16, 18, 19, 21]
    if backbone.second:
        layers += projections(backbone) + stages(backbone.second) + nodes(side.neck) * pgi + nodes(network.neck)
        numbers = [*range(1, 16), 17, 19, 20, 22, 23, 25, 26, 28, 29, 32, 35, 36]
        numbers += [39, 42, 43, 45, 46, 48] if pgi else [38, 39, 41]
    elif pgi and side.neck:
        layers, numbers = layers + nodes(network.neck) + nodes(side.neck), [*numbers, 22, 25, 28]
    elif pgi:
        layers += nodes(network.neck) + projections(side) + stages(side.stages)
        numbers = [*(number + 1 for number in numbers), *range(23, 30), 31, 32, 34, 35, 37]
    else:
        layers += nodes(network.neck)
    branches = [branch for head in [network.auxiliary_head] * pgi + [network.head] for branch in (head.box, head.cls)]
    head = nn.ModuleDict({f"cv{index}": branch for index, branch in enumerate(branches, 2)})
    head["dfl"] = nn.ModuleDict({"conv": nn.Conv2d(16, 1, 1, bias=False)})
    numbered = {str(number): renamed(layer) for number, layer in zip(numbers, layers, strict=True)}
    return nn.ModuleDict({"model": nn.ModuleDict({**numbered, str(numbers[-1] + 1): head})})


@pytest.fixture(scope="module")
def source():
    return disturb(network_of("yolov9_s_visdrone", seed=1)).eval()


@pytest.fixture
def target():
    return network_of("yolov9_s_visdrone").eval()


@pytest.mark.parametrize("scale", "smce")
def test_every_tensor_of_the_published_layouts_finds_its_place(scale):
    with torch.device("meta"):
        network = network_of(f"yolov9_{scale}_visdrone")
    for pgi in (False, True):
        found = to_our_names(their_layout(network, pgi).state_dict(keep_vars=True))
        expected = {name: id(value) for name, value in network.state_dict(keep_vars=True).items()}
        wanted = {name: value for name, value in expected.items() if pgi or not name.startswith("auxiliary")}
        assert {name: id(value) for name, value in found.items()} == wanted


class Trap:
    def __reduce__(self):
        return exec, ("open('marker', 'w').close()",)


def test_a_pickled_model_is_read_without_running_or_importing_anything(source, target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "planted", home := types.ModuleType("planted"))
        home.DetectionModel = type("DetectionModel", (nn.ModuleDict,), {"__module__": "planted"})
        model = home.DetectionModel(their_layout(source, pgi=False))
        model.names = dict(enumerate(CLASSES))
        torch.save({"model": nn.Linear(1, 1), "ema": model, "train_args": Trap()}, "yolov9s.pt")
    (tmp_path / "planted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)

    done = transfer_weights(target, "yolov9s.pt", CLASSES)
    assert not (tmp_path / "marker").exists()
    torch.testing.assert_close(target(noise()), source(noise()), rtol=0, atol=0)
    assert {name.partition(".")[0] for name in done.fresh} == {"auxiliary", "auxiliary_head"}
    assert sum(done.copied.values()) == 7_291_262

    done = transfer_weights(target, "yolov9s.pt", CLASSES[::-1])
    assert [name for name, why in done.fresh.items() if "classes" in why] == [f"head.cls.{i}.2" for i in range(3)]


def test_the_original_head_with_grouped_convolutions_gives_the_same_boxes(target, tmp_path):
    original = network_of("yolov9_s_visdrone", seed=2).eval()
    for branch in (*original.head.box, *original.auxiliary_head.box):
        branch[1].conv, branch[2] = nn.Conv2d(64, 64, 3, 1, 1, groups=4, bias=False), nn.Conv2d(64, 64, 1, groups=4)
    safetensors.torch.save_file(their_layout(disturb(original), pgi=True).state_dict(), tmp_path / "v9.safetensors")
    assert transfer_weights(target, tmp_path / "v9.safetensors").share == 1
    torch.testing.assert_close(target(noise()), original(noise()))


@pytest.mark.parametrize("form", ["weights", "checkpoint", "state dict", "old format"])
def test_yolov9_th_takes_the_blocks_that_it_shares_and_no_others(source, tmp_path, form):
    spec, path = ModelSpec({}, CLASSES), tmp_path / "source.pth"
    if form == "weights":
        save_weights(path := path.with_suffix(".safetensors"), spec, source.state_dict())
    elif form == "checkpoint":
        torch.save(as_checkpoint(spec, source.state_dict()), path)
    else:
        state = {f"module.{name}": value for name, value in their_layout(source, pgi=True).state_dict().items()}
        torch.save(state, path, _use_new_zipfile_serialization=form != "old format")
    network = network_of("yolov9_th_s_visdrone")
    before = {name: value.clone() for name, value in network.state_dict().items()}
    done = transfer_weights(network, path, CLASSES)

    assert {name for name in done.copied if not name.startswith("auxiliary")} == {
        *(f"backbone.stages.downs.{stage}" for stage in range(5)),
        *(f"backbone.stages.blocks.{stage}" for stage in (1, 2)),
        *(f"neck.nodes.{node}" for node in ("s5.sppelan", "m4.elan", "m3.elan", "d4", "d5")),
    }
    assert done.fresh["backbone.stages.blocks.3"] == "the file's has other layers or widths"
    assert done.fresh["neck.nodes.o2.transformerblock"] == "not in the file"
    assert done.fresh["head.box.1.1"] == "the file's head has other levels"
    copied, listed = (tuple(f"{name}." for name in names) for names in (done.copied, {**done.copied, **done.fresh}))
    theirs = source.state_dict()
    for name, value in network.state_dict().items():
        assert name.startswith(listed) and torch.equal(value, (theirs if name.startswith(copied) else before)[name])


def test_an_rcnn_takes_torchvisions_resnet_or_mmdetections_checkpoint(tmp_path):
    config, resnet = "faster_rcnn_visdrone", disturb(torchvision.models.resnet18()).eval()
    network = network_of(config, {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]}).eval()
    torch.save(resnet.state_dict(), tmp_path / "resnet18.pth")
    transfer_weights(network, tmp_path / "resnet18.pth")
    images = noise() / 255
    torch.testing.assert_close(network.backbone(images)[-1], nn.Sequential(*[*resnet.children()][:-2])(images))

    coco = network_of(config, NARROW_BASELINES[config], classes=80)
    (hub := MessageHub("transfer")).update_scalar("train/loss", 1.0)
    checkpoint = {"meta": {"seed": np.int64(0)}, "state_dict": coco.state_dict(), "message_hub": hub.state_dict()}
    torch.save(checkpoint, tmp_path / "coco.pth")
    done = transfer_weights(network_of(config, NARROW_BASELINES[config]), tmp_path / "coco.pth")
    assert set(done.fresh) == {"roi_head.bbox_head.fc_cls", "roi_head.bbox_head.fc_reg"}


class SystemTrap:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def spoilt():
    state = narrow_network().state_dict()
    state["neck.nodes.m4.enter.conv.weight"][0] = torch.nan
    return state


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("<html>Not Found</html>"), "cannot be read safely"),
        (lambda path: path.write_bytes(b""), "cannot be read safely"),
        (lambda path: torch.save([1, 2], path), "cannot be read safely"),
        (lambda path: torch.save({"model": SystemTrap()}, path), "cannot be read safely"),
        (lambda path: torch.save({"epoch": 3}, path), "holds no model's tensors"),
        (lambda path: torch.save(nn.Conv2d(1, 1, 1), path), "fits only 0.0%"),
        (lambda path: torch.save(spoilt(), path), "does not hold finite numbers"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_changes_nothing(tmp_path, monkeypatch, write, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "given.pt")
    network = narrow_network(seed=1)
    with pytest.raises(UserError, match=f"given.pt: .*{cause}"):
        transfer_weights(network, "given.pt")
    torch.testing.assert_close(network.state_dict(), narrow_network(seed=1).state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "marker").exists()


def test_the_command_transfers_once_and_a_resume_does_not_again(tmp_path):
    data, folder = write_scenes(tmp_path / "data", train=2, val=1, size=64, length=16), tmp_path / "run"
    donor = narrow_network(classes=5)
    save_weights(file := tmp_path / "donor.safetensors", ModelSpec(ARCHITECTURE, CLASSES[:5]), donor.state_dict())
    frozen = {**NARROW, "optim_wrapper.optimizer.lr": 0.0}
    command = ["train", "sora_det_visdrone", "--data", data, "--work-dir", folder, "--transfer", file]
    name = "neck.nodes.o2.leave.conv.weight"

    for more in (["--epochs", 1], ["--epochs", 2, "--resume"]):
        assert not main([*map(str, command + more), *as_arguments(frozen)])
        torch.testing.assert_close(load_weights(folder / "last.safetensors").state[name], donor.state_dict()[name])
        file.unlink(missing_ok=True)
    record = json.loads((folder / "transfer.json").read_text())
    assert record["fresh"] == {f"head.cls.{level}.2": "the file has other classes" for level in range(4)}

    for arguments, cause in (({"weights": "bundled"}, "only one of the two"), ({}, "no such file")):
        with pytest.raises(UserError, match=cause):
            train("sora_det_visdrone", data, work_dir=tmp_path / "other", transfer=file, **arguments)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("meta", [{"dataset_meta": {"classes": CLASSES}}, {"CLASSES": list(CLASSES)}])
def test_mmdetections_class_layers_are_taken_only_for_the_same_classes(tmp_path, meta):
    network = network_of("faster_rcnn_visdrone", NARROW_BASELINES["faster_rcnn_visdrone"])
    torch.save({"meta": meta, "state_dict": network.state_dict()}, tmp_path / "theirs.pth")
    assert not transfer_weights(network, tmp_path / "theirs.pth", CLASSES).fresh
    fresh = transfer_weights(network, tmp_path / "theirs.pth", CLASSES[::-1]).fresh
    assert fresh["roi_head.bbox_head.fc_cls"] == "the file has other classes"
