import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from helpers.zoo_cases import NARROW_BASELINES, spec_of
from sora_det.models.build import build_network
from sora_det.models.fusion import fuse
from sora_det.models.size import _Counter, measure


def pytorchs_count(work):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        result = work()
    return counter.get_total_flops(), result


@pytest.mark.parametrize("config", ["sora_det_visdrone", "yolov9_th_s_visdrone", "cascade_rcnn_visdrone"])
def test_gflops_are_those_of_pytorchs_counter(config):
    torch.manual_seed(0)
    network = build_network(spec_of(config, NARROW_BASELINES.get(config, {})).architecture, 10)
    fused = fuse(network)
    flops, _ = pytorchs_count(lambda: fused.candidates(torch.zeros(1, 3, 160, 160, dtype=torch.uint8), 1))
    assert measure(network, 160)["gflops"] == round(flops / 1e9, 2) > 0


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Conv2d(6, 4, (3, 5), (2, 1), (0, 3), (2, 1), groups=2), [(2, 6, 17, 9)]),
        (nn.Conv2d(3, 4, 3, padding="same", dilation=2), [(1, 3, 8, 8)]),
        (nn.ConvTranspose2d(6, 4, 3, 2, groups=2), [(1, 6, 5, 7)]),
        (nn.Conv1d(2, 3, 3), [(1, 2, 9)]),
        (nn.Linear(5, 7, bias=False), [(2, 3, 5)]),
        (nn.MultiheadAttention(8, 2), [(3, 2, 8), (5, 2, 8), (5, 2, 8)]),
        (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 4), (2, 5, 4)]),
        (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)]),
    ],
)
def test_the_layers_of_anyones_parts_are_counted(layer, shapes):
    inputs = list(map(torch.zeros, shapes))
    flops, expected = pytorchs_count(lambda: layer(*inputs))
    with torch.no_grad(), _Counter(shapes_only=True) as counter:
        found = layer(*inputs)
    assert 2 * counter.multiply_adds == flops > 0
    assert (len(found), found[0].shape) == (len(expected), expected[0].shape)


def test_measuring_does_not_import_the_compiler():
    code = "import sys, sora_det.workflows.info as info; info.describe(); sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
