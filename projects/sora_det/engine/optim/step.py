"""One training iteration on the fast path."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from mmengine.dist import all_reduce
from torch import Tensor

from sora_det.common.allocator import keep_freed_memory
from sora_det.engine.data import Batch
from sora_det.engine.optim.capture import CapturedPass
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.models.detectors.network import Network, total_loss


class TrainingStep:
    """Forward, loss and backward, then the optimiser's step if one is due. Nothing is read back in between."""

    def __init__(self, network: Network, wrapper: SummingOptimWrapper) -> None:
        if not isinstance(wrapper, SummingOptimWrapper):
            raise TypeError("AerialTrainingSet's batches need optim_wrapper.type=SummingOptimWrapper")
        self.network, self.wrapper = network, wrapper
        if wrapper.device.type == "cpu":
            keep_freed_memory()
        self.captured = CapturedPass(network, wrapper) if network.capturable and wrapper.capture else None

    def __call__(self, batch: Batch, parallel: Any = None) -> dict[str, Tensor]:
        """The loss terms, which stay on the device and hold only until the next call."""
        wrapper = self.wrapper
        targets = self.network.make_targets(batch.ground_truths, batch.images.shape[2:])
        if self.captured is not None:
            terms = self.captured(batch.images, targets)
            if parallel is not None and wrapper.due:  # DDP cannot see into a graph
                all_reduce(wrapper.flat_gradient, "mean")
        else:
            images = batch.images.to(wrapper.device, non_blocking=True)
            targets = [each.to(wrapper.device) for each in targets]
            with parallel.no_sync() if parallel is not None and not wrapper.due else nullcontext():
                with wrapper.autocast():
                    terms = self.network.loss(images, targets) if parallel is None else parallel(images, targets, "raw")
                wrapper.backward(total_loss(terms))
        if wrapper.due:
            wrapper.step()
        return {name: value.detach() for name, value in terms.items()}
