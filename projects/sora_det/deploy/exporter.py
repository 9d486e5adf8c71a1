"""Making float and INT8 exports of one network, and checking them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from sora_det.common.errors import UserError
from sora_det.compat.telemetry import require
from sora_det.deploy.check import Difference, check
from sora_det.deploy.converting import candidates_for, for_target, serialise, trace
from sora_det.deploy.int8 import quantise
from sora_det.deploy.tensorrt import check_limits
from sora_det.geometry.resize import Shape
from sora_det.inference.runtimes.int8_layers import Calibration
from sora_det.inference.runtimes.onnx_graphs import read_model
from sora_det.models.detectors.network import Network
from sora_det.models.fusion import fuse
from sora_det.models.size import measure
from sora_det.weights.exports import Details, Export
from sora_det.weights.spec import ModelSpec


class Exporter:
    """Traces `network`, which is unfused and in eval mode, and makes float and INT8 exports of it in memory.

    Args:
        path: where the graph is meant to go.
        nms: whether the graph ends with NMS. One of oriented boxes never does, as no standard operator can.
        frame, batch: the input's fixed height and width, and number of images. None leaves them free.
        fused: False only to measure what fusing gains.
    """

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        target: str,
        path: Path,
        *,
        nms: bool = True,
        frame: Shape | None = None,
        batch: int | None = None,
        fused: bool = True,
    ) -> None:
        one_stage, nms = network.kind == "one_stage", nms and spec.geometry != "oriented"
        if not network.fixed_shapes and target != "onnx":
            raise UserError(f"{target}: cannot run an R-CNN. Export it --to onnx, or run it in pytorch or onnxruntime.")
        require("openvino" if target == "openvino" else "onnxruntime")
        self._original, self._spec, self._path = network, spec, path
        self._network = fuse(network) if fused else network
        sizes: Any = measure(network, fused=self._network if fused else None)
        self._details = Details(target, one_stage, candidates_for(spec, target), nms, frame, batch, False, sizes)  # type: ignore[arg-type]
        self._traced = trace(self._network, spec, self._details)
        self._model = for_target(self._traced, spec, self._details)

    def in_float(self) -> Export:
        return serialise(self._model, self._spec, self._details, self._path)

    def in_int8(self, calibration: Calibration) -> Export:
        traced = quantise(self._traced, self._network, calibration, self._details.target)
        details = msgspec.structs.replace(self._details, int8=True)
        return serialise(for_target(traced, self._spec, details), self._spec, details, self._path)

    def check(self, export: Export) -> Difference:
        if self._details.target == "tensorrt":
            check_limits(read_model(export))
        return check(export, self._original)
