"""From a head's predictions to detections: the best candidates, then class-wise NMS."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sora_det.geometry.kinds import GEOMETRIES
from sora_det.models.heads.dfl import Predictions, decode_boxes

MAX_CANDIDATES = 30_000


class Candidates(NamedTuple):
    """float32 boxes in input pixels, float32 `(..., K)` scores, best first, and int64 labels.

    Boxes are `(..., K, 4)` xyxy, or an oriented head's `(..., K, 5)`.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def top_candidates(predictions: Predictions, limit: int) -> Candidates:
    """The `limit` best (anchor, class) pairs of each image. Only their boxes are decoded."""
    classes = predictions.class_logits.shape[2]
    logits = predictions.class_logits.flatten(1).float()
    logits, index = logits.topk(min(limit, logits.shape[1]))
    anchor = index // classes
    box_logits = predictions.box_logits.gather(1, anchor[..., None].expand(-1, -1, predictions.box_logits.shape[2]))
    return Candidates(decode_boxes(box_logits, predictions.anchors[anchor]), logits.sigmoid(), index % classes)


def suppress(candidates: Candidates, min_score: float, iou: float, limit: int) -> Candidates:
    """Class-wise NMS on one image's candidates."""
    boxes, scores, labels = (column.detach().cpu().numpy() for column in candidates)
    order = np.flatnonzero(scores > min_score)
    order = order[np.argsort(-scores[order], kind="stable")]
    kind = GEOMETRIES["oriented" if boxes.shape[1] == 5 else "box"]
    keep = torch.from_numpy(order[kind.nms(boxes[order], labels[order], iou, limit)]).to(candidates.scores.device)
    return Candidates(*(column[keep] for column in candidates))
