"""MMDetection's MaxIoUAssigner compares every box with every anchor at once: gigabytes on a crowded image.

It also drops the labelled objects that lie inside an ignored region, and ignores nothing in an image without objects.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from mmdet.models.task_modules import AssignResult, BaseAssigner
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from torch import Tensor

MAX_PAIRS = 1 << 22
"""How many (box, anchor) pairs are held at once. This bounds the memory."""


@TASK_UTILS.register_module()
class ChunkedMaxIoUAssigner(BaseAssigner):
    """MaxIoUAssigner's result, a band of boxes at a time. The arguments mean the same.

    Args:
        ignore_iof_thr: an anchor with more than this share of its area in one ignored region is not background.
    """

    def __init__(
        self,
        pos_iou_thr: float,
        neg_iou_thr: float,
        min_pos_iou: float = 0.0,
        match_low_quality: bool = True,
        ignore_iof_thr: float = 0.5,
    ) -> None:
        self.pos_iou_thr, self.neg_iou_thr, self.min_pos_iou = pos_iou_thr, neg_iou_thr, min_pos_iou
        self.match_low_quality, self.ignore_iof_thr = match_low_quality, ignore_iof_thr

    def assign(
        self, pred_instances: InstanceData, gt_instances: InstanceData, gt_instances_ignore: InstanceData | None = None
    ) -> AssignResult:
        """Its `gt_inds` are -1 for an anchor that is left out, 0 for background, and else a box's index plus 1."""
        anchors, boxes = pred_instances.priors, gt_instances.bboxes
        overlap = anchors.new_zeros(len(anchors))
        nearest, chosen_by = anchors.new_zeros(2, len(anchors), dtype=torch.long)
        for rows, near in _bands(boxes, anchors):
            table, numbers = bbox_overlaps(boxes[rows], anchors[near]), rows + 1
            value, row = table.max(0)
            before, owner = overlap[near], nearest[near]
            better = (value > before) | ((value == before) & (numbers[row] < owner))
            overlap[near], nearest[near] = torch.maximum(value, before), torch.where(better, numbers[row], owner)
            if self.match_low_quality:
                best = table.amax(1, keepdim=True)
                claims = (table == best) & (best >= self.min_pos_iou) & (best > 0)
                chosen_by[near] = torch.maximum(chosen_by[near], (claims * numbers[:, None]).amax(0))

        background = overlap < self.neg_iou_thr
        if gt_instances_ignore is not None:
            regions = gt_instances_ignore.bboxes
            for rows, near in _bands(regions, anchors):
                background[near] &= bbox_overlaps(anchors[near], regions[rows], "iof").amax(1) <= self.ignore_iof_thr
        assigned = torch.where(overlap >= self.pos_iou_thr, nearest, background.long() - 1)
        assigned = torch.where(chosen_by > 0, chosen_by, assigned)
        labels = torch.cat([assigned.new_tensor([-1]), gt_instances.labels])[assigned.clamp(min=0)]
        return AssignResult(len(boxes), assigned, overlap, labels)


def _bands(boxes: Tensor, anchors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Ascending indices of boxes at a similar height, and of the anchors that reach into their band."""
    if len(boxes) and len(anchors):
        for rows in boxes[:, 1].argsort().split(max(1, MAX_PAIRS // len(anchors))):
            near = ((anchors[:, 3] > boxes[rows, 1].min()) & (anchors[:, 1] < boxes[rows, 3].max())).nonzero()[:, 0]
            if len(near):
                yield rows.sort().values, near
