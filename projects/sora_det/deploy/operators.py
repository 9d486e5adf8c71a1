"""Pieces of a graph that PyTorch's tracer would otherwise fix to one size, or has no operator for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sora_det.models.heads.decode import Candidates


def take(values: Tensor, index: Tensor, axis: int) -> Tensor:
    """`numpy.take`: the index may have any rank."""
    return _Gather.apply(values, index, axis)


def take_rows(boxes: Tensor, rows: Tensor) -> Tensor:
    """`(B, N, 4)` boxes at `(B, K)` rows."""
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4))


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best of `(B, N)` scores, and their rows. Past N, scores and rows are 0: TopK needs a constant K."""
    top, rows = F.pad(scores, (0, count), value=-1).topk(count)
    return top.clamp(min=0), rows * (top >= 0).long()


def suppress(detections: Candidates, classes: int, iou: float, floor: float, limit: int) -> Candidates:
    """Class-wise NMS of a batch, to exactly `limit` rows. Spare rows have score 0."""
    boxes, scores, labels = detections
    by_class = scores[:, None] * (labels[:, None] == torch.arange(classes, device=labels.device)[:, None]).float()
    image, _, row = _NMS.apply(boxes, by_class, limit, iou, floor).unbind(1)
    places = image * scores.shape[1] + row
    kept = torch.zeros_like(scores).flatten().scatter(0, places, scores.flatten().gather(0, places))
    scores, rows = best(kept.reshape_as(scores), limit)
    return Candidates(take_rows(boxes, rows), scores, labels.gather(1, rows))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor, index: Tensor, axis: int) -> Tensor:
        return values.index_select(axis, index.flatten()).unflatten(axis, index.shape)

    @staticmethod
    def symbolic(graph: Any, values: Any, index: Any, axis: int) -> Any:
        return graph.op("Gather", values, index, axis_i=axis)


class _NMS(torch.autograd.Function):
    """ONNX's NonMaxSuppression: `(N, 3)` rows of image, class and box. `forward` only gives the tracer their type."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, limit: int, iou: float, floor: float) -> Tensor:
        return torch.zeros((1, 3), dtype=torch.int64, device=boxes.device)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, limit: int, iou: float, floor: float) -> Any:
        settings = (graph.op("Constant", value_t=torch.tensor([value])) for value in (limit, float(iou), float(floor)))
        return graph.op("NonMaxSuppression", boxes, scores, *settings)
