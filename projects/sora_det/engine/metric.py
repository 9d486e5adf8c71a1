"""The four protocols as an mmengine metric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.evaluator import BaseMetric

from sora_det.datasets.annotations import Split
from sora_det.evaluation.protocols import score
from sora_det.evaluation.record import boxes_to_keep
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections


class AerialMetric(BaseMetric):
    """Scores any detector on an `AerialDataset` with `test_mode=True`. Keys are like `visdrone@500/AP`, in percent.

    After each evaluation, the main process finds every image's `detections` and the full `scores` here.

    Args:
        protocol: visdrone, coco, voc or ultralytics; by default the data set's official one.
        max_detections: replaces the protocol's cap.
    """

    default_prefix = "aerial"

    def __init__(self, protocol: str | None = None, max_detections: int | None = None) -> None:
        super().__init__()
        self.protocol, self.max_detections = protocol, max_detections
        self.detections: list[Detections] = []
        self.scores: Scores | None = None

    @property
    def split(self) -> Split:
        if "split" not in (self.dataset_meta or {}):
            raise ValueError("AerialMetric scores an AerialDataset that has test_mode=True")
        return self.dataset_meta["split"]

    @property
    def cap(self) -> int:
        """How many boxes per image a detector should keep."""
        return max(self.max_detections or 0, boxes_to_keep(self.split, self.protocol))

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            boxes, scores, labels = (
                torch.as_tensor(sample["pred_instances"][key]).cpu().numpy() for key in ("bboxes", "scores", "labels")
            )
            detections = Detections(boxes, scores, labels, sample.get("classes", self.split.classes))
            self.results.append(((sample["img_id"], sample["img_path"]), detections))

    def evaluate(self, size: int) -> dict[str, float]:
        """Gather in memory, since mmengine's way needs a folder that every machine shares."""
        results = list(chain.from_iterable(all_gather_object(self.results)))
        metrics = [self.compute_metrics(results) if is_main_process() else {}]
        broadcast_object_list(metrics)
        self.results.clear()
        return metrics[0]

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        split, by_image = self.split, dict(results)  # an image that a sampler repeated counts once
        self.detections = [by_image[key] for key in zip(split.image_ids, split.paths, strict=True)]
        if not split.labelled:
            return {}
        self.scores = score(split, self.detections, self.protocol, self.max_detections)
        cap = self.scores.max_detections
        prefix = f"{self.scores.protocol}@{cap}" if cap else self.scores.protocol
        return {f"{prefix}/{name}": value for name, value in self.scores.summary.items()}


def metric_of(loop: Any) -> AerialMetric | None:
    """The first of our metrics in a validation or test loop."""
    metrics = loop.evaluator.metrics if loop is not None else ()
    return next((metric for metric in metrics if isinstance(metric, AerialMetric)), None)
