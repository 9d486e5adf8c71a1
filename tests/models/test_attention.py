import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sora_det.models.attention import AdaptiveSimAM, SimAM, TransformerBlock
from sora_det.models.blocks import GCHG


def plain_encoder(encoder):
    """PyTorch's own pre-norm layer with the same weights."""
    width = encoder.project.in_features
    layer = nn.TransformerEncoderLayer(width, width // 32, 4 * width, 0.0, "gelu", norm_first=True).double()
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = encoder.qkv.weight, encoder.qkv.bias
    layer.self_attn.out_proj, layer.norm1 = encoder.project, encoder.attention_norm
    layer.norm2, layer.linear1, _, layer.linear2 = encoder.mlp
    return layer


@pytest.mark.parametrize(
    ("window", "height", "width"), [(4, 8, 12), (4, 9, 8), (4, 4, 7), (8, 11, 19), (8, 3, 2), (8, 1, 1), (None, 5, 7)]
)
def test_attention_equals_a_plain_layer_on_each_window_without_padding(window, height, width):
    torch.manual_seed(0)
    block = TransformerBlock(6, 120, window).double().eval()
    x = torch.randn(2, 6, height, width, dtype=torch.float64, requires_grad=True)
    layer, side = plain_encoder(block.encoder), window or max(height, width)

    worked, kept = block.enter(x).chunk(2, 1)
    worked, mixed = worked + block.position(worked), torch.zeros_like(worked)
    for top in range(0, height, side):
        for left in range(0, width, side):
            place = ..., slice(top, top + side), slice(left, left + side)
            mixed[place] = layer(worked[place].flatten(2).permute(2, 0, 1)).permute(1, 2, 0).view_as(worked[place])
    expected, found = block.leave(torch.cat([mixed, kept], 1)), block(x)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))


@pytest.mark.parametrize("window", [8, None])
def test_what_attention_keeps_for_the_backward_pass_is_linear_in_the_pixels(window):
    def kept(side):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda _: None):
            TransformerBlock(8, 64, window)(torch.randn(1, 8, side, side))
        return sum(sizes)

    assert kept(60) < 4.1 * kept(30)


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (1, 2, 1, 1)])
def test_simam_follows_its_formula(shape):
    x = np.random.default_rng(0).normal(1, 2, shape)
    expected = np.empty_like(x)
    for index in np.ndindex(shape[:2]):
        values = x[index]
        variance = values.var(ddof=1) if values.size > 1 else 0
        # Yang et al. (2021), equation 5: the least energy of a neuron.
        energy = 4 * (variance + 1e-4) / ((values - values.mean()) ** 2 + 2 * variance + 2e-4)
        expected[index] = values / (1 + np.exp(-1 / energy))
    np.testing.assert_allclose(SimAM()(torch.from_numpy(x)), expected, rtol=1e-12)


def test_simam_does_not_overflow_in_half_precision():
    x = torch.randn(1, 2, 64, 64, generator=torch.Generator().manual_seed(0)) * 30
    torch.testing.assert_close(SimAM()(x.half()).float(), SimAM()(x), rtol=5e-3, atol=1e-3)


def test_adaptive_simam_adds_to_its_input():
    block, x = AdaptiveSimAM(4).eval(), torch.randn(1, 4, 5, 5)
    block.mix.conv.weight.data = torch.eye(4)[..., None, None]
    torch.testing.assert_close(block(x), x + nn.functional.silu(SimAM()(x) / 1.001**0.5))


def test_gchg_shuffles_as_pytorch_does():
    block, x = GCHG(6, 16, 4).eval(), torch.randn(2, 6, 5, 7)
    torch.testing.assert_close(block(x), block.leave(torch.cat([nn.ChannelShuffle(2)(block.squeezed(x)), x], 1)))


def test_simams_operators_stay_within_float16():
    """TensorRT and OpenVINO may run a whole exported graph in it, whatever the casts say."""
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if torch.is_tensor(result := function(*args, **kwargs or {})):
                largest.append(result.abs().max().item())
            return result

    maps = 3 * torch.randn(1, 1, 384, 384)
    with Watch():
        SimAM()(maps)
    assert max(largest) < 65_504
