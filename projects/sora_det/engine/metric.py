"""Our protocols as an mmengine metric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.evaluator import BaseMetric

from sora_det.datasets.annotations import Split
from sora_det.evaluation.intervals import count_calibration
from sora_det.evaluation.scores import Scores
from sora_det.evaluation.thresholds import choose_thresholds
from sora_det.geometry.detections import Detections
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.splits import detection_limit, score_split

FITNESS = "fitness"


class AerialMetric(BaseMetric):
    """Scores any detector on an `AerialDataset` with `test_mode=True`. Keys are like `visdrone@500/AP`, in percent.

    Args:
        protocol: visdrone, coco, voc, ultralytics, dota or points; by default the one for the data and the model.
        max_detections: replaces the protocol's cap.
        radius: the distance within which points are paired; by default from the labels.

    Attributes:
        detections, scores: those of the latest evaluation, in the main process.
        counting: the `thresholds` and `count_calibration` chosen on it, as fields of `ModelSpec`.
        thresholds: if set, counts are measured at these and none are chosen.
        min_score: the detector gives no score below this, so no threshold is chosen there.
    """

    default_prefix = "aerial"

    def __init__(
        self, protocol: str | None = None, max_detections: int | None = None, radius: float | None = None
    ) -> None:
        super().__init__()
        self.protocol, self.max_detections, self.radius = protocol, max_detections, radius
        self.detections: list[Detections] = []
        self.scores: Scores | None = None
        self.counting: dict[str, Any] = {}
        self.thresholds: Sequence[float] | None = None
        self.min_score = 0.0

    @property
    def split(self) -> Split:
        if "split" not in (self.dataset_meta or {}):
            raise ValueError("AerialMetric scores an AerialDataset that has test_mode=True")
        return self.dataset_meta["split"]

    @property
    def cap(self) -> int:
        """How many boxes per image a detector should keep."""
        return max(self.max_detections or 0, detection_limit(self.split, self.protocol))

    def process(self, data_batch: Any, data_samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in data_samples:
            predicted = sample["pred_instances"]
            keys = ("rboxes" if "rboxes" in predicted else "bboxes", "scores", "labels")
            boxes, scores, labels = (torch.as_tensor(predicted[key]).cpu().numpy() for key in keys)
            unstated = "oriented" if boxes.shape[-1] == 5 else "point" if self.split.geometry == "point" else "box"
            classes, geometry = sample.get("classes", self.split.classes), sample.get("geometry", unstated)
            detections = Detections(boxes, scores, labels, classes, geometry)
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
        distinct, thresholds = [one_per_object(each) for each in self.detections], self.thresholds
        if thresholds is None:
            thresholds = tuple(max(each, self.min_score) for each in choose_thresholds(split, distinct, self.radius))
            fitted = count_calibration(split, distinct, thresholds, self.radius)
            calibration = tuple(each and tuple(map(float, each)) for each in fitted)
            self.counting = {"thresholds": thresholds, "count_calibration": calibration}
        self.scores = score_split(
            split, self.detections, distinct, thresholds, self.protocol, self.max_detections, self.radius
        )
        cap = self.scores.max_detections
        prefix = f"{self.scores.protocol}@{cap}" if cap else self.scores.protocol
        return {f"{prefix}/{name}": x for name, x in {FITNESS: self.scores.fitness, **self.scores.summary}.items()}


def metric_of(loop: Any) -> AerialMetric | None:
    """The first of our metrics in a validation or test loop."""
    metrics = loop.evaluator.metrics if loop is not None else ()
    return next((metric for metric in metrics if isinstance(metric, AerialMetric)), None)


def summarise(scores: Scores) -> str:
    """The main scores and their protocol, for one line of the log."""
    if scores.radius:
        return f"F1 {scores.summary['F1']:.2f} (points within {scores.radius})"
    cap = f"{scores.max_detections} detections" if scores.max_detections else "no cap"
    return f"AP {scores.summary['AP']:.2f}, AP50 {scores.summary['AP50']:.2f} ({scores.protocol}, {cap})"
