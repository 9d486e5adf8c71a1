"""What `Detector` asks of whatever runs a network. Nothing here needs torch until PyTorch weights are opened."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

import numpy as np

from sora_det.common.detections import Detections
from sora_det.common.errors import UserError
from sora_det.common.resize import Shape
from sora_det.common.spec import ModelSpec

if TYPE_CHECKING:
    from sora_det.models.weights import Weights

WeightsSource: TypeAlias = "str | os.PathLike[str] | Weights | Runtime | None"


@runtime_checkable
class Runtime(Protocol):
    """One network on one device.

    Attributes:
        lanes: how many threads should call `candidates` at once to keep the device busy.
    """

    spec: ModelSpec
    device: str
    lanes: int

    def enter_lane(self) -> None:
        """Called once by each of those threads, before its first pass."""

    def batch_size(self, shape: Shape) -> int:
        """How many inputs of this shape are best run together."""

    def candidates(self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int) -> list[Detections]:
        """Each image's best `limit` detections above `min_score`, best first, before NMS.

        The images are uint8 `(H, W, 3)`, RGB, and alike in shape. The runtime resizes them to `shape` and pads them.
        Boxes are float32, in pixels of the resized image.
        """


def open_runtimes(
    weights: WeightsSource | Sequence[WeightsSource], device: str | None, precision: str | None
) -> list[Runtime]:
    """A runtime for each weights file or checkpoint. None stands for the bundled weights."""
    members = weights if isinstance(weights, list | tuple) else [weights]
    if not members:
        raise UserError("weights: the list is empty. Name a weights file, or leave it out for the bundled ones.")
    return [each if isinstance(each, Runtime) else _open(each, device, precision) for each in members]


def _open(weights: object, device: str | None, precision: str | None) -> Runtime:
    from sora_det.inference.torch_runtime import TorchRuntime
    from sora_det.models.weights import Weights, load_weights

    if weights is None or isinstance(weights, str | os.PathLike):
        weights = load_weights(None if weights is None else Path(weights).expanduser())
    if not isinstance(weights, Weights):
        raise UserError(f"weights: a {type(weights).__name__} is not a set of weights. Give a weights file's path.")
    return TorchRuntime(weights.build(), weights.spec, device, precision)
