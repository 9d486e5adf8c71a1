import copy

import pytest
import torch
from torch import nn

from sora_det.engine.optim.groups import GroupingConstructor
from sora_det.engine.optim.muon import Muon, inner_kernels, orthogonalise
from sora_det.engine.optim.wrapper import SummingOptimWrapper


def model():
    torch.manual_seed(0)
    shapes = [(3, 8, 3), (8, 8, 3), (8, 8, 3), (8, 24, 1)]
    layers = [nn.Conv2d(*shape, bias=False) for shape in shapes]
    layers += [nn.Conv2d(24, 24, 3, groups=24, bias=False), nn.BatchNorm2d(24), nn.Conv2d(24, 5, 1)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def test_only_kernels_between_features_are_inner():
    network = model()
    assert inner_kernels(network) == {layer.weight for layer in network[1:4]}


@pytest.mark.parametrize("shape", [(3, 8, 40), (2, 40, 8)])
def test_singular_values_come_near_one_and_the_directions_stay(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 1e-6
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    rotated = u.mT @ orthogonalise(matrices) @ vh.mT
    values = rotated.diagonal(dim1=1, dim2=2)
    assert ((values > 0.65) & (values < 1.25)).all()
    torch.testing.assert_close(rotated, torch.diag_embed(values), rtol=0, atol=1e-3)
    assert not orthogonalise(torch.zeros(shape)).any()


def test_steps_match_pytorchs_muon_and_adamw():
    network = model()
    start = copy.deepcopy(network)
    ours = GroupingConstructor({"type": SummingOptimWrapper, "optimizer": {"type": Muon, "lr": 0.01}})(
        network
    ).optimizer
    inner = inner_kernels(network)
    twins = {p: (p.flatten(1) if p in inner else p).detach().clone().requires_grad_() for p in network.parameters()}
    outer = [{"params": [twin], "weight_decay": 0.05 * (p.ndim > 1)} for p, twin in twins.items() if p not in inner]
    theirs = (
        torch.optim.Muon([twins[p] for p in inner], 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(outer, 0.01),
    )
    for _ in range(4):
        for parameter, twin in twins.items():
            twin.grad = torch.randn(twin.shape)
            parameter.grad.copy_(twin.grad.reshape(parameter.shape))
        for optimizer in (ours, *theirs):
            optimizer.step()
    for (parameter, twin), before in zip(twins.items(), start.parameters(), strict=True):
        moved, expected = parameter - before, twin.reshape(before.shape) - before
        assert (moved - expected).norm() < (0.05 if parameter in inner else 1e-4) * expected.norm()


def test_wide_matrices_of_nearly_low_rank_get_the_plain_iterations_result():
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(4, 32, 288), full_matrices=False)
    matrices = u * torch.logspace(0, -6, 32) @ vh
    expected = orthogonalise(matrices.double())
    assert (orthogonalise(matrices) - expected).norm() < 1e-4 * expected.norm()
