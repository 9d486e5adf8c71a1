"""What an exported graph computes, as modules that keep their meaning at every size when they are traced.

`sora-det export` traces `WholeGraph`, and mmdeploy the `Detect` inside it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.deploy.operators import suppress, take
from sora_det.geometry.resize import PAD_MULTIPLE, PAD_VALUE
from sora_det.models.detectors.network import Network
from sora_det.models.heads.decode import Candidates, top_candidates
from sora_det.models.heads.dfl import Predictions
from sora_det.weights.spec import ModelSpec

NMS_FLOOR = 0.001
"""The graph's NMS keeps only scores above this."""

_NO_OBJECT = -1e4


class Detect(nn.Module):
    """From a padded `(B, bands, H, W)` canvas to boxes in its pixels, best first. Spare rows have score 0.

    Args:
        network: fused.
        candidates: how many (anchor, class) pairs pass the first top-k.
        nms: whether NMS follows, which leaves `spec.max_detections` rows. It takes upright boxes only.
    """

    def __init__(self, network: Network, spec: ModelSpec, candidates: int, nms: bool) -> None:
        super().__init__()
        self.network, self.spec, self.candidates, self.nms = network, spec, candidates, nms

    def forward(self, canvas: Tensor) -> tuple[Candidates, Candidates, tuple[Tensor, ...]]:
        """The result, the candidates, and a one-stage head's `Predictions`."""
        spec, raw = self.spec, ()
        if self.network.kind == "one_stage":
            raw = self.network(canvas)
            detections = top_candidates(self._with_spare_anchors(Predictions(*raw)), self.candidates)
        else:
            from sora_det.deploy.two_stage import two_stage_candidates

            detections = two_stage_candidates(self.network, canvas, self.candidates)
        if not self.nms:
            return detections, detections, raw
        return suppress(detections, len(spec.classes), spec.nms_iou, NMS_FLOOR, spec.max_detections), detections, raw

    def _with_spare_anchors(self, raw: Predictions) -> Predictions:
        """TopK needs a constant K, and a small image may have fewer pairs than that."""
        rows = (0, 0, 0, -(-self.candidates // len(self.spec.classes)))
        return Predictions(
            F.pad(raw.box_logits, rows), F.pad(raw.class_logits, rows, value=_NO_OBJECT), F.pad(raw.anchors, rows)
        )


class WholeGraph(nn.Module):
    """From uint8 `(B, H, W, bands)` images to `OUTPUTS` in their pixels; then `CANVAS`, `CANDIDATES` and `LOGITS`.

    Without `resize` the images must have the model's long side already. Sizes and positions are whole numbers
    throughout, which a runtime that lowers the precision leaves alone.
    """

    def __init__(self, detect: Detect, resize: bool = True) -> None:
        super().__init__()
        self.detect, self.resize = detect, resize

    def forward(self, images: Tensor, loose_canvas: Tensor | None = None) -> tuple[Tensor, ...]:
        """With `loose_canvas`, the network reads that instead of `CANVAS`, and the caller joins the two later."""
        pixels = images.float()  # first of all: TensorRT can do nothing else with uint8
        before = torch._shape_as_tensor(pixels)[1:3]
        after = fitted(before, self.detect.spec.preprocessing.size) if self.resize else before
        if self.resize:
            bands = len(self.detect.spec.preprocessing.bands)
            # Whole rows are blended, once as they are and once transposed: kernels are slow along few channels.
            for axis in (0, 1):
                pixels = _resample_rows(pixels, before[axis], after[axis], bands).transpose(1, 2)
            pixels = pixels.round()
        spare = _divide(after + PAD_MULTIPLE - 1, PAD_MULTIPLE) * PAD_MULTIPLE - after
        canvas = F.pad(pixels, (0, 0, 0, spare[1], 0, spare[0]), value=PAD_VALUE)  # type: ignore[arg-type]
        read = canvas if loose_canvas is None else loose_canvas
        (boxes, scores, labels), detections, raw = self.detect(read.permute(0, 3, 1, 2))
        whole, seen = (take(sides, torch.tensor([1, 0]), 0).float() for sides in (before, after))
        restore = _restore_oriented if self.detect.spec.geometry == "oriented" else _restore_upright
        boxes, visible = restore(boxes, whole / seen, whole)
        return boxes, scores * visible.float(), labels.int(), canvas, *detections, *raw


def fitted(sides: Tensor, size: int) -> Tensor:
    """`geometry.resize.fitted_shape` in whole numbers, with halves rounded to even as there."""
    longest = sides.max()
    doubled = 2 * sides * size + longest
    rounded = _divide(doubled, 2 * longest)
    is_half = (rounded * 2 * longest == doubled).long()
    return (rounded - is_half * (rounded - 2 * _divide(rounded, 2))).maximum(torch.tensor(1))


def _restore_upright(boxes: Tensor, factors: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes stretched by the x and y `factors` and cut to a `whole` width and height, and which have area left."""
    boxes = (boxes * torch.cat([factors, factors])).clamp(min=0).minimum(torch.cat([whole, whole]))
    return boxes, (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def _restore_oriented(rows: Tensor, factors: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    """`geometry.oriented.scale`, and which boxes reach into the image. They are not cut."""
    centres, width, height, angle = rows[..., :2] * factors, rows[..., 2:3], rows[..., 3:4], rows[..., 4:]
    angle = angle + (height > width).float() * (math.pi / 2)
    along = torch.cat([angle.cos(), angle.sin()], -1) * factors
    right, down = along[..., :1], along[..., 1:]
    stretch = (right * right + down * down).sqrt()
    length, width = width.maximum(height) * stretch, width.minimum(height) * factors[:1] * factors[1:] / stretch
    reach = (along.abs() * length + torch.cat([down, right], -1).abs() * width) / (2 * stretch)
    inside = (centres - reach < whole) & (centres + reach > 0)
    return torch.cat([centres, length, width, (down / right).atan()], -1), inside[..., 0] & inside[..., 1]


def _resample_rows(pixels: Tensor, before: Tensor, after: Tensor, bands: int) -> Tensor:
    """`geometry.resize.resize` along axis 1, to within one level.

    An output row is the mean under a window: as wide as the step when shrinking, and one row wide, which is linear
    interpolation, when enlarging. Positions count from the row above the image.
    """
    row, window = 2 * after, 2 * before.maximum(after)
    starts = (2 * torch.arange(after) + 1) * before + row - before.maximum(after)  # type: ignore[call-overload]
    taps = torch.arange(_divide(window + row - 1, row) + 1)[:, None]  # type: ignore[call-overload]
    sources, zero = _divide(starts, row) + taps, torch.tensor(0)
    covered = ((sources + 1) * row).minimum(starts + window) - (sources * row).maximum(starts)
    rows = take(pixels.flatten(2), (sources - 1).maximum(zero).minimum(before - 1), 1)
    blended = (rows * (covered.maximum(zero).float() / window.float())[..., None]).sum(1)
    return blended.reshape(pixels.shape[0], -1, pixels.shape[2], bands)


def _divide(a: Tensor, b: Tensor | int) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc")
