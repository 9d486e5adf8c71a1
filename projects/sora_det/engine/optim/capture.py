"""Forward, loss and backward as one CUDA graph.

These networks are hundreds of small kernels, so launching them one by one leaves a GPU mostly idle. A graph
needs fixed addresses and shapes: targets are padded to a capacity, and a batch that exceeds it is recorded
again with more room. No batch is ever cut. A graph that cannot be captured, or that gives another loss or gradient
than an eager pass, is not used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.inference.runtimes.cuda_graphs import capture, checked_graph
from sora_det.models.detectors.network import Network, total_loss
from sora_det.models.losses.targets import MAX_PAIRS, Targets

Terms = dict[str, Tensor]


class CapturedPass:
    """Adds a batch's gradient to the wrapper's, and returns its loss terms."""

    def __init__(self, network: Network, wrapper: SummingOptimWrapper) -> None:
        self._loss, self._wrapper = _Loss(network), wrapper
        self._names = {parameter: name for name, parameter in self._loss.named_parameters()}
        self._replay: Callable[[], Terms] | None = None
        self._images = torch.empty(0)
        self._targets: list[Targets] = []
        self.boxes = self.pairs = self.recordings = 0
        self.gave_up = False

    def __call__(self, images: Tensor, targets: Sequence[Targets]) -> Terms:
        device = self._wrapper.device
        if self.gave_up or any(len(each.chunks) > 1 for each in targets):
            # Several chunks are more pairs than a graph holds. It goes first, so that its memory is free for them.
            self._replay = None
            return self._run(images.to(device, non_blocking=True), [each.to(device) for each in targets])

        boxes, pairs = len(targets[0].boxes), max(each.chunks[0].pairs for each in targets)
        if boxes > self.boxes or pairs > self.pairs or images.shape != self._images.shape:
            self._replay = None
            self.boxes = max(self.boxes, _room(boxes))
            self.pairs = max(self.pairs, min(_room(pairs), MAX_PAIRS), pairs)
        padded = [each.padded(self.boxes, self.pairs) for each in targets]
        if self._replay is None:
            self._images, self._targets = images.to(device, copy=True), [each.to(device) for each in padded]
            self._replay = self._record()
            if self._replay is None:
                self.gave_up = True
                return self._run(self._images, self._targets)
        self._images.copy_(images, non_blocking=True)
        for slots, values in zip(self._targets, padded, strict=True):
            for slot, value in zip(slots.tensors, values.tensors, strict=True):
                slot.copy_(value.pin_memory() if slot.is_cuda else value, non_blocking=True)
        return self._replay()

    def _record(self) -> Callable[[], Terms] | None:
        self.recordings += 1
        work = partial(self._run, self._images, self._targets)

        def record_on_trial() -> Callable[[], Terms]:
            with self._trial():
                return record(work, self._wrapper.device)

        return checked_graph("Training", work, record_on_trial, self._observe)

    def _observe(self, run: Callable[[], Terms]) -> list[Tensor]:
        """The loss and the gradient of this batch alone."""
        with self._trial():
            self._wrapper.flat_gradient.zero_()
            return [total_loss(run()), self._wrapper.flat_gradient.clone()]

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """Puts the gradient, the running statistics and the random generators back afterwards."""
        device, state = self._wrapper.device, [self._wrapper.flat_gradient, *self._loss.buffers()]
        saved = [tensor.clone() for tensor in state]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            for tensor, before in zip(state, saved, strict=True):
                tensor.copy_(before)

    def _run(self, images: Tensor, targets: Sequence[Targets]) -> Terms:
        wrapper = self._wrapper
        # Aliases share the weights' memory but not their autograd nodes, which DDP has tied to another stream.
        aliases = {self._names[p]: p.detach().requires_grad_() for p in wrapper.parameters}  # type: ignore[index]
        with wrapper.autocast():
            terms = functional_call(self._loss, aliases, (images, targets))
        loss = wrapper.scaler.scale(total_loss(terms))
        torch._foreach_add_(
            wrapper.gradients, torch.autograd.grad(loss, list(aliases.values()), materialize_grads=True)
        )
        return {name: value.detach() for name, value in terms.items()}


def record(work: Callable[[], Terms], device: torch.device) -> Callable[[], Terms]:
    """Rehearse `work`, so that cuDNN has chosen its kernels, and capture it. Without a GPU, replaying is calling it."""
    if device.type != "cuda":
        work()
        return work
    torch.cuda.empty_cache()
    return capture(work, device)


def _room(count: int) -> int:
    """A power of two with at least half as much again to spare, so that recording again is rare."""
    return 1 << (3 * count // 2).bit_length()


class _Loss(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, targets: Sequence[Any]) -> Terms:
        return self.network.loss(images, targets)
