"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sora_det.models.attention import AdaptiveSimAM, TransformerBlock
from sora_det.models.blocks import ELAN, HGBlock, PRepConvBlock
from sora_det.models.layers import AConv, ADown

_BLOCKS = (ELAN, HGBlock, PRepConvBlock, TransformerBlock, AdaptiveSimAM, AConv, ADown)


def recompute_blocks(network: nn.Module) -> None:
    """Trade time for memory in training. The gradients, the running statistics and the weights' names are the same."""
    blocks = [module for module in network.modules() if isinstance(module, _BLOCKS)]
    if not blocks:
        raise ValueError("with_cp works on the blocks of SORA-DET and YOLOv9; for a ResNet, set backbone.with_cp")
    for block in blocks:
        block.forward = partial(_forward, block)  # type: ignore[method-assign]


def _forward(block: nn.Module, x: Tensor) -> Tensor:
    run = partial(type(block).forward, block)
    if not (block.training and torch.is_grad_enabled()):
        return run(x)
    # The blocks draw no random numbers, and a CUDA graph could not save the generator's state.
    return checkpoint(
        run,
        x,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _spare_statistics(block)),
    )


@contextmanager
def _spare_statistics(block: nn.Module) -> Iterator[None]:
    """The second run updates copies of the running statistics, so that a batch counts once."""
    buffers = [(module, *entry) for module in block.modules() for entry in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
