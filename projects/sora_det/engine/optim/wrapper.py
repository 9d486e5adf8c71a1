"""The optimiser step: mixed precision on any device, summed accumulation, clipping, and a guard against divergence."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from mmengine.dist import get_world_size
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from sora_det.common.errors import UserError
from sora_det.engine.optim.ema import statistics
from sora_det.models.precision import fast_dtype

NOMINAL_BATCH = 64
"""The images per optimiser step for which the papers state their weight decay."""


class SummingOptimWrapper(OptimWrapper):
    """Sums gradients over iterations and processes, as the papers' trainers do; mmengine's wrapper averages them.

    All gradients are views of one flat tensor. Their addresses never change, as a CUDA graph needs, and clipping
    or clearing them is a single operation. The loop says through `due` when an iteration ends with a step.

    Args:
        images_per_step: what iterations accumulate to, over all processes.
        max_norm: the gradient's norm is clipped to this, unless it is None.
        precision: float32, bfloat16 or float16; by default the fastest that the device has.
        patience: how many steps in a row may be skipped as non-finite before the run is stopped.
        capture: whether forward, loss and backward replay as one CUDA graph; by default they do on a GPU.
        accumulative_counts: as in mmengine, a step takes the mean over so many iterations and over the processes.
            It replaces `images_per_step`.
        clip_grad, loss_scale: as in mmengine. `clip_grad` replaces `max_norm`.

    Attributes:
        accumulated: the iterations that the next step covers.
        steps, skipped: the steps taken, and those left out as not finite.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        images_per_step: int = NOMINAL_BATCH,
        max_norm: float | None = 10.0,
        precision: str | None = None,
        patience: int = 10,
        capture: bool | None = None,
        accumulative_counts: int | None = None,
        clip_grad: Mapping[str, Any] | None = None,
        loss_scale: str | float | Mapping[str, Any] = "dynamic",
    ) -> None:
        super().__init__(optimizer)
        if precision not in (None, "float32", "bfloat16", "float16"):
            raise UserError(f"optim_wrapper.precision is {precision!r}. Use float32, bfloat16 or float16.")
        self.base_param_settings = None
        self.images_per_step, self.accumulative_counts, self.patience = images_per_step, accumulative_counts, patience
        clipping = dict(clip_grad or {"max_norm": max_norm})
        self.max_norm, self.norm_type = clipping.pop("max_norm", None), float(clipping.pop("norm_type", 2))
        self.clip_value = clipping.pop("clip_value", None)
        if unknown := set(clipping) - {"type"}:
            raise ValueError(f"clip_grad takes max_norm and norm_type, or clip_value, and not {unknown.pop()}")
        self.due, self.accumulated = True, 1
        self.steps = self.skipped = self.failures = 0
        self.parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self.device = self.parameters[0].device
        self.capture = self.device.type == "cuda" if capture is None else capture
        self.dtype = getattr(torch, precision) if precision else fast_dtype(self.device)
        if isinstance(loss_scale, int | float):
            loss_scale = {"init_scale": loss_scale, "growth_interval": 2**31 - 1}
        scaling = {"init_scale": 2.0**7, **(loss_scale if isinstance(loss_scale, Mapping) else {})}
        self.scaler = torch.amp.GradScaler(self.device.type, **scaling, enabled=self.dtype == torch.float16)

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
        factor = get_world_size() if self.accumulative_counts is None else 1 / self.accumulated
        norm = torch.linalg.vector_norm(self.flat_gradient, self.norm_type, dtype=torch.float64) * factor
        clipping = 1 if self.max_norm is None else (self.max_norm / (norm + 1e-6)).clamp(max=1).float()
        self.flat_gradient.mul_(clipping * factor)
        if self.clip_value is not None:
            self.flat_gradient.clamp_(-self.clip_value, self.clip_value)
        if norm.isfinite():
            self.scaler.step(self.optimizer)
            self.steps, self.failures = self.steps + 1, 0
        else:
            self.skipped, self.failures = self.skipped + 1, self.failures + 1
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
        return {"state": state, "scaler": self.scaler.state_dict(), "steps": self.steps, "skipped": self.skipped}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what training has gathered. The settings stay the config's, so a run can resume more gently."""
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state_dict["state"]})
        if state_dict["scaler"]:
            self.scaler.load_state_dict(state_dict["scaler"])
        self.steps, self.skipped = state_dict["steps"], state_dict.get("skipped", 0)
