"""The one-stage detector: SORA-DET and the YOLO models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sora_det.geometry.oriented import from_xyxy
from sora_det.models.detectors.network import Network, total_loss
from sora_det.models.heads.decode import Candidates, top_candidates
from sora_det.models.heads.dfl import DFLHead, Predictions
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.targets import GroundTruth, Targets, make_targets
from sora_det.models.losses.task_aligned import TaskAlignedLoss, unassigned_share


class OneStageNetwork(Network):
    """Backbone, neck and head, with an optional side branch and head that only training runs."""

    kind = "one_stage"
    fixed_shapes = capturable = half_precision = True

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
        self.assigner, self.criterion, self.geometry = assigner, criterion, head.geometry
        self.auxiliary, self.auxiliary_head, self.auxiliary_weight = auxiliary, auxiliary_head, auxiliary_weight

    def forward(self, images: Tensor) -> Predictions:
        return self.head(self.neck(self.backbone(self.normalise(images))))

    def candidates(self, images: Tensor, limit: int) -> Candidates:
        return top_candidates(self(images), limit)

    def make_targets(self, ground_truths: Sequence[GroundTruth], shape: Sequence[int]) -> list[Targets]:
        return [head_targets(head, ground_truths, shape) for head in (self.head, self.auxiliary_head) if head]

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


def head_targets(head: DFLHead, ground_truths: Sequence[GroundTruth], shape: Sequence[int]) -> Targets:
    """An oriented head takes xyxy boxes as lying at angle 0."""
    if head.geometry == "oriented":
        ground_truths = [
            each._replace(boxes=from_xyxy(each.boxes)) if each.boxes.shape[1] == 4 else each for each in ground_truths
        ]
    return make_targets(ground_truths, shape, head.strides)


def head_loss(
    predictions: Predictions, targets: Targets, assigner: PairListAssigner, criterion: TaskAlignedLoss
) -> dict[str, Tensor]:
    """One head's loss terms, and the share of boxes left `unassigned`."""
    with torch.autocast(predictions.anchors.device.type, enabled=False):
        assignment = assigner(predictions, targets)
        return {**criterion(predictions, targets, assignment), "unassigned": unassigned_share(targets, assignment)}
