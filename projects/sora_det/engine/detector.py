"""The thin layer that makes one of our networks an MMDetection model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from sora_det.engine.data import Batch
from sora_det.engine.optim.ema import ModelEMA
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.engine.samples import read_ground_truth, stack_inputs, to_instances
from sora_det.engine.settings import plain
from sora_det.inference.detector import Detector
from sora_det.models.build import build_network
from sora_det.weights.files import SPEC_KEY
from sora_det.weights.spec import ModelSpec, Preprocessing


class AerialDetector(BaseModel):
    """Any architecture that `build_network` knows, with `loss` and `predict` on `DetDataSample`s.

    It trains fast on the batches of `AerialTrainingSet`, and also takes those of MMDetection's own pipelines.
    It predicts through `Detector`, on a fused copy, so it agrees with `sora-det predict`.

    Args:
        classes: the class names; the head follows them.
        size: the input's long side, in training and prediction.
        nms_iou, max_detections: the NMS settings that are stored with the weights.
        score_thr: the lowest score that `predict` returns.
        source_size: see `Preprocessing`.
        architecture: `backbone`, `neck`, `bbox_head` and so on.
    """

    def __init__(
        self,
        classes: Sequence[str],
        size: int = 640,
        nms_iou: float = 0.7,
        max_detections: int = 500,
        score_thr: float = 0.001,
        source_size: int | None = None,
        **architecture: Any,
    ) -> None:
        super().__init__()
        self.score_thr = score_thr
        self.average: ModelEMA | None = None
        self._deployed: Detector | None = None
        self._step: TrainingStep | None = None
        preprocessing = Preprocessing(size, source_size=source_size)
        spec = ModelSpec(plain(architecture), tuple(classes), preprocessing, nms_iou, max_detections)
        self._build(msgspec.json.decode(spec.to_json(), type=ModelSpec))

    def _build(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.network = build_network(spec.architecture, len(spec.classes))
        self.network.to(self.data_preprocessor.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def init_weights(self) -> None:
        """Our layers initialise themselves; MMDetection's parts are asked to."""
        for part in self.network.children():
            if callable(initialise := getattr(part, "init_weights", None)):
                initialise()

    def forward(self, inputs: Any, data_samples: Sequence[Any] = (), mode: str = "tensor") -> Any:
        """`inputs` are `(3, H, W)` BGR images from 0 to 255, as `PackDetInputs` leaves them.

        Besides MMDetection's three modes there is "raw": the loss of the network's own images and targets.
        """
        if mode == "raw":
            return self.network.loss(inputs, data_samples)
        if mode == "loss":
            return self.loss(inputs, data_samples)
        if mode == "predict":
            return self.predict(inputs, data_samples)
        return self.network(stack_inputs(inputs))

    def loss(self, inputs: Sequence[Tensor], data_samples: Sequence[Any]) -> dict[str, Tensor]:
        images = stack_inputs(inputs)
        targets = self.network.make_targets([read_ground_truth(sample) for sample in data_samples], images.shape[2:])
        return self.network.loss(images, [each.to(images.device) for each in targets])

    def predict(self, inputs: Sequence[Tensor], data_samples: Sequence[Any], rescale: bool = True) -> Sequence[Any]:
        images = (image.flip(0).permute(1, 2, 0).byte().contiguous().cpu().numpy() for image in inputs)
        for sample, detections in zip(data_samples, self.deployed.stream(images), strict=True):
            scale_factor = sample.get("scale_factor", (1, 1)) if rescale else (1, 1)
            sample.pred_instances = to_instances(detections.boxes, detections.scores, detections.labels, scale_factor)
        return data_samples

    def train_step(self, data: Any, optim_wrapper: Any, parallel: nn.Module | None = None) -> dict[str, Tensor]:
        """One iteration. `parallel` is the DDP wrapper around this model, if there is one."""
        if not isinstance(data, Batch):
            if not isinstance(optim_wrapper, SummingOptimWrapper):
                return super().train_step(data, optim_wrapper)
            data = Batch(stack_inputs(data["inputs"]), [read_ground_truth(sample) for sample in data["data_samples"]])
        if self._step is None:
            self._step = TrainingStep(self.network, optim_wrapper)
        return self._step(data, parallel)

    def deploy(self, **options: Any) -> None:
        """Predict from now on with a fused copy of the averaged weights, or else of the live ones.

        `options` are `Detector`'s. The weights that train are not touched.
        """
        network = self.network if self.average is None else self.average.network
        defaults = {"conf": self.score_thr, "tile": "off", "device": str(next(network.parameters()).device)}
        self._deployed = Detector.from_network(network, self.spec, **{**defaults, **options})

    @property
    def deployed(self) -> Detector:
        if self._deployed is None:
            self.deploy()
        assert self._deployed is not None
        return self._deployed

    def train(self, mode: bool = True) -> AerialDetector:
        if mode:
            self._deployed = None
        return super().train(mode)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> AerialDetector:
        self._deployed = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: Any, prefix: str, local_metadata: Mapping[str, Any], *rest: Any) -> None:
        """Become the detector that a checkpoint describes, so that a config for other classes cannot garble it."""
        self._deployed = None
        if SPEC_KEY in local_metadata:
            spec = ModelSpec.from_json(local_metadata[SPEC_KEY], "the checkpoint")
            if (spec.architecture, spec.classes) != (self.spec.architecture, self.spec.classes):
                self._build(spec)
            self.spec = spec
        super()._load_from_state_dict(state, prefix, local_metadata, *rest)
