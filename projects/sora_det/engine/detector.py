"""The thin layer that makes one of our networks an MMDetection model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from sora_det.engine.architecture import backbone_input, buildable, read_preprocessor, same_layers, without
from sora_det.engine.data import Batch
from sora_det.engine.initialisation import initialise
from sora_det.engine.optim.ema import ModelEMA
from sora_det.engine.optim.step import TrainingStep
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.engine.settings import plain
from sora_det.inference.detector import Detector
from sora_det.models.build import build_network, network_kind, oriented_architecture
from sora_det.models.detectors.network import Network
from sora_det.models.heads.decode import MAX_CANDIDATES
from sora_det.models.samples import Postprocessing, read_ground_truth, stack_inputs, to_instances
from sora_det.weights.spec import RGB, SPEC_KEY, ModelSpec, Preprocessing

logger = logging.getLogger("sora_det")


class AerialDetector(BaseModel):
    """Any architecture that `build_network` knows, with `loss` and `predict` on `DetDataSample`s.

    It trains fast on the batches of `AerialTrainingSet`, and also takes those of MMDetection's own pipelines.
    It predicts through `Detector`, on a fused copy, so it agrees with `sora-det predict`. An image that a pipeline
    has resized is seen at that size.

    Args:
        classes: the class names; the head follows them.
        size: the input's long side, in training and prediction.
        nms_iou, max_detections: the NMS settings that are stored with the weights.
        score_thr: the lowest score that `predict` returns.
        source_size: see `Preprocessing`.
        preprocessing: other fields of `Preprocessing`. Without a mean, an MMDetection backbone gets its usual one.
        geometry: "box", "point" or "oriented"; by default the head's. Our head, assigner and loss follow it.
        data_preprocessor: MMDetection's way to give the mean, the deviation and the order of the colours.
        test_cfg: MMDetection's way to give the NMS settings; for an R-CNN, under `rcnn`.
        init_cfg: MMDetection's, for the whole network. Each part may have its own.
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
        preprocessing: Mapping[str, Any] | None = None,
        geometry: str | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        init_cfg: Any = None,
        **architecture: Any,
    ) -> None:
        super().__init__()
        self.average: ModelEMA | None = None
        self._deployed: Detector | None = None
        self._step: TrainingStep | None = None
        self._init_cfg = buildable(init_cfg)
        parts, self.test_cfg = buildable(architecture), buildable(test_cfg or {})
        if geometry is not None:
            parts = oriented_architecture(parts, geometry == "oriented")
        if network_kind(parts) == "two_stage":
            parts["test_cfg"] = self.test_cfg
            self.test_cfg = self.test_cfg.pop("rcnn", {})
        elif parts.pop("train_cfg", None):
            raise ValueError("model.train_cfg is an R-CNN's; set model.bbox_head.assigner and .loss instead")

        fields = {"size": size, "source_size": source_size, **msgspec.to_builtins(plain(preprocessing or {}))}
        if unknown := set(fields) - set(Preprocessing.__struct_fields__):
            raise ValueError(f"model.preprocessing has no field {', '.join(sorted(unknown))}")
        bands = tuple(fields.get("bands", RGB))
        if data_preprocessor is None and fields.get("mean") is None and bands == RGB:
            data_preprocessor = backbone_input(parts.get("backbone", {}))
        if data_preprocessor is not None:
            statistics, bgr = read_preprocessor(data_preprocessor, len(bands))
            fields, parts = fields | statistics, {**parts, **({"bgr": True} if bgr else {})}

        self._defaults = Postprocessing(score_thr, nms_iou, max_detections)
        limits = self._defaults.updated(self.test_cfg, 1)
        described = {"architecture": without(plain(parts)), "classes": list(classes), "preprocessing": fields}
        described |= {"nms_iou": limits.nms_iou, "max_detections": limits.max_per_img, "geometry": geometry or "box"}
        self._build(msgspec.convert(described, ModelSpec), parts)
        if geometry is None:
            self.update_spec(geometry=self.network.geometry)
        elif (geometry == "oriented") != (self.network.geometry == "oriented"):
            raise ValueError(
                f"model.geometry is {geometry!r}, which this network cannot give. Oriented boxes need a one-stage "
                "network whose head is a DFLHead or derives from OrientedDFLHead"
            )

    def _build(self, spec: ModelSpec, parts: Mapping[str, Any] | None = None) -> None:
        """From the config's own `parts`, or else from the description, which may be a stranger's."""
        self.spec = spec
        architecture = spec.architecture if parts is None else parts
        self.network = build_network(architecture, len(spec.classes), spec.preprocessing, trusted=parts is not None)
        self.network.to(self.data_preprocessor.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def update_spec(self, **fields: Any) -> None:
        self.spec = msgspec.structs.replace(self.spec, **fields)

    def adopt_normalisation(self, source: ModelSpec) -> None:
        """Standardise the input as the weights that `source` describes expect it. Further bands keep their own."""
        ours, theirs = self.spec.preprocessing, source.preprocessing
        if ours.bands == theirs.bands:
            self.network.bgr = source.architecture.get("bgr", False)
            self.network.set_normalisation(theirs.mean, theirs.std)
            layers = without(self.spec.architecture, ("bgr",))
            self.update_spec(
                architecture={**layers, "bgr": True} if self.network.bgr else layers,
                preprocessing=msgspec.structs.replace(ours, mean=theirs.mean, std=theirs.std),
            )

    @property
    def postprocessing(self) -> Postprocessing:
        """The stored NMS settings, under those of the config's `test_cfg`."""
        stored = self._defaults._replace(nms_iou=self.spec.nms_iou, max_per_img=self.spec.max_detections)
        head = getattr(self.network, "head", None)
        return stored.updated(self.test_cfg, len(head.strides) if head else 1)

    def init_weights(self) -> None:
        """Our layers initialise themselves; other parts are asked to, and each `init_cfg` is applied."""
        initialise(self.network, self._init_cfg, self.spec.classes)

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
        if any("scale_factor" in sample for sample in data_samples):
            network, settings = self.averaged, self.postprocessing
            with torch.no_grad():
                candidates = network.candidates(stack_inputs(inputs), settings.candidates)
            results = settings.apply(candidates, data_samples, rescale)
        else:
            images = (stack_inputs([x])[0, :, : x.shape[1], : x.shape[2]].permute(1, 2, 0) for x in inputs)
            detected = self.deployed.stream(image.byte().contiguous().cpu().numpy() for image in images)
            results = [to_instances(each.boxes, each.scores, each.labels) for each in detected]
        for sample, instances in zip(data_samples, results, strict=True):
            for truth in (sample.get(name) for name in ("gt_instances", "ignored_instances")):
                if truth is not None and "bboxes" in truth:  # as `DetDataPreprocessor` leaves them for the visualizer
                    truth.bboxes = getattr(truth.bboxes, "tensor", truth.bboxes)
            sample.pred_instances = instances
            sample.set_metainfo({"classes": self.spec.classes, "geometry": self.spec.geometry})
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

    @property
    def averaged(self) -> Network:
        """The EMA of the network if one is kept, else the network."""
        return self.network if self.average is None else self.average.network

    def deploy(self, **options: Any) -> None:
        """Predict from now on with a fused copy of the averaged weights, or else of the live ones.

        `options` are `Detector`'s. The weights that train are not touched.
        """
        network, settings = self.averaged, self.postprocessing
        if settings.min_bbox_size > 0 or settings.candidates < MAX_CANDIDATES:
            logger.warning("test_cfg's nms_pre and min_bbox_size apply only where a pipeline resizes the images.")
        spec = msgspec.structs.replace(self.spec, nms_iou=settings.nms_iou, max_detections=settings.max_per_img)
        defaults = {"conf": settings.score_thr, "device": str(next(network.parameters()).device), "scoring": True}
        self._deployed = Detector.from_network(network, spec, **{**defaults, **options})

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
            alike = (spec.classes, spec.preprocessing.bands) == (self.spec.classes, self.spec.preprocessing.bands)
            if not (alike and same_layers(spec.architecture, self.spec.architecture)):
                self._build(spec)
            self.adopt_normalisation(spec)
            self.spec = spec
        super()._load_from_state_dict(state, prefix, local_metadata, *rest)
