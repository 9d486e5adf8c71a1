"""mmengine's `AmpOptimWrapper` refuses the CPU, although its own `autocast` serves it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import nn


class CpuAmpOptimWrapper(OptimWrapper):
    """Mixed precision in bfloat16, which needs no `loss_scale`."""

    def __init__(self, loss_scale: Any = "dynamic", dtype: Any = None, **arguments: Any) -> None:
        if dtype not in (None, "bfloat16", torch.bfloat16):
            raise ValueError(f"optim_wrapper.dtype is {dtype}; on a CPU, use bfloat16")
        super().__init__(**arguments)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield
