"""What `DFLHead` does inside MMDetection's own detectors, which call a head's `loss` and `predict`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmengine.structures import InstanceData
from torch import Tensor

from sora_det.models.build import build_part
from sora_det.models.detectors.one_stage import head_loss, head_targets
from sora_det.models.heads.decode import top_candidates
from sora_det.models.heads.dfl import DFLHead
from sora_det.models.samples import Postprocessing, read_ground_truth


def loss(head: DFLHead, maps: Sequence[Tensor], samples: Sequence[Any]) -> dict[str, Tensor]:
    if not head.loss_parts:
        head.loss_parts = [build_part(config, trusted=True) for config in head.loss_configs]
    shape = [side * head.strides[0] for side in maps[0].shape[2:]]
    targets = head_targets(head, [read_ground_truth(sample) for sample in samples], shape)
    return head_loss(head(maps), targets.to(maps[0].device), *head.loss_parts)


def predict(head: DFLHead, maps: Sequence[Tensor], samples: Sequence[Any], rescale: bool) -> list[InstanceData]:
    settings = Postprocessing().updated(head.test_cfg, len(head.strides))
    return settings.apply(top_candidates(head(maps), settings.candidates), samples, rescale)
