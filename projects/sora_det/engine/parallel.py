"""Training in several processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.dist import all_reduce, is_distributed
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, nn

from sora_det.engine.optim.wrapper import SummingOptimWrapper


class AerialDDP(MMDistributedDataParallel):
    """DDP on GPUs or CPUs; mmengine's wrapper always names a GPU."""

    def __init__(self, module: nn.Module, device_ids: Sequence[int] | None = None) -> None:
        device = next(module.parameters()).device
        # Looking for unused parameters also keeps the buckets, and so the order of sums, the same after a resume.
        super().__init__(
            module=module,
            device_ids=[device] if device.type == "cuda" else None,
            broadcast_buffers=False,
            find_unused_parameters=True,
        )

    def train_step(self, data: Any, optim_wrapper: Any) -> dict[str, Tensor]:
        if not isinstance(optim_wrapper, SummingOptimWrapper):
            return super().train_step(data, optim_wrapper)
        return self.module.train_step(data, optim_wrapper, self)


def average_over_processes(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if is_distributed() and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        all_reduce(flat, "mean")
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def unwrap(model: nn.Module) -> Any:
    """The model inside a DDP wrapper, or the model itself."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
