"""Our rewriter and task for mmdeploy. A deploy config names this module in `codebase_config.module`.

The graph is in mmdeploy's form for MMDetection: float32 `(B, 3, H, W)` in, and `dets` `(B, N, 5)` and `labels` out.
The input is RGB from 0 to 255, already resized and padded.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401  (RoIAlign would import it in the middle of the trace, which fails)
from mmdeploy.codebase.mmdet.deploy.object_detection import MMDET_TASK, ObjectDetection
from mmdeploy.codebase.mmdet.deploy.object_detection_model import End2EndModel
from mmdeploy.core import FUNCTION_REWRITER
from mmdeploy.utils import Task, get_backend, get_codebase_config, get_input_shape, is_dynamic_shape
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.compat import mmdeploy_repairs  # noqa: F401  (registers them)
from sora_det.compat.telemetry import silence_telemetry
from sora_det.deploy.converting import candidates_for
from sora_det.deploy.graph import NMS_FLOOR, Detect
from sora_det.geometry.resize import PAD_MULTIPLE, PAD_VALUE, fitted_shape, padded_shape, resize
from sora_det.media.images import read_image
from sora_det.models.fusion import fuse
from sora_det.weights.files import load_weights
from sora_det.weights.spec import RGB, ModelSpec, Preprocessing

_DETECTOR = "AerialDetector"
_PREPROCESSOR = {
    "type": "mmdet.DetDataPreprocessor",
    "bgr_to_rgb": True,
    "pad_size_divisor": PAD_MULTIPLE,
    "pad_value": PAD_VALUE,
}

silence_telemetry()


@FUNCTION_REWRITER.register_rewriter(f"sora_det.engine.detector.{_DETECTOR}.forward")
def aerial_detector__forward(self: Any, inputs: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """The limits are the model's own: mmdeploy's defaults would stop at 200 boxes of a class."""
    config = FUNCTION_REWRITER.get_context().cfg
    nms = get_codebase_config(config).get("with_nms", True)
    detect = Detect(self.network, self.spec, candidates_for(self.spec, get_backend(config).value), nms)
    boxes, scores, labels = detect.forward(inputs)[0]
    return torch.cat([boxes, scores[..., None]], -1), labels.int()


def spec_file(model_file: str | Path) -> Path:
    """Beside a backend's file: the checkpoint's size and classes, which may not be those of its config."""
    return Path(f"{model_file}.json")


def fixed_input(deploy_cfg: Any, size: int) -> Sequence[int] | None:
    """A static graph's width and height: its `input_shape`, else the square that holds any image at `size`."""
    return get_input_shape(deploy_cfg) or (None if is_dynamic_shape(deploy_cfg) else padded_shape((size, size)))


class AerialDetection(ObjectDetection):
    """mmdeploy's detection task for an `AerialDetector`, which resizes by itself and has no pipeline to read."""

    def __init__(self, model_cfg: Any, deploy_cfg: Any, device: str) -> None:
        super().__init__(model_cfg, deploy_cfg, device)
        self.size = model_cfg.model.get("size", Preprocessing().size)
        self.classes = tuple(model_cfg.model.classes)

    def build_pytorch_model(self, model_checkpoint: str | None = None, *_: Any, **__: Any) -> Any:
        """The model that the checkpoint describes, fused. It stays on the CPU, where mmdeploy traces."""
        if model_checkpoint is None:
            model = MODELS.build(self.model_cfg.model)
        else:
            weights = load_weights(model_checkpoint)
            model = MODELS.build({"type": _DETECTOR, "classes": weights.spec.classes, **weights.spec.architecture})
            model.network, model.spec = weights.build(), weights.spec
        if model.spec.preprocessing.bands != RGB or model.spec.preprocessing.value_range:
            raise UserError(
                f"{model_checkpoint}: needs other bands or values than mmdeploy's 8-bit RGB. Use `sora-det export`."
            )
        if model.spec.geometry == "oriented":
            raise UserError(
                f"{model_checkpoint}: gives oriented boxes, and mmdeploy's detection task holds only upright ones. "
                "Use `sora-det export`."
            )
        if not model.network.fixed_shapes and get_backend(self.deploy_cfg).value != "onnxruntime":
            raise UserError(f"{model_checkpoint}: an R-CNN is exported to ONNX only. Use an onnxruntime deploy config.")
        model.network = fuse(model.network, in_place=True)
        self._adopt(model.spec)
        return model.eval()

    def build_backend_model(self, model_files: Sequence[str], *_: Any, **__: Any) -> Any:
        if (file := spec_file(model_files[0])).is_file():
            self._adopt(ModelSpec.from_json(file.read_text("utf-8"), file))
        backend = get_backend(self.deploy_cfg)
        model = _ClippingModel(backend, model_files, self.device, self.deploy_cfg, self.model_cfg, dict(_PREPROCESSOR))
        return model.to(self.device).eval()

    def create_input(
        self, imgs: Any, input_shape: Sequence[int] | None = None, data_preprocessor: Any = None
    ) -> tuple[dict[str, Any], Any]:
        """Paths or BGR arrays. With a static `input_shape` (width, height), an image shrinks further if it must."""
        data: dict[str, Any] = {"inputs": [], "data_samples": []}
        input_shape = input_shape or fixed_input(self.deploy_cfg, self.size)
        for image in imgs if isinstance(imgs, list | tuple) else [imgs]:
            pixels = image if isinstance(image, np.ndarray) else read_image(image)[..., ::-1]
            whole = pixels.shape[:2]
            shape = canvas = fitted_shape(whole, self.size)
            if input_shape is not None:
                canvas = input_shape[1], input_shape[0]
                room = min(side * max(whole) // length for side, length in zip(canvas, whole, strict=True))
                shape = shape if shape[0] <= canvas[0] and shape[1] <= canvas[1] else fitted_shape(whole, room)
            padded = np.full((*canvas, 3), PAD_VALUE, np.uint8)
            padded[: shape[0], : shape[1]] = resize(np.ascontiguousarray(pixels), shape)
            facts = {"ori_shape": whole, "img_shape": shape, "scale_factor": (shape[1] / whole[1], shape[0] / whole[0])}
            data["inputs"].append(torch.from_numpy(padded).permute(2, 0, 1))
            data["data_samples"].append(DetDataSample(metainfo=facts))
        if data_preprocessor is None:
            return data, data["inputs"]
        data = MODELS.build(dict(_PREPROCESSOR))(data)
        return data, data["inputs"]

    def get_visualizer(self, name: str, save_dir: str) -> Any:
        from mmdet.visualization import DetLocalVisualizer

        visualizer = DetLocalVisualizer(name)
        visualizer.dataset_meta = {"classes": self.classes}
        return visualizer

    def get_preprocess(self, *_: Any, **__: Any) -> list[dict[str, Any]]:
        """For mmdeploy's SDK."""
        fixed = fixed_input(self.deploy_cfg, self.size)
        padding = {"size": list(fixed)} if fixed else {"size_divisor": PAD_MULTIPLE}
        sides = [min(side, self.size) for side in fixed or (self.size, self.size)]
        return [
            {"type": "LoadImageFromFile"},
            {"type": "Resize", "size": sides, "keep_ratio": True, "interpolation": "area"},
            {"type": "Normalize", "to_rgb": True, "mean": [0, 0, 0], "std": [1, 1, 1]},
            {"type": "Pad", **padding, "pad_val": PAD_VALUE},
            {"type": "DefaultFormatBundle"},
            {"type": "Collect", "keys": ["img"], "meta_keys": ["ori_shape", "img_shape", "scale_factor"]},
        ]

    def get_postprocess(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {"type": "ResizeBBox", "params": {"score_thr": NMS_FLOOR, "min_bbox_size": 0}}

    def get_model_name(self, *_: Any, **__: Any) -> str:
        return _DETECTOR.lower()

    def _adopt(self, spec: ModelSpec) -> None:
        self.size, self.classes = spec.preprocessing.size, spec.classes


class _ClippingModel(End2EndModel):
    """mmdeploy leaves boxes reaching into the padding."""

    def forward(self, inputs: Tensor, data_samples: list[Any], mode: str = "predict", **options: Any) -> list[Any]:
        for sample in super().forward(inputs, data_samples, mode, **options):
            detections = sample.pred_instances
            detections.bboxes = detections.bboxes.clamp(min=0).minimum(
                detections.bboxes.new_tensor(sample.ori_shape[::-1] * 2)
            )
            detections.labels = detections.labels.long()
            sample.pred_instances = detections[(detections.bboxes[:, 2:] > detections.bboxes[:, :2]).all(1)]
        return data_samples


def is_ours(model_cfg: Any) -> bool:
    kind = model_cfg.model.type
    return getattr(kind, "__name__", kind).rpartition(".")[2] == _DETECTOR


@MMDET_TASK.register_module(Task.OBJECT_DETECTION.value, force=True)
def _choose_task(model_cfg: Any, deploy_cfg: Any, device: str) -> ObjectDetection:
    """Other detectors in this process keep mmdeploy's own task."""
    return (AerialDetection if is_ours(model_cfg) else ObjectDetection)(model_cfg, deploy_cfg, device)
