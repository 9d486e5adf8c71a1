"""The interface that training, prediction and export use of any detector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sora_det.models.heads.decode import Candidates
from sora_det.models.losses.targets import GroundTruth


class Network(nn.Module, ABC):
    """Images are `(B, 3, H, W)`, RGB from 0 to 255, best as uint8 with the channels last; 32 divides H and W."""

    static = False
    """True if no shape depends on a value and `make_targets` gives a list of `Targets`: a CUDA graph can hold it."""

    @abstractmethod
    def make_targets(self, ground_truths: Sequence[GroundTruth], shape: Sequence[int]) -> Sequence[Any]:
        """The host's share of the loss: a list of things with `.to(device)`, for images of this height and width."""

    @abstractmethod
    def loss(self, images: Tensor, targets: Sequence[Any]) -> dict[str, Tensor]:
        """Scalars to log. Those with "loss" in their name add up to the loss, which is a sum over the images."""

    @abstractmethod
    def candidates(self, images: Tensor, limit: int) -> Candidates:
        """Each image's best detections before NMS, `limit` at most. Padding, if any, has score 0."""

    def class_layers(self, other: Mapping[str, Tensor]) -> list[str]:
        """The modules that cannot be taken from `other`, the state of this architecture for other classes."""
        return []

    def normalise(self, images: Tensor) -> Tensor:
        """RGB from 0 to 1, in the weights' precision."""
        dtype = next(self.parameters()).dtype
        return (images.to(torch.promote_types(dtype, torch.float32)) / 255).to(dtype)


def total_loss(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([value for name, value in terms.items() if "loss" in name]).sum()
