"""What docs/extending.md promises beyond its example."""

import os
import sys

import pytest
import torch
from mmdet.registry import MODELS

from helpers.training_cases import ARCHITECTURE, disturb
from helpers.zoo_cases import loss_of, noise
from sora_det import UserError
from sora_det.models.build import build_network
from sora_det.models.fusion import fuse
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.spec import ModelSpec

SOURCE = """
import torch
from mmdet.registry import MODELS
from torch import nn

from sora_det.models.losses.task_aligned import TaskAlignedLoss

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)


@MODELS.register_module()
class Centred(nn.Module):
    def __init__(self, strides):
        super().__init__()
        self.register_buffer("mean", MEAN, persistent=False)
        self.levels = nn.ModuleList(nn.Sequential(nn.Conv2d(3, 8, 1, each), nn.BatchNorm2d(8)) for each in strides)

    def forward(self, images):
        maps = [level(images - self.mean) for level in self.levels]
        return maps if len(maps) > 1 else maps[0]


@MODELS.register_module()
class Coarse(nn.Module):
    def forward(self, maps):
        return maps[2:]


@MODELS.register_module()
class Doubled(TaskAlignedLoss):
    def forward(self, *arguments):
        terms = super().forward(*arguments)
        return {**terms, "loss_again": sum(terms.values())}
"""
OWN = {
    "backbone": {"type": "Centred", "strides": [4, 8, 16, 32]},
    "neck": {"type": "Coarse"},
    "bbox_head": {"type": "DFLHead", "loss": {"type": "Doubled"}},
}


def forget():
    """As in a new process."""
    sys.modules.pop("own_layers", None)
    for name in ("Centred", "Coarse", "Doubled"):
        MODELS.module_dict.pop(name, None)


@pytest.fixture(autouse=True)
def parts(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("SORA_DET_PARTS", f"own_layers.py{os.pathsep}")
    yield
    forget()


def test_weights_open_with_the_variable_and_name_it_otherwise(monkeypatch):
    network = disturb(build_network(OWN, 3)).eval()
    save_weights("own.safetensors", ModelSpec(OWN, ("a", "b", "c")), network.state_dict())
    forget()
    torch.testing.assert_close(load_weights("own.safetensors").build()(noise()), network(noise()))
    forget()
    monkeypatch.delenv("SORA_DET_PARTS")
    with pytest.raises(UserError, match=r"own.safetensors.*no part is registered.*SORA_DET_PARTS"):
        load_weights("own.safetensors").build()


def test_an_own_neck_sets_the_levels_an_own_loss_counts_and_norms_are_folded():
    network = disturb(build_network(OWN, 3))
    terms = loss_of(network, noise())
    assert network.head.strides == (16, 32)
    assert terms["loss_again"] > 0
    fused = fuse(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(noise()), network.eval()(noise()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("strides", "cause"), [([8, 16, 32], "needs maps at strides 4, 8"), ([4], "returns a Tensor")])
def test_a_backbone_that_does_not_fit_is_told_why(strides, cause):
    with pytest.raises(ValueError, match=cause):
        build_network({**ARCHITECTURE, "backbone": {"type": "Centred", "strides": strides}}, 3)


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("absent.py", None, "absent.py: .* not a module's file"),
        ("json.py", "", "json.py: .* name of another module"),
        ("faulty.py", "x = 1\nx.y\n", "faulty.py, line 2: .*AttributeError"),
        ("unfinished.py", "\nclass\n", "unfinished.py: .*SyntaxError.*line 2"),
    ],
)
def test_a_wrong_file_gets_one_message(name, source, cause, tmp_path, monkeypatch):
    if source is not None:
        (tmp_path / name).write_text(source)
    monkeypatch.setenv("SORA_DET_PARTS", name)
    with pytest.raises(UserError, match=cause):
        build_network(OWN, 3)
