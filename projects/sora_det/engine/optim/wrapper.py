"""The optimiser step: mixed precision on any device, summed accumulation, clipping, and a guard against divergence."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from inspect import signature
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS, OPTIMIZERS
from torch import Tensor, nn

from sora_det.common.errors import UserError
from sora_det.engine.optim.ema import statistics
from sora_det.engine.optim.muon import INNER, Muon, inner_kernels
from sora_det.models.precision import fast_dtype

NOMINAL_BATCH = 64
"""The images per optimiser step for which the papers state their weight decay."""

logger = logging.getLogger("sora_det")


class GroupingConstructor:
    """Builds the wrapper around three groups: weights, which decay; norm weights; and biases. `Muon` gets a fourth.

    mmengine's own constructor makes a group per tensor for this, which defeats the fused optimisers.
    """

    def __init__(self, optim_wrapper_cfg: Mapping[str, Any], paramwise_cfg: Mapping[str, Any] | None = None) -> None:
        if paramwise_cfg:
            raise ValueError("GroupingConstructor takes no paramwise_cfg")
        self.config = dict(optim_wrapper_cfg)

    def __call__(self, model: nn.Module) -> OptimWrapper:
        try:
            optimizer = _build_optimizer(model, **self.config["optimizer"])
            return OPTIM_WRAPPERS.build({**self.config, "optimizer": optimizer})
        except (TypeError, ValueError) as error:
            raise UserError(f"optim_wrapper cannot be built ({error}). Correct the config or its options.") from error


def _build_optimizer(model: nn.Module, type: Any, **arguments: Any) -> torch.optim.Optimizer:
    kind = OPTIMIZERS.get(type) if isinstance(type, str) else type
    if kind is None:
        raise ValueError(f"there is no optimiser {type!r}")
    if "fused" in signature(kind).parameters:
        arguments.setdefault("fused", True)
    groups: dict[str, list[Tensor]] = {"weights": [], "norms": [], "biases": [], INNER: []}
    inner = inner_kernels(model) if kind is Muon else set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            role = "weights" if parameter.ndim > 1 else "biases" if name.endswith("bias") else "norms"
            groups[INNER if parameter in inner else role].append(parameter)
    settings = {role: {} if role == "weights" else {"weight_decay": 0.0} for role in groups}
    return kind(
        [{"params": groups[role], "role": role, **settings[role]} for role in groups if groups[role]], **arguments
    )


class SummingOptimWrapper(OptimWrapper):
    """Sums gradients over iterations and processes, as the papers' trainers do; mmengine's wrapper averages them.

    All gradients are views of one flat tensor. Their addresses never change, as a CUDA graph needs, and clipping
    or clearing them is a single operation. The loop says through `due` when an iteration ends with a step.

    Args:
        images_per_step: what iterations accumulate to, over all processes.
        max_norm: the gradient's norm is clipped to this.
        precision: float32, bfloat16 or float16; by default the fastest that the device has.
        patience: how many steps in a row may be skipped as non-finite before the run is stopped.
        capture: whether forward, loss and backward replay as one CUDA graph; by default they do on a GPU.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        images_per_step: int = NOMINAL_BATCH,
        max_norm: float = 10.0,
        precision: str | None = None,
        patience: int = 10,
        capture: bool | None = None,
    ) -> None:
        super().__init__(optimizer)
        if precision not in (None, "float32", "bfloat16", "float16"):
            raise UserError(f"optim_wrapper.precision is {precision!r}. Use float32, bfloat16 or float16.")
        self.base_param_settings = None
        self.images_per_step, self.max_norm, self.patience = images_per_step, max_norm, patience
        self.due = True
        self.steps = self.failures = 0
        self.parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self.device = self.parameters[0].device
        self.capture = self.device.type == "cuda" if capture is None else capture
        self.dtype = getattr(torch, precision) if precision else fast_dtype(self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, 2.0**7, enabled=self.dtype == torch.float16)

        # Starting each view on a multiple of 16 lets the fused kernels use wide loads.
        lengths = [parameter.numel() + -parameter.numel() % 16 for parameter in self.parameters]
        self.flat_gradient = torch.zeros(sum(lengths), device=self.device)
        self.gradients = [
            part.as_strided(parameter.shape, parameter.stride())
            for parameter, part in zip(self.parameters, self.flat_gradient.split(lengths), strict=True)
        ]
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        """The Runner calls this once, before training."""
        self._statistics = statistics(model)
        self._good_statistics = [tensor.clone() for tensor in self._statistics]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update_params(self, loss: Tensor) -> None:
        self.backward(loss)
        if self.due:
            self.step()

    def step(self) -> None:
        """Apply and clear the gradient, which is the mean over processes. This alone waits for the device."""
        self.scaler.unscale_(self.optimizer)
        norm = torch.linalg.vector_norm(self.flat_gradient, dtype=torch.float64) * get_world_size()
        self.flat_gradient.mul_((self.max_norm / (norm + 1e-6)).clamp(max=1).float() * get_world_size())
        if norm.isfinite():
            self.scaler.step(self.optimizer)
            self.steps, self.failures = self.steps + 1, 0
        else:
            self.failures += 1
            logger.log(logging.DEBUG if self.scaler.is_enabled() else logging.WARNING, "Skipped a non-finite step.")
        self.scaler.update()
        self.zero_grad()
        self._guard_statistics()
        if self.failures >= self.patience:
            raise self.diverged()

    def zero_grad(self) -> None:
        self.flat_gradient.zero_()

    @property
    def healthy(self) -> bool:
        """Whether the latest step was finite. One overflow is how a float16 scale finds its level."""
        return self.failures <= self.scaler.is_enabled()

    def diverged(self) -> UserError:
        return UserError(
            f"The loss or its gradient was not finite for {self.failures} steps in a row, so training stopped. The "
            "last good checkpoint is kept. Lower optim_wrapper.optimizer.lr, or set optim_wrapper.precision=float32."
        )

    def _guard_statistics(self) -> None:
        """A forward pass that overflows has already spoilt the running statistics: take them back."""
        if self._statistics:
            if torch.cat([tensor.flatten() for tensor in self._statistics]).isfinite().all():
                torch._foreach_copy_(self._good_statistics, self._statistics)
            else:
                torch._foreach_copy_(self._statistics, self._good_statistics)

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()["state"]
        return {"state": state, "scaler": self.scaler.state_dict(), "steps": self.steps}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what training has gathered. The settings stay the config's, so a run can resume more gently."""
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state_dict["state"]})
        if state_dict["scaler"]:
            self.scaler.load_state_dict(state_dict["scaler"])
        self.steps = state_dict["steps"]
