import copy
import random

import pytest
import torch
from torch import nn

from helpers.zoo_cases import loss_of, network_of, noise
from sora_det.models import convolution, winograd
from sora_det.models.convolution import convolve
from sora_det.models.detectors.network import total_loss
from sora_det.models.layers import Conv


@pytest.fixture
def any_shape(monkeypatch):
    """Our kernels take even tiny layers, on any processor, and in several groups of images."""
    for name in ("_VECTOR_WIDTH", "_MIN_CELLS", "_MIN_SIDE", "_STRIDED_FLOATS"):
        monkeypatch.setattr(convolution, name, 1)
    monkeypatch.setattr(winograd, "CACHED_FLOATS", 5000)


def is_ours(y):
    return y.grad_fn.name() != "ConvolutionBackward0"


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.mark.parametrize(("kernel", "stride", "tolerance"), [(3, 1, 3e-6), (5, 1, 2e-5), (7, 1, 2e-4), (3, 2, 3e-6)])
def test_results_and_gradients_are_pytorchs_in_float64(any_shape, kernel, stride, tolerance):
    draw = random.Random(kernel).randint
    torch.manual_seed(0)
    for case in range(12):
        conv = Conv(draw(24, 33), draw(24, 33), kernel, stride).conv
        x = torch.randn(draw(1, 5), conv.in_channels + 2, draw(1, 19), draw(1, 19))
        if case % 2:
            x, conv = x.contiguous(memory_format=torch.channels_last), conv.to(memory_format=torch.channels_last)
        x = x[:, 1:-1].requires_grad_()
        exact, wide = copy.deepcopy(conv).double(), x.detach().double().requires_grad_()
        y, expected = convolve(conv, x), exact(wide)
        assert is_ours(y)
        dy = torch.randn(y.shape)
        y.backward(dy)
        expected.backward(dy.double())
        assert max(error(y, expected), error(x.grad, wide.grad), error(conv.weight.grad, exact.weight.grad)) < tolerance


@pytest.mark.parametrize("stride", [1, 2])
def test_a_frozen_layer_passes_the_gradient_on(any_shape, stride):
    conv, x = Conv(24, 24, 3, stride).conv.requires_grad_(False), torch.randn(2, 24, 6, 6, requires_grad=True)
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (convolve(conv, x), conv(x))]
    assert error(*gradients) < 1e-5


def test_other_layers_precisions_and_hooks_are_left_to_pytorch(any_shape):
    conv, x = Conv(24, 24, 3).conv, torch.randn(1, 24, 8, 8)
    assert is_ours(convolve(conv, x))
    with torch.autocast("cpu"):
        assert not is_ours(convolve(conv, x))
    others = [{"groups": 2}, {"padding": 0}, {"padding": "same"}, {"dilation": 2}, {"bias": True}]
    for options in others:
        assert not is_ours(convolve(nn.Conv2d(24, 24, 3, **{"padding": 1, "bias": False, **options}), x))
    calls = []
    conv.register_forward_hook(lambda *_: calls.append(1))
    convolve(conv, x)
    assert calls == [1]


def test_a_network_has_the_same_loss_and_gradients(any_shape, monkeypatch):
    ours = network_of("sora_det_visdrone", {"model.backbone.depth": 1, "model.neck.depth": 1})
    plain, losses = copy.deepcopy(ours), []
    for network, width in ((ours, 1), (plain, None)):
        monkeypatch.setattr(convolution, "_VECTOR_WIDTH", width)
        losses.append(total_loss(loss_of(network, noise())))
        losses[-1].backward()
    gradients = [torch.cat([each.grad.flatten() for each in network.parameters()]) for network in (ours, plain)]
    assert error(*losses) < 1e-4
    assert 0 < error(*gradients) < 5e-3
