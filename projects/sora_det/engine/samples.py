"""Between our arrays and MMDetection's data samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from sora_det.geometry.resize import PAD_VALUE, padded_shape
from sora_det.models.losses.targets import GroundTruth


def stack_inputs(inputs: Sequence[Tensor] | Tensor) -> Tensor:
    """MMDetection's `(3, H, W)` BGR images as one RGB batch, padded right and below."""
    shape = padded_shape((max(image.shape[1] for image in inputs), max(image.shape[2] for image in inputs)))
    batch = inputs[0].new_full((len(inputs), *shape, 3), PAD_VALUE).permute(0, 3, 1, 2)
    for slot, image in zip(batch, inputs, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image.flip(0)
    return batch


def read_ground_truth(sample: Any) -> GroundTruth:
    """The ground truth in a `DetDataSample`."""

    def boxes(instances: Any) -> np.ndarray:
        if instances is None or "bboxes" not in instances:
            return np.zeros((0, 4), np.float32)
        return getattr(instances.bboxes, "tensor", instances.bboxes).cpu().numpy()

    objects = sample.gt_instances
    return GroundTruth(boxes(objects), objects.labels.cpu().numpy(), boxes(sample.get("ignored_instances")))


def to_instances(boxes: Any, scores: Any, labels: Any, scale_factor: Sequence[float] = (1, 1)) -> InstanceData:
    """Detections as MMDetection holds them, with the pipeline's resizing by `scale_factor` (x, y) undone."""
    boxes, scores, labels = map(torch.as_tensor, (boxes, scores, labels))
    return InstanceData(bboxes=boxes / boxes.new_tensor([*scale_factor] * 2), scores=scores, labels=labels)
