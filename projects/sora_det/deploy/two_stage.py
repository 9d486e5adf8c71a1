"""`TwoStageNetwork.candidates` for tracing: a fixed number of proposals, of which the spare ones score 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sora_det.deploy.operators import best, suppress, take, take_rows
from sora_det.models.heads.decode import Candidates


def two_stage_candidates(network: Any, canvas: Tensor, limit: int) -> Candidates:
    maps, scores, offsets = network(canvas)
    edges = take(torch._shape_as_tensor(canvas), torch.tensor([3, 2, 3, 2]), 0).float()
    proposals = _propose(network.rpn_head, scores, offsets, edges)
    batch, count = proposals.scores.shape
    images = torch.arange(batch)[:, None].expand_as(proposals.scores).reshape(-1, 1).float()
    rois = proposals.boxes.reshape(-1, 4)

    parts = network.roi_head.bbox_roi_extractor, network.roi_head.bbox_head
    stages = list(zip(*parts, strict=True)) if hasattr(network.roi_head, "num_stages") else [parts]
    classes, predictions = stages[0][1].num_classes, []
    for extractor, head in stages:
        logits, deltas = head(_pool(extractor, maps, torch.cat([images, rois], 1)))
        predictions.append(logits)
        kinds = 1 if head.reg_class_agnostic else classes
        boxes = _decode(head.bbox_coder, rois.repeat(1, kinds), deltas, edges).reshape(-1, kinds, 4)
        boxes = boxes.expand(-1, classes, -1)
        rois = take_rows(boxes, logits[:, :-1].argmax(1, keepdim=True))[:, 0]

    shares = torch.stack(predictions).mean(0).softmax(1)[:, :-1].reshape(batch, count, classes)
    top, pairs = best((shares * (proposals.scores > 0).float()[..., None]).flatten(1), limit)
    return Candidates(take_rows(boxes.reshape(batch, -1, 4), pairs), top, pairs % classes)


def _propose(head: Any, scores: Sequence[Tensor], offsets: Sequence[Tensor], edges: Tensor) -> Candidates:
    """The best of each level, suppressed level by level."""
    limits, levels = head.test_cfg, []
    for level, (logits, deltas) in enumerate(zip(scores, offsets, strict=True)):
        anchors = head.prior_generator.single_level_grid_priors(logits.shape[2:], level, device=logits.device)
        logits = logits.permute(0, 2, 3, 1).reshape(logits.shape[0], -1, head.cls_out_channels)
        objectness = logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(2)
        top, rows = best(objectness[..., 0], limits.nms_pre)
        deltas = take_rows(deltas.permute(0, 2, 3, 1).reshape(logits.shape[0], -1, 4), rows)
        boxes = _decode(head.bbox_coder, take(anchors, rows, 0), deltas, edges).reshape(deltas.shape)
        shortest = (boxes[..., 2] - boxes[..., 0]).minimum(boxes[..., 3] - boxes[..., 1])
        levels.append((boxes, top * (shortest > limits.get("min_bbox_size", -1)).float(), rows * 0 + level))
    detections = Candidates(*(torch.cat(column, 1) for column in zip(*levels, strict=True)))
    return suppress(detections, len(levels), limits.nms.iou_threshold, 0, limits.max_per_img)


def _decode(coder: Any, rois: Tensor, deltas: Tensor, edges: Tensor) -> Tensor:
    boxes = coder.decode(rois.reshape(1, -1, 4), deltas.reshape(1, -1, 4))[0]
    return boxes.clamp(min=0).minimum(edges) if coder.clip_border else boxes


def _pool(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    """RoIAlign on each box's own level, with no branch on whether a level has any."""
    levels = extractor.map_roi_levels(rois, extractor.num_inputs)
    members = [(levels == level).nonzero()[:, 0] for level in range(extractor.num_inputs)]
    pooled = [
        layer(x, take(rois, rows, 0)) for layer, x, rows in zip(extractor.roi_layers, maps, members, strict=False)
    ]
    places = torch.zeros_like(levels).scatter(0, torch.cat(members), torch.arange(levels.shape[0]))
    return take(torch.cat(pooled), places, 0)
