"""Muon (Jordan et al., 2024) for the inner convolutions, and AdamW for the rest.

PyTorch's Muon takes matrices only, one at a time. Ours takes kernels, and treats all of one shape at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from sora_det.models.precision import fast_dtype

INNER = "inner"
"""The `role` of the parameter group that Muon updates."""

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
_READERS = ("backbone", "stages", "second")  # modules whose first convolution reads the image


def inner_kernels(model: nn.Module) -> set[Tensor]:
    """Those that map features to features: not the one that reads the image, the outputs, or nearly depthwise ones."""
    parts = [each for name, each in model.named_modules() if name.rpartition(".")[2] in _READERS]
    stems = {next(_convolutions(part), None) for part in (model, *parts)}
    inner = (each for each in _convolutions(model) if each not in stems and each.bias is None)
    return {each.weight for each in inner if each.weight.shape[1] > 3}


def _convolutions(module: nn.Module) -> Iterator[nn.Conv2d]:
    return (each for each in module.modules() if isinstance(each, nn.Conv2d))


class Muon(torch.optim.AdamW):
    """AdamW, except that the group of role "inner" steps along its orthogonalised Nesterov momentum.

    That step is scaled to the size of AdamW's, so one learning rate serves both.
    """

    def __init__(
        self,
        params: Sequence[dict[str, Any]],
        lr: float = 0.002,
        weight_decay: float = 0.05,
        inner_decay: float = 0.1,
        inner_momentum: float = 0.95,
    ) -> None:
        inner = {"weight_decay": inner_decay, "inner_momentum": inner_momentum}
        groups = [{**group, **inner} if group.get("role") == INNER else group for group in params]
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if group.get("role") != INNER]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("role") == INNER:
                self._step_inner(group)

    def _step_inner(self, group: dict[str, Any]) -> None:
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        for kernel in kernels:
            if not self.state[kernel]:  # AdamW expects a step count in every state that it loads
                self.state[kernel] = {"momentum": torch.zeros_like(kernel), "step": torch.zeros(())}
        gradients, momenta = [each.grad for each in kernels], [self.state[each]["momentum"] for each in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - group["inner_momentum"])
        directions = torch._foreach_lerp(gradients, momenta, group["inner_momentum"])
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])

        by_shape = defaultdict(list)
        for kernel, direction in zip(kernels, directions, strict=True):
            by_shape[kernel.shape].append((kernel, direction.permute(0, 2, 3, 1)))  # as they lie in memory
        for pairs in by_shape.values():
            stacked = torch.stack([direction for _, direction in pairs])
            matrices = orthogonalise(stacked.flatten(2).to(_working_dtype(stacked.device)))
            steps = matrices.float().reshape(stacked.shape).permute(0, 1, 4, 2, 3).unbind()
            scale = 0.2 * max(matrices.shape[1:]) ** 0.5
            torch._foreach_add_([kernel for kernel, _ in pairs], steps, alpha=-group["lr"] * scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `(N, rows, columns)` near to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if x.dtype == torch.float32 and x.shape[2] >= 3 * x.shape[1]:
        return _iterate_on_gram(_iterate_on_gram(x, _ROUNDS // 2), _ROUNDS - _ROUNDS // 2)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor, rounds: int) -> Tensor:
    """The same rounds for a wide matrix, at less cost: each multiplies it by a polynomial of its small Gram matrix.

    Rounding errors grow twelvefold with each round, so this is for float32 and a few rounds at a time.
    """
    a, b, c = _QUINTIC
    gram = x @ x.mT
    factors: list[Tensor] = []
    for _ in range(rounds):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, factors) @ x


def _working_dtype(device: torch.device) -> torch.dtype:
    """Gradients are too small for float16."""
    return torch.bfloat16 if fast_dtype(device) == torch.bfloat16 else torch.float32
