"""Faster R-CNN (Ren et al., 2015) and Cascade R-CNN (Cai and Vasconcelos, 2018), from MMDetection's parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.compat import max_iou  # noqa: F401  (registers the assigner)
from sora_det.models.detectors.network import IMAGENET_MEAN, IMAGENET_STD, Network
from sora_det.models.heads.decode import Candidates
from sora_det.models.losses.targets import GroundTruth

_TERMS = ("loss_rpn_cls", "loss_rpn_bbox", "loss_cls", "loss_bbox")


class ImageTargets(NamedTuple):
    """A `GroundTruth` as tensors."""

    boxes: Tensor
    labels: Tensor
    ignored: Tensor

    def to(self, device: torch.device) -> ImageTargets:
        return ImageTargets(*(tensor.to(device, non_blocking=True) for tensor in self))


class TwoStageNetwork(Network):
    """Takes the entries of MMDetection's `FasterRCNN` or `CascadeRCNN`, and keeps their weights' names.

    The box heads get `num_classes` from here. `test_cfg` has only `rpn`: the final NMS is the one that all our
    networks share. Which proposals are sampled depends on values, so it has no `fixed_shapes`.
    """

    kind = "two_stage"

    def __init__(
        self,
        build: Callable[[Mapping[str, Any]], nn.Module],
        num_classes: int,
        backbone: nn.Module,
        neck: nn.Module,
        rpn_head: Mapping[str, Any],
        roi_head: Mapping[str, Any],
        train_cfg: Mapping[str, Any],
        test_cfg: Mapping[str, Any],
    ) -> None:
        super().__init__()
        if set(test_cfg) != {"rpn"}:
            raise ValueError("test_cfg takes only rpn; set the final NMS with model.nms_iou and model.max_detections")
        if set(train_cfg) != {"rpn", "rpn_proposal", "rcnn"}:
            raise ValueError("train_cfg needs exactly rpn, rpn_proposal and rcnn")
        heads = roi_head["bbox_head"]
        if isinstance(heads, Mapping):
            heads = {**heads, "num_classes": num_classes}
        else:
            heads = [{**head, "num_classes": num_classes} for head in heads]
        self.backbone, self.neck = backbone, neck
        # The training limits ride in the head's own config, so that they are checked with it.
        rpn_training = {**train_cfg["rpn"], "proposals": train_cfg["rpn_proposal"]}
        self.rpn_head: Any = build({**rpn_head, "train_cfg": rpn_training, "test_cfg": test_cfg["rpn"]})
        self.roi_head: Any = build({**roi_head, "bbox_head": heads, "train_cfg": train_cfg["rcnn"]})

    def set_normalisation(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """By default ImageNet's, which R-CNNs of format version 1 have and do not store."""
        if mean is None and self.in_channels == len(IMAGENET_MEAN):
            mean, std = IMAGENET_MEAN, IMAGENET_STD
        super().set_normalisation(mean, std)

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Each level's map, anchor scores and anchor offsets. In float32: MMDetection gives boxes the same type."""
        maps = self.neck(self.backbone(self.normalise(images)))
        scores, offsets = self.rpn_head(maps)
        return [x.float() for x in maps], [x.float() for x in scores], [x.float() for x in offsets]

    def make_targets(self, ground_truths: Sequence[GroundTruth], shape: Sequence[int]) -> list[ImageTargets]:
        return [
            ImageTargets(torch.tensor(boxes).float(), torch.tensor(labels).long(), torch.tensor(ignored).float())
            for boxes, labels, ignored, _ in ground_truths
        ]

    def loss(self, images: Tensor, targets: Sequence[ImageTargets]) -> dict[str, Tensor]:
        """MMDetection's terms, which are means, times the batch size. A cascade's stages are added together."""
        maps, scores, offsets = self(images)
        metas = _metas(images)
        samples = [
            DetDataSample(
                metainfo=meta,
                gt_instances=InstanceData(bboxes=each.boxes, labels=each.labels),
                ignored_instances=InstanceData(bboxes=each.ignored),
            )
            for meta, each in zip(metas, targets, strict=True)
        ]
        classless = [InstanceData(bboxes=each.boxes, labels=torch.zeros_like(each.labels)) for each in targets]
        regions = [sample.ignored_instances for sample in samples]
        found = self.rpn_head.loss_by_feat(scores, offsets, classless, metas, regions)
        proposals = self._propose(scores, offsets, metas, self.rpn_head.train_cfg.proposals)
        found |= self.roi_head.loss(maps, proposals, samples)

        # A term is absent when nothing could be sampled for it.
        terms = dict.fromkeys(_TERMS, scores[0].new_zeros(()))
        for name, value in found.items():
            if "loss" in (name := name.rpartition(".")[2]):
                terms[name] = terms.get(name, 0) + len(images) * (sum(value) if isinstance(value, list) else value)
        return terms

    def candidates(self, images: Tensor, limit: int) -> Candidates:
        maps, scores, offsets = self(images)
        metas = _metas(images)
        proposals = self._propose(scores, offsets, metas, self.rpn_head.test_cfg)
        results = self.roi_head.predict_bbox(maps, metas, proposals, rcnn_test_cfg=None)
        count = min(limit, max(1, *(result.scores[:, :-1].numel() for result in results)))
        return Candidates(*map(torch.stack, zip(*(_best(result, count) for result in results), strict=True)))

    def class_layers(self, other: Mapping[str, Tensor]) -> list[str]:
        layers = []
        for name, head in self.named_modules():
            if hasattr(head, "fc_cls"):
                layers += [f"{name}.fc_cls", *([] if head.reg_class_agnostic else [f"{name}.fc_reg"])]
        return layers

    def _propose(self, scores: list[Tensor], offsets: list[Tensor], metas: list[Any], limits: ConfigDict) -> Any:
        return self.rpn_head.predict_by_feat(scores, offsets, batch_img_metas=metas, cfg=limits)


def _metas(images: Tensor) -> list[dict[str, Any]]:
    shape = tuple(images.shape[2:])
    return [{"img_shape": shape, "pad_shape": shape} for _ in range(len(images))]


def _best(result: InstanceData, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """One image's best `count` (proposal, class) pairs, padded. The last score column is the background's."""
    scores = result.scores[:, :-1].float()
    classes = scores.shape[1]
    boxes = result.bboxes.float().unflatten(1, (-1, 4)).expand(-1, classes, 4)
    scores, index = scores.flatten().topk(min(count, scores.numel()))
    labels, spare = index % classes, count - len(index)
    return (
        F.pad(boxes[index // classes, labels], (0, 0, 0, spare)),
        F.pad(scores, (0, spare)),
        F.pad(labels, (0, spare)),
    )
