"""The interface that training, prediction and export use of any detector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sora_det.models.heads.decode import Candidates
from sora_det.models.losses.targets import GroundTruth

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Network(nn.Module, ABC):
    """Images are `(B, in_channels, H, W)` from 0 to 255, best as uint8 with the channels last; 32 divides H and W.

    Attributes:
        kind: the name under which an architecture asks for this class.
        fixed_shapes: no shape depends on a value, so a trace of one image holds for all, as INT8 and TensorRT need.
        capturable: a CUDA graph can hold `candidates` and `loss`, and `make_targets` gives a list of `Targets`.
        half_precision: its weights can be cast to 16 bits for inference.
        geometry: "box", or "oriented" if its boxes are rows of five.
        bgr: the backbone takes the bands in reverse order.
    """

    kind: str
    geometry: Literal["box", "oriented"] = "box"
    fixed_shapes = capturable = half_precision = False
    in_channels, bgr = 3, False
    mean: Tensor | None
    std: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, None, persistent=False)  # the stored preprocessing holds them

    @abstractmethod
    def make_targets(self, ground_truths: Sequence[GroundTruth], shape: Sequence[int]) -> Sequence[Any]:
        """The host's share of the loss: a list of things with `.to(device)`, for images of this height and width."""

    @abstractmethod
    def loss(self, images: Tensor, targets: Sequence[Any]) -> dict[str, Tensor]:
        """Scalars to log. Those with "loss" in their name add up to the loss, which is a sum over the images."""

    @abstractmethod
    def candidates(self, images: Tensor, limit: int) -> Candidates:
        """Each image's best detections before NMS, `limit` at most. Padding, if any, has score 0."""

    def class_layers(self, other: Mapping[str, Tensor]) -> list[str]:
        """The modules that cannot be taken from `other`, the state of this architecture for other classes."""
        return []

    def set_normalisation(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """Each band's mean and deviation, on a scale from 0 to 1. None leaves the bands as they are."""
        device = next(self.parameters()).device
        self.mean, self.std = (
            None if values is None else torch.tensor(values, device="cpu" if device.type == "meta" else device)
            for values in (mean, std)
        )

    def normalise(self, images: Tensor) -> Tensor:
        """What the backbone takes: the bands divided by 255 and standardised, in the weights' precision."""
        dtype = next(self.parameters()).dtype
        images = images.to(torch.promote_types(dtype, torch.float32)) / 255
        if self.mean is not None and self.std is not None:
            images = (images - self.mean[:, None, None]) / self.std[:, None, None]
        return (images.flip(1) if self.bgr else images).to(dtype)


def total_loss(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack([value for name, value in terms.items() if "loss" in name]).sum()
