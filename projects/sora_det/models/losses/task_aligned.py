"""YOLOv9's loss: binary cross-entropy on classes, CIoU on boxes, and distribution focal loss on their sides."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.heads.dfl import BINS, Predictions, decode_boxes
from sora_det.models.losses.assigner import Assignment
from sora_det.models.losses.ciou import ciou
from sora_det.models.losses.targets import Targets


class TaskAlignedLoss(nn.Module):
    """The three terms, in float32, each times its gain and the batch size. No dense target is ever built."""

    def __init__(self, box_gain: float = 7.5, class_gain: float = 0.5, dfl_gain: float = 1.5) -> None:
        super().__init__()
        self.box_gain, self.class_gain, self.dfl_gain = box_gain, class_gain, dfl_gain

    def forward(self, predictions: Predictions, targets: Targets, assignment: Assignment) -> dict[str, Tensor]:
        batch, per_image, classes = predictions.class_logits.shape
        topk = assignment.anchors.shape[1]
        index, weights = assignment.anchors.flatten(), assignment.weights.flatten()
        labels = targets.labels[:, None].expand(-1, topk).flatten()
        boxes = targets.boxes[:, None].expand(-1, topk, -1).flatten(0, 1)

        # Cross-entropy is softplus(logit) - logit * target, and the target is 0 except at the positives.
        class_logits = predictions.class_logits.flatten(0, 1).float()
        counted = targets.background | (weights.new_zeros(batch * per_image).scatter_add_(0, index, weights) > 0)
        positives = class_logits.flatten().index_select(0, index * classes + labels)
        counted = (counted.view(batch, per_image, 1) & targets.known[:, None]).flatten(0, 1)
        class_loss = (F.softplus(class_logits) * counted).sum() - (positives * weights).sum()

        box_logits = predictions.box_logits.flatten(0, 1).index_select(0, index).float()
        anchors = predictions.anchors.index_select(0, index % per_image)
        terms = self.box_terms(box_logits, anchors, boxes, weights)
        terms = {"loss_box": terms.pop("loss_box"), "loss_cls": (class_loss, self.class_gain), **terms}
        scale = batch / weights.sum().clamp(min=1)
        return {name: total * scale * gain for name, (total, gain) in terms.items()}

    def box_terms(
        self, box_logits: Tensor, anchors: Tensor, boxes: Tensor, weights: Tensor
    ) -> dict[str, tuple[Tensor, float]]:
        """Each term's weighted sum over the positives, and its gain."""
        return {
            "loss_box": (((1 - ciou(decode_boxes(box_logits, anchors), boxes)) * weights).sum(), self.box_gain),
            "loss_dfl": (self.dfl(box_logits, anchors, boxes, weights), self.dfl_gain),
        }

    @staticmethod
    def dfl(box_logits: Tensor, anchors: Tensor, boxes: Tensor, weights: Tensor) -> Tensor:
        """Distribution focal loss: each side's target is shared between its two nearest bins, by nearness."""
        sides = torch.cat([anchors[:, :2] - boxes[:, :2], boxes[:, 2:] - anchors[:, :2]], 1) / anchors[:, 2:]
        bins = torch.arange(BINS, device=sides.device)
        shares = (1 - (sides.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
        return -((box_logits.unflatten(1, (4, BINS)).log_softmax(2) * shares).sum((1, 2)) * weights).sum() / 4


def unassigned_share(targets: Targets, assignment: Assignment) -> Tensor:
    """The fraction of the boxes that have no positive anchor."""
    boxes = targets.boxes
    real = (boxes[:, 2:4] > (boxes[:, :2] if boxes.shape[1] == 4 else 0)).all(1)
    return (real & (assignment.weights.sum(1) == 0)).sum() / real.sum().clamp(min=1)
