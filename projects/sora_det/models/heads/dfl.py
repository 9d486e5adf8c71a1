"""The anchor-free head: class logits and a distribution over each box side's distance, at every cell."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from sora_det.geometry.decoding import decode_rows
from sora_det.models.layers import Conv

BINS = 16


class Predictions(NamedTuple):
    """A head's output for B images and A anchors, ordered by level (finest first), row and column.

    Attributes:
        box_logits: `(B, A, 4 * BINS)`, for the left, top, right and bottom side. An oriented head adds its angle
            outputs.
        class_logits: `(B, A, C)`.
        anchors: float32 `(A, 3)`: the cell's centre x and y in pixels, and its stride.
    """

    box_logits: Tensor
    class_logits: Tensor
    anchors: Tensor


class DFLHead(nn.Module):
    """One box branch and one class branch per level, with no shared weights.

    Args:
        box_width: of the box branches; by default YOLOv9's, which is at least 64.
        box_prior: how steeply each side's starting distribution falls with distance. At YOLOv9's 0 every box starts
            15 cells wide and barely overlaps a small object; at 0.5 it starts 3 cells wide.
        assigner, loss, test_cfg: for `loss` and `predict`, which MMDetection's own detectors call.
        train_cfg: those detectors pass it on; it must be empty.
    """

    geometry: Literal["box", "oriented"] = "box"
    angle_outputs = 0
    default_assigner, default_loss = "PairListAssigner", "TaskAlignedLoss"

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        strides: Sequence[int] = (4, 8, 16, 32),
        box_width: int | None = None,
        box_prior: float = 0,
        assigner: Mapping[str, Any] | None = None,
        loss: Mapping[str, Any] | None = None,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if train_cfg:
            raise ValueError("DFLHead takes no train_cfg; set bbox_head.assigner and bbox_head.loss instead")
        self.loss_configs = assigner or {"type": self.default_assigner}, loss or {"type": self.default_loss}
        self.loss_parts: list[Any] = []
        self.test_cfg = test_cfg
        self.num_classes = num_classes
        self.strides = tuple(strides)
        box_width = box_width or max(4 * BINS, in_channels[0] // 4)
        self.class_width = max(in_channels[0], min(num_classes, 100))
        biases = [1 - box_prior * (i % BINS) for i in range(4 * BINS)] + [0] * self.angle_outputs
        self.box = nn.ModuleList(_branch(c, box_width, len(biases), biases) for c in in_channels)
        for branch in self.box:
            branch[2].weight.data[4 * BINS :] = 0  # type: ignore[index]
        # The prior is five objects per level in a 640 px image.
        self.cls = nn.ModuleList(
            _branch(c, self.class_width, num_classes, math.log(5 / num_classes / (640 / stride) ** 2))
            for c, stride in zip(in_channels, strides, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> Predictions:
        def run(branches: nn.ModuleList) -> Tensor:
            levels = [branch(x).permute(0, 2, 3, 1).flatten(1, 2) for branch, x in zip(branches, maps, strict=True)]
            return torch.cat(levels, 1)

        anchors = torch.cat([_anchors(x, stride) for x, stride in zip(maps, self.strides, strict=True)])
        return Predictions(run(self.box), run(self.cls), anchors)

    def loss(self, x: Sequence[Tensor], batch_data_samples: Sequence[Any]) -> dict[str, Tensor]:
        from sora_det.models.heads import dense_head  # imports mmengine, which our own networks do without

        return dense_head.loss(self, x, batch_data_samples)

    def predict(self, x: Sequence[Tensor], batch_data_samples: Sequence[Any], rescale: bool = False) -> list[Any]:
        from sora_det.models.heads import dense_head

        return dense_head.predict(self, x, batch_data_samples, rescale)


def decode_boxes(box_logits: Tensor, anchors: Tensor) -> Tensor:
    """A head's `box_logits` at `(..., 3)` anchors to float32 boxes in the input's pixels: xyxy, or oriented rows."""
    return decode_rows(box_logits.float(), anchors, torch)


def _branch(in_channels: int, width: int, out_channels: int, bias: float | list[float]) -> nn.Sequential:
    last = nn.Conv2d(width, out_channels, 1)
    assert last.bias is not None
    last.bias.data[:] = torch.tensor(bias)
    return nn.Sequential(Conv(in_channels, width, 3), Conv(width, width, 3), last)


def _anchors(level: Tensor, stride: int) -> Tensor:
    rows, columns = (
        (torch.arange(n, device=level.device, dtype=torch.float32) + 0.5) * stride for n in level.shape[2:]
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1)
