"""What `Detector` asks of whatever runs a network. Nothing here needs torch until PyTorch weights are opened."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

import numpy as np

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import Shape
from sora_det.inference.runtimes.selection import open_model
from sora_det.inference.runtimes.table import RUNTIMES
from sora_det.inference.skipping.runtime import with_skipping
from sora_det.weights.exports import Export, export_file, load_export
from sora_det.weights.spec import ModelSpec, weights_path
from sora_det.weights.ultralytics import refuse_pickled_model

if TYPE_CHECKING:
    from sora_det.weights.files import Weights

Model: TypeAlias = "Weights | Export"
WeightsSource: TypeAlias = "str | os.PathLike[str] | Model | Runtime | None"


@runtime_checkable
class Runtime(Protocol):
    """One network on one device.

    Attributes:
        streams: how many threads should call `candidates` at once to keep the device busy.
    """

    spec: ModelSpec
    device: str
    streams: int

    def enter_stream(self) -> None:
        """Called once by each of those threads, before its first pass."""

    def batch_size(self, shape: Shape) -> int:
        """How many inputs of this shape are best run together."""

    def candidates(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        """Each image's detections above `min_score`, best first, before NMS: the best `limit`, or with None all.

        The images are uint8 `(H, W, bands)`, and alike in shape. The runtime resizes them to `shape` and pads them.
        Boxes are float32, in pixels of the resized image.
        """


def open_runtimes(
    weights: WeightsSource | Sequence[WeightsSource],
    device: str | None,
    precision: str | None,
    runtime: str | None = None,
    *,
    skip: bool | None = None,
    int8: bool = True,
) -> list[Runtime]:
    """A runtime for each weights file, checkpoint or exported model. None stands for the bundled weights.

    `skip` is as `with_skipping` takes it. Without `int8`, the weights' calibration is not used.
    """
    members = weights if isinstance(weights, list | tuple) else [weights]
    if not members:
        raise UserError("weights: the list is empty. Name a weights file, or leave it out for the bundled ones.")
    if runtime not in (None, *RUNTIMES):
        raise UserError(f"runtime {runtime!r}: is unknown. Choose from {', '.join(RUNTIMES)}.")

    def start(model: Model) -> Runtime:
        model = model if int8 or isinstance(model, Export) else model.without("int8")
        return with_skipping(open_model(model, device, precision, runtime), model, skip)

    return [each if isinstance(each, Runtime) else start(_as_model(each)) for each in members]


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """Read a weights file, a checkpoint or an exported model; by default the bundled weights."""
    path = weights_path(path)
    if file := export_file(path):
        return load_export(file)
    refuse_pickled_model(path)
    if find_spec("torch") is None:
        raise UserError(
            f"{path}: needs PyTorch, which is not installed. Give a model from `sora-det export`, "
            "or install SORA-DET in full."
        )
    from sora_det.weights.files import load_weights

    return load_weights(path)


def measure_model(model: Model) -> dict[str, float]:
    """`models.size.measure`, which our exports carry with them. Of another's export only `params_fused` is known."""
    if isinstance(model, Export):
        return {**model.details.sizes}  # type: ignore[dict-item]
    from sora_det.models.size import measure

    return measure(model.build())


def _as_model(weights: object) -> Model:
    if weights is None or isinstance(weights, str | os.PathLike):
        weights = load_model(weights)
    if not isinstance(weights, Export):
        from sora_det.weights.files import Weights

        if not isinstance(weights, Weights):
            raise UserError(f"weights: a {type(weights).__name__} is not a set of weights. Give a weights file's path.")
    return weights
