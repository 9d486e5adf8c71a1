"""Between our arrays and MMDetection's data samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from sora_det.geometry.kinds import GEOMETRIES
from sora_det.geometry.resize import PAD_VALUE, padded_shape
from sora_det.models.heads.decode import MAX_CANDIDATES, Candidates, suppress
from sora_det.models.losses.targets import GroundTruth


def stack_inputs(inputs: Sequence[Tensor] | Tensor) -> Tensor:
    """MMDetection's `(C, H, W)` images as one batch, padded right and below. Three bands are BGR, and become RGB."""
    shape = padded_shape((max(image.shape[1] for image in inputs), max(image.shape[2] for image in inputs)))
    batch = inputs[0].new_full((len(inputs), *shape, len(inputs[0])), PAD_VALUE).permute(0, 3, 1, 2)
    for slot, image in zip(batch, inputs, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image.flip(0) if len(image) == 3 else image
    return batch


def read_ground_truth(sample: Any) -> GroundTruth:
    """The ground truth in a `DetDataSample`."""

    def boxes(instances: Any) -> np.ndarray:
        if instances is None or "bboxes" not in instances:
            return np.zeros((0, 4), np.float32)
        return getattr(instances.bboxes, "tensor", instances.bboxes).cpu().numpy()

    objects = sample.gt_instances
    return GroundTruth(boxes(objects), objects.labels.cpu().numpy(), boxes(sample.get("ignored_instances")))


def to_instances(boxes: Any, scores: Any, labels: Any) -> InstanceData:
    """Detections as MMDetection holds them.

    Its tools take `bboxes` for xyxy, so oriented boxes give their bounds there. `rboxes` has their `(N, 5)` rows,
    and `polygons` their `(N, 4, 2)` corners.
    """
    boxes = torch.as_tensor(boxes)
    instances = InstanceData(bboxes=boxes, scores=torch.as_tensor(scores), labels=torch.as_tensor(labels))
    if boxes.shape[1] == 5:
        kind, rows = GEOMETRIES["oriented"], boxes.detach().cpu().numpy()
        instances.bboxes, instances.polygons = boxes.new_tensor(kind.bounds(rows)), boxes.new_tensor(kind.corners(rows))
        instances.rboxes = boxes
    return instances


class Postprocessing(NamedTuple):
    """From candidates to detections, with the settings of MMDetection's `test_cfg`."""

    score_thr: float = 0.001
    nms_iou: float = 0.7
    max_per_img: int = 500
    candidates: int = MAX_CANDIDATES
    min_bbox_size: float = -1

    def updated(self, test_cfg: Mapping[str, Any] | None, levels: int) -> Postprocessing:
        """With what `test_cfg` sets. Its `nms_pre` counts candidates on each of the head's `levels`."""
        given = dict(test_cfg or {})
        nms = dict(given.pop("nms", None) or {})
        if nms.pop("type", "nms") != "nms" or set(nms) - {"iou_threshold"}:
            raise ValueError("test_cfg.nms is plain NMS here; write nms=dict(type='nms', iou_threshold=...)")
        if not given.pop("multi_label", True):
            raise ValueError("test_cfg.multi_label: leave it out; `sora-det predict` gives each object one class")
        if (per_level := given.pop("nms_pre", -1)) > 0:
            given["candidates"] = per_level * levels
        if unknown := set(given) - set(self._fields):
            known = "score_thr, nms, max_per_img, nms_pre and min_bbox_size"
            raise ValueError(f"test_cfg has {', '.join(sorted(unknown))}, and takes only {known}")
        return self._replace(**{"nms_iou": nms.get("iou_threshold", self.nms_iou), **given})

    def apply(self, candidates: Candidates, samples: Sequence[Any], rescale: bool) -> list[InstanceData]:
        """Each image's detections, in pixels of its file if `rescale`, else of the pipeline's output."""
        results = []
        for sample, boxes, scores, labels in zip(samples, *candidates, strict=True):
            extent, (x, y) = sample.img_shape[1::-1], sample.get("scale_factor", (1, 1)) if rescale else (1, 1)
            if boxes.shape[1] == 5:
                kind = GEOMETRIES["oriented"]
                boxes = boxes.new_tensor(kind.scale(kind.clip(boxes.detach().cpu().numpy(), *extent), 1 / x, 1 / y))
                sides = boxes[:, 2:4]
            else:
                boxes = boxes.clamp(min=0).minimum(boxes.new_tensor(extent * 2)) / boxes.new_tensor([x, y] * 2)
                sides = boxes[:, 2:] - boxes[:, :2]
            large = (sides > self.min_bbox_size).all(1)
            kept = suppress(Candidates(boxes, scores * large, labels), self.score_thr, self.nms_iou, self.max_per_img)
            results.append(to_instances(*kept))
        return results
