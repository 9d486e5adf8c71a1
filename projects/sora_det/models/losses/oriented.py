"""Task-aligned assignment and loss for oriented boxes.

Both compare a prediction with a label in the label's own frame, where the label is upright, and use only what is the
same for all descriptions of a box (see `sora_det.geometry.decoding`). For boxes at angle 0 they are the upright ones.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from sora_det.geometry.decoding import ANGLE_OUTPUTS, ANGLE_SCALE, encode_rows
from sora_det.models.heads.dfl import decode_boxes
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.ciou import ciou
from sora_det.models.losses.task_aligned import TaskAlignedLoss

_SHEAR_WEIGHT = 4.0
"""Against the cosine and sine, whose errors cost less overlap."""


class OrientedAssigner(PairListAssigner):
    """Gives a box only anchors that lie inside it, so that ships moored side by side do not share theirs."""

    def decode(self, box_logits: Tensor, anchors: Tensor) -> Tensor:
        return decode_moments(box_logits, anchors)

    def overlap(self, predicted: Tensor, boxes: Tensor) -> Tensor:
        return oriented_ciou(predicted, boxes)

    def inside(self, boxes: Tensor, anchors: Tensor, index: Tensor) -> Tensor:
        """A box narrower than two cells of the finest level is widened to that, as in `make_targets`."""
        offsets = anchors.index_select(0, index % len(anchors))[:, :2] - boxes[:, :2]
        along_and_across = torch.stack(_into_frame(offsets, boxes[:, 4].cos(), boxes[:, 4].sin()), 1)
        return (along_and_across.abs() < (boxes[:, 2:4] / 2).maximum(anchors[0, 2])).all(1)


class OrientedLoss(TaskAlignedLoss):
    """`TaskAlignedLoss` with `oriented_ciou`, and with distribution focal loss on the moment box.

    Args:
        angle_gain: of a fourth term, which regresses the angle outputs. It teaches a box that does not overlap yet,
            and a square its angle, up to quarter turns.
    """

    def __init__(
        self, box_gain: float = 7.5, class_gain: float = 0.5, dfl_gain: float = 1.5, angle_gain: float = 2.0
    ) -> None:
        super().__init__(box_gain, class_gain, dfl_gain)
        self.angle_gain = angle_gain

    def box_terms(
        self, box_logits: Tensor, anchors: Tensor, boxes: Tensor, weights: Tensor
    ) -> dict[str, tuple[Tensor, float]]:
        moment_boxes, wanted = encode_rows(boxes, torch)
        # Squared errors. With absolute ones, the many boxes that lie level would hold the few others at angle 0.
        errors = (box_logits[:, -ANGLE_OUTPUTS:] - wanted) * ANGLE_SCALE
        shear = F.huber_loss(errors[:, 0], torch.zeros_like(errors[:, 0]), reduction="none")
        angle = _SHEAR_WEIGHT * shear + errors[:, 1:].square().sum(1) / 2
        overlap = oriented_ciou(decode_moments(box_logits, anchors), boxes)
        return {
            "loss_box": (((1 - overlap) * weights).sum(), self.box_gain),
            "loss_dfl": (self.dfl(box_logits[:, :-ANGLE_OUTPUTS], anchors, moment_boxes, weights), self.dfl_gain),
            "loss_angle": ((angle * weights).sum(), self.angle_gain),
        }


def decode_moments(box_logits: Tensor, anchors: Tensor) -> Tensor:
    """float32 `(..., 5)`: the xyxy moment box, and the correlation between x and y, which takes no gradient."""
    correlation = (ANGLE_SCALE * box_logits[..., -ANGLE_OUTPUTS, None].detach().float()).tanh()
    return torch.cat([decode_boxes(box_logits[..., :-ANGLE_OUTPUTS], anchors), correlation], -1)


def oriented_ciou(moments: Tensor, boxes: Tensor) -> Tensor:
    """Close to the complete IoU of `(N, 5)` predictions from `decode_moments` and `(N, 5)` oriented boxes.

    In the label's frame the prediction has another moment box, which is compared as usual, and another correlation.
    A long box that is turned a little loses half of that correlation in IoU.
    """
    cos, sin = boxes[:, 4].cos(), boxes[:, 4].sin()
    centre = torch.stack(_into_frame((moments[:, :2] + moments[:, 2:4]) / 2 - boxes[:, :2], cos, sin), 1)
    width, height = (moments[:, 2:4] - moments[:, :2]).unbind(1)
    xx, yy, xy = width.square(), height.square(), moments[:, 4] * width * height
    along = xx * cos.square() + yy * sin.square() + 2 * xy * cos * sin
    across = xx * sin.square() + yy * cos.square() - 2 * xy * cos * sin
    sides = torch.stack([along, across], 1).clamp(min=1e-4).sqrt()
    correlation = ((yy - xx) * cos * sin + xy * (cos.square() - sin.square())) / (sides[:, 0] * sides[:, 1])
    label = boxes[:, 2:4] / 2
    complete = ciou(torch.cat([centre - sides / 2, centre + sides / 2], 1), torch.cat([-label, label], 1))
    return complete - complete.clamp(min=0) * correlation.abs().clamp(max=1) / 2


def _into_frame(offsets: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    x, y = offsets.unbind(1)
    return x * cos + y * sin, y * cos - x * sin
