"""Our head, for use inside MMDetection's own detectors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.structures import InstanceData
from torch import Tensor

from sora_det.engine.samples import read_ground_truth, to_instances
from sora_det.engine.settings import plain
from sora_det.models.build import build_part
from sora_det.models.detectors.one_stage import head_loss
from sora_det.models.heads import dfl as head
from sora_det.models.heads.decode import MAX_CANDIDATES, Candidates, suppress, top_candidates
from sora_det.models.losses.targets import make_targets


class DFLHead(head.DFLHead):
    """Adds the `loss` and `predict` that `SingleStageDetector` calls.

    Args:
        test_cfg: MMDetection's `score_thr`, `nms.iou_threshold` and `max_per_img`.
        train_cfg: must be empty; `assigner` and `loss` are this head's own arguments.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        strides: Sequence[int] = (4, 8, 16, 32),
        assigner: Mapping[str, Any] | None = None,
        loss: Mapping[str, Any] | None = None,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        box_width: int | None = None,
        box_prior: float = 0,
    ) -> None:
        super().__init__(num_classes, in_channels, strides, box_width, box_prior)
        if train_cfg:
            raise ValueError("DFLHead takes no train_cfg; set bbox_head.assigner and bbox_head.loss instead")
        self.assigner = build_part(plain(assigner) or {"type": "PairListAssigner"})
        self.criterion = build_part(plain(loss) or {"type": "TaskAlignedLoss"})
        given = test_cfg or {}
        iou = given.get("nms", {}).get("iou_threshold", 0.7)
        self.limits = given.get("score_thr", 0.001), iou, given.get("max_per_img", 500)

    def loss(self, x: Sequence[Tensor], batch_data_samples: Sequence[Any]) -> dict[str, Tensor]:
        shape = [side * self.strides[0] for side in x[0].shape[2:]]
        targets = make_targets([read_ground_truth(sample) for sample in batch_data_samples], shape, self.strides)
        return head_loss(self(x), targets.to(x[0].device), self.assigner, self.criterion)

    def predict(
        self, x: Sequence[Tensor], batch_data_samples: Sequence[Any], rescale: bool = False
    ) -> list[InstanceData]:
        results = []
        for sample, *columns in zip(batch_data_samples, *top_candidates(self(x), MAX_CANDIDATES), strict=True):
            boxes, scores, labels = suppress(Candidates(*columns), *self.limits)
            boxes = boxes.clamp(min=0).minimum(boxes.new_tensor(sample.img_shape[1::-1] * 2))
            results.append(to_instances(boxes, scores, labels, sample.scale_factor if rescale else (1, 1)))
        return results
