import copy

import pytest
import torch
from torch import nn

from helpers.training_cases import disturb, narrow_network
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.models.blocks import PRepConvBlock
from sora_det.models.fusion import fuse
from sora_det.models.size import count_parameters


def test_the_fused_network_computes_the_same_and_fusing_twice_changes_nothing():
    network = narrow_network().double().eval()
    images = torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8)
    fused = fuse(network)
    torch.testing.assert_close(fused(images), network(images), rtol=0, atol=1e-8)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fuse(fused).state_dict(), fused.state_dict(), rtol=0, atol=0)


def test_fusing_leaves_the_training_network_alone():
    network = narrow_network().train()
    before = copy.deepcopy(network.state_dict())
    fuse(network)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in network.modules())
    assert all(parameter.requires_grad for parameter in network.parameters())


def test_a_fused_block_has_one_convolution_per_rep():
    # Enter 32 -> 16, a 5x5 and a 7x7 on 8 channels, leave 16 -> 32, each with a bias.
    assert count_parameters(fuse(PRepConvBlock(32, 32, 1))) == 16 * 33 + 8 * (8 * 25 + 1) + 8 * (8 * 49 + 1) + 32 * 17


@pytest.mark.parametrize(("order", "norms_left"), [(("conv", "norm", "act"), 0), (("norm", "conv", "act"), 1)])
def test_other_peoples_modules_fuse_where_that_is_right(order, norms_left):
    from mmcv.cnn import ConvModule
    from torchvision.models.resnet import BasicBlock

    model = nn.Sequential(ConvModule(4, 4, 3, norm_cfg={"type": "BN"}, order=order), BasicBlock(4, 4))
    model, x = disturb(model).double().eval(), torch.randn(1, 4, 8, 8).double()
    fused = fuse(model)
    torch.testing.assert_close(fused(x), model(x), rtol=0, atol=1e-8)
    assert sum(isinstance(module, nn.BatchNorm2d) for module in fused.modules()) == norms_left


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_timms_norms_are_folded_and_their_activations_kept(name):
    backbone, images = disturb(TimmBackbone(name)).eval(), torch.randn(1, 3, 96, 64)
    fused = fuse(backbone)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())
    torch.testing.assert_close(fused(images), backbone(images), rtol=1e-3, atol=1e-4)


def test_a_norm_is_kept_if_its_convolution_has_another_reader():
    class Shortcut(nn.Sequential):
        def forward(self, x):
            return self[1](x := self[0](x)) + x

    backbone, images = TimmBackbone("test_resnet"), torch.randn(1, 3, 64, 64)
    stem = backbone.pretrained
    stem.conv1, stem.bn1 = Shortcut(stem.conv1, stem.bn1), nn.Identity()
    torch.testing.assert_close(fuse(disturb(backbone).eval())(images), backbone(images), rtol=1e-3, atol=1e-4)
