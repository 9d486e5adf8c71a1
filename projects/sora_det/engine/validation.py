"""The Runner's validation and test loops, which read a split's files as `predict` does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import get_rank, get_world_size, is_main_process
from mmengine.runner import Runner, TestLoop, ValLoop
from mmengine.structures import BaseDataElement, InstanceData

from sora_det.common.progress import progress
from sora_det.engine.parallel import unwrap
from sora_det.engine.settings import type_name
from sora_det.inference.splits import detect_split
from sora_det.models.samples import to_instances

_LOADING_ONLY = ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")


class DetectorValLoop(ValLoop):
    """Validation on the files of an `AerialDataset`, through `Detector` and its scale rule.

    The loader's `batch_size` is the detector's. With another data set, or a `pipeline` that changes the images, this
    is mmengine's loop.
    """

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        super().__init__(runner, dataloader, evaluator, fp16)
        self.direct, self.batch = _read_loader(dataloader, self.dataloader.dataset)

    def run(self) -> dict[str, float]:
        with _untuned():
            return _detect_and_score(self, "val") if self.direct else super().run()


class DetectorTestLoop(TestLoop):
    """`DetectorValLoop`, for testing."""

    def __init__(self, runner: Runner, dataloader: Any, evaluator: Any, fp16: bool = False) -> None:
        super().__init__(runner, dataloader, evaluator, fp16)
        self.direct, self.batch = _read_loader(dataloader, self.dataloader.dataset)

    def run(self) -> dict[str, float]:
        with _untuned():
            return _detect_and_score(self, "test") if self.direct else super().run()


def _read_loader(config: Any, dataset: Any) -> tuple[bool, int | None]:
    """Whether `Detector` can read the files itself, and the batch size that the config gives."""
    if not isinstance(config, Mapping):
        return False, None
    pipeline = config["dataset"].get("pipeline", ()) if isinstance(config["dataset"], Mapping) else ()
    direct = hasattr(dataset, "split") and all(type_name(step) in _LOADING_ONLY for step in pipeline)
    return direct, config.get("batch_size")


def _detect_and_score(loop: Any, mode: str) -> dict[str, float]:
    """Stream this process's share of the images through the deployed `Detector`."""
    runner, dataset = loop.runner, loop.dataloader.dataset
    runner.call_hook(f"before_{mode}")
    runner.call_hook(f"before_{mode}_epoch")
    runner.model.eval()
    indices = range(get_rank(), len(dataset), get_world_size())
    results = detect_split(unwrap(runner.model).deployed, dataset.split, indices)
    shown = progress(indices, "Detecting") if is_main_process() else indices
    for position, (index, detections) in enumerate(zip(shown, results, strict=True)):
        batch = dataset.get_data_info(index)
        runner.call_hook(f"before_{mode}_iter", batch_idx=position, data_batch=batch)
        boxes, labels = map(torch.tensor, dataset.split.objects(index))
        facts = {"ori_shape": (batch["height"], batch["width"]), "classes": detections.classes}
        sample = BaseDataElement(
            metainfo={
                **facts,
                "geometry": detections.geometry,
                "img_id": batch["img_id"],
                "img_path": batch["img_path"],
            },
            instances=batch["instances"],
            gt_instances=InstanceData(bboxes=boxes, labels=labels),
            pred_instances=to_instances(detections.boxes, detections.scores, detections.labels),
        )
        loop.evaluator.process(data_samples=[sample], data_batch=batch)
        runner.call_hook(f"after_{mode}_iter", batch_idx=position, data_batch=batch, outputs=[sample])
    metrics = loop.evaluator.evaluate(len(dataset))
    runner.call_hook(f"after_{mode}_epoch", metrics=metrics)
    runner.call_hook(f"after_{mode}")
    return metrics


@contextmanager
def _untuned() -> Iterator[None]:
    """cuDNN's trials pay off on training's one shape, and not on the many shapes that each come a few times here."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
