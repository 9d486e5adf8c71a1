"""A whole detector: what training, prediction and export ask of one, and our one-stage kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sora_det.models.assigner import PairListAssigner
from sora_det.models.decode import Candidates, top_candidates
from sora_det.models.head import DFLHead, Predictions
from sora_det.models.loss import TaskAlignedLoss, unassigned_share
from sora_det.models.targets import Targets, Truth, make_targets


class Network(nn.Module, ABC):
    """Images are `(B, 3, H, W)`, RGB from 0 to 255, best as uint8 with the channels last; 32 divides H and W."""

    static = False
    """True if no shape depends on a value and `make_targets` gives a list of `Targets`: a CUDA graph can hold it."""

    @abstractmethod
    def make_targets(self, truths: Sequence[Truth], shape: Sequence[int]) -> Sequence[Any]:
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


class OneStageNetwork(Network):
    """Backbone, neck and head, with an optional side branch and head that only training runs."""

    static = True

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: DFLHead,
        assigner: PairListAssigner,
        criterion: TaskAlignedLoss,
        auxiliary: nn.Module | None = None,
        auxiliary_head: DFLHead | None = None,
        auxiliary_weight: float = 0.25,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head
        self.assigner, self.criterion = assigner, criterion
        self.auxiliary, self.auxiliary_head, self.auxiliary_weight = auxiliary, auxiliary_head, auxiliary_weight

    def forward(self, images: Tensor) -> Predictions:
        return self.head(self.neck(self.backbone(self.normalise(images))))

    def candidates(self, images: Tensor, limit: int) -> Candidates:
        return top_candidates(self(images), limit)

    def make_targets(self, truths: Sequence[Truth], shape: Sequence[int]) -> list[Targets]:
        return [make_targets(truths, shape, head.strides) for head in (self.head, self.auxiliary_head) if head]

    def loss(self, images: Tensor, targets: Sequence[Targets]) -> dict[str, Tensor]:
        images = self.normalise(images)
        features = self.backbone(images)
        terms = head_loss(self.head(self.neck(features)), targets[0], self.assigner, self.criterion)
        if self.auxiliary and self.auxiliary_head:
            side = head_loss(
                self.auxiliary_head(self.auxiliary(images, features)), targets[1], self.assigner, self.criterion
            )
            terms["loss_aux"] = self.auxiliary_weight * total_loss(side)
        return terms

    def class_layers(self, other: Mapping[str, Tensor]) -> list[str]:
        """Each level's last convolution; with very many classes the branch is wider, and then all of it."""
        layers = []
        for name, head in self.named_children():
            if isinstance(head, DFLHead):
                width = other.get(f"{name}.cls.0.0.bn.weight")
                last = "" if width is not None and len(width) != head.class_width else ".2"
                layers += [f"{name}.cls.{level}{last}" for level in range(len(head.strides))]
        return layers

    def drop_training_parts(self) -> None:
        self.auxiliary = self.auxiliary_head = None


def head_loss(
    predictions: Predictions, targets: Targets, assigner: PairListAssigner, criterion: TaskAlignedLoss
) -> dict[str, Tensor]:
    """One head's loss terms, and the share of boxes left `unassigned`."""
    with torch.autocast(predictions.anchors.device.type, enabled=False):
        assignment = assigner(predictions, targets)
        return {**criterion(predictions, targets, assignment), "unassigned": unassigned_share(targets, assignment)}


def total_loss(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([value for name, value in terms.items() if "loss" in name]).sum()
