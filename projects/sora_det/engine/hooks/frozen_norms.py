"""Fine-tuning with the batch-norm statistics that the weights came with."""

from __future__ import annotations

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn


class FrozenNormHook(Hook):
    """Keeps every batch norm in eval mode. The crops of a few images would give it far worse statistics."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx == 0:  # each epoch begins by setting the model to train
            for module in runner.model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
