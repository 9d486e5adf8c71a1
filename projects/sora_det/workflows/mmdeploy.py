"""tools/deploy.py: mmdeploy's conversion, and then its inference beside the original."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently, require
from sora_det.deploy.check import compare_end_to_end
from sora_det.deploy.tensorrt import check_limits
from sora_det.engine.config import load_config
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import PAD_MULTIPLE
from sora_det.inference.ensemble import DEFAULT_CONF
from sora_det.inference.runtimes.onnx_providers import CUDA
from sora_det.media.images import read_image, write_jpeg
from sora_det.models.precision import choose_device
from sora_det.visualization.drawing import draw_detections
from sora_det.weights.exports import export_file
from sora_det.weights.files import Weights, load_weights

logger = logging.getLogger("sora_det")

_TASK = "sora_det.deploy.mmdeploy_task"


def convert(
    deploy_cfg: str | Path,
    model_cfg: str | Path,
    checkpoint: str | Path,
    image: str | Path,
    *,
    work_dir: str | Path = ".",
    test_images: Sequence[str | Path] = (),
    device: str = "cpu",
    log_level: str = "WARNING",
    show: bool = False,
    dump_info: bool = False,
) -> list[Path]:
    """Convert, check and draw. Returns the backend's files, which are put in `work_dir` only if the check passes."""
    import_silently("mmdeploy")
    from mmdeploy.apis import torch2onnx
    from mmdeploy.apis.utils import to_backend
    from mmdeploy.utils import get_backend, get_ir_config, get_root_logger

    get_root_logger().setLevel(log_level)
    if export_file(checkpoint):
        raise UserError(f"{checkpoint}: is an export already. Give the weights that it was made from.")
    model, deploy, weights = load_config(model_cfg), load_deploy_config(deploy_cfg), load_weights(checkpoint)
    task = import_module(_TASK)
    if not task.is_ours(model):
        raise UserError(f"{model.filename}: its model is not an AerialDetector. Use mmdeploy's own tools for it.")
    backend, name = get_backend(deploy).value, Path(get_ir_config(deploy).get("save_file", "end2end.onnx")).stem
    device = str(choose_device(device))
    _check_backend(deploy, backend, device)
    pictures = [read_image(path) for path in (image, *test_images)]
    model.model.size = weights.spec.preprocessing.size
    if backend == "tensorrt" and (sides := task.fixed_input(deploy, model.model.size)):
        _fix_profile(deploy, *sides)
    folder = Path(work_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".deploy.", dir=folder)
    except OSError as error:
        raise UserError(f"{folder}: cannot be written ({error.strerror}). Choose another --work-dir.") from error

    with staging as scratch:
        torch2onnx(pictures[0][..., ::-1], scratch, f"{name}.onnx", deploy, model, str(checkpoint), device)
        graph = Path(scratch, f"{name}.onnx")
        if backend == "tensorrt":
            check_limits(import_silently("onnx").load(graph))
        files = to_backend(
            backend, [str(graph)], scratch, deploy, log_level=logging.getLevelName(log_level), device=device
        )
        for model_file in (graph, files[0]):
            task.spec_file(model_file).write_text(weights.spec.to_json(), "utf-8")
        drawings = _check_and_draw(deploy, model, files, weights, pictures, device)
        for source, drawing in zip((backend, "pytorch"), drawings, strict=True):
            write_jpeg(Path(scratch, f"output_{source}.jpg"), drawing)
        if dump_info:
            import_module("mmdeploy.backend.sdk.export_info").export2SDK(
                deploy, model, scratch, str(checkpoint), device
            )
        for file in Path(scratch).iterdir():
            file.replace(folder / file.name)
    if show:
        from PIL import Image

        Image.fromarray(np.hstack(drawings)).show()
    return [folder / Path(file).name for file in files]


def load_deploy_config(name: str | Path) -> Config:
    """A file, or the name of one in configs/deploy. One that was written for MMDetection gets our module added."""
    folder = Path(str(import_module("sora_det.configs").__file__)).parent / "deploy"
    shipped = {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
    path = Path(name) if Path(name).is_file() else shipped.get(str(name))
    if path is None:
        raise UserError(f"{name}: is neither a file nor a shipped deploy config. Try {', '.join(shipped)}.")
    try:
        config = Config.fromfile(path)
        codebase, _ = config.codebase_config, config.backend_config.type
        fixed = config.onnx_config.get("input_shape") or ()
    except Exception as error:  # a config is a program, and can raise anything
        raise UserError(f"{path}: is not a deploy config ({error}). Start from one in configs/deploy.") from error
    if any(side % PAD_MULTIPLE for side in fixed):
        raise UserError(f"{path}: its input_shape is {fixed}. Give a width and height that {PAD_MULTIPLE} divides.")
    if config.onnx_config.get("opset_version", 11) < 17:
        raise UserError(f"{path}: its opset_version is too low for these graphs. Set onnx_config.opset_version = 17.")
    codebase.module = list(dict.fromkeys(["sora_det.registry", _TASK, *codebase.get("module", [])]))
    return config


def _check_backend(deploy: Config, backend: str, device: str) -> None:
    """Say before the tracing what would otherwise end in a traceback after it."""
    from mmdeploy.backend.base import get_backend_manager

    if backend in ("tensorrt", "openvino") and (device != "cpu") != (backend == "tensorrt"):
        raise UserError(f"--device {device}: does not suit {backend}. TensorRT takes cuda:N, and OpenVINO cpu.")
    if not get_backend_manager(backend).is_available():
        raise UserError(f"{deploy.filename}: needs {backend}, which is not installed. Install it, or use another.")
    if backend == "tensorrt":
        if not hasattr(import_module("tensorrt").ICudaEngine, "get_binding_index"):
            raise UserError(
                f"{deploy.filename}: mmdeploy runs engines through calls that TensorRT 10 removed. Install "
                "TensorRT 8.6, or use: sora-det export --to tensorrt"
            )
        if device != "cuda:0":
            require("pycuda")
    if backend == "onnxruntime" and device != "cpu" and CUDA not in import_silently(backend).get_available_providers():
        raise UserError(f"--device {device}: needs onnxruntime-gpu in place of onnxruntime. Or leave --device out.")


def _fix_profile(deploy: Config, width: int, height: int) -> None:
    """TensorRT must be told the static graph's own sides."""
    for shapes in deploy.backend_config.model_inputs[0]["input_shapes"].values():
        shapes.update({name: (*shape[:2], height, width) for name, shape in shapes.items()})


def _check_and_draw(
    deploy: Config, model: Config, files: Sequence[str], weights: Weights, pictures: Sequence[np.ndarray], device: str
) -> list[np.ndarray]:
    """What the backend and the original find in the last picture, drawn."""
    from mmdeploy.apis import build_task_processor
    from mmdeploy.utils import get_common_config, get_input_shape

    processor = build_task_processor(model, deploy, device)
    converted, original = processor.build_backend_model(files), weights.build()
    options: dict[str, Any] = {
        "backend": deploy.backend_config.type,
        "nms": deploy.codebase_config.get("with_nms", True),
    }
    is_float32 = not any(get_common_config(deploy).get(mode) for mode in ("fp16_mode", "int8_mode"))
    for picture in pictures:
        data, _ = processor.create_input(picture[..., ::-1], get_input_shape(deploy))
        batch = converted.data_preprocessor(data)
        [sample] = converted(**batch)
        rows = sample.pred_instances.cpu().numpy()
        detections = Detections(rows.bboxes, rows.scores, rows.labels, weights.spec.classes)
        seen = batch["inputs"].cpu(), sample.img_shape, sample.ori_shape
        wanted, difference = compare_end_to_end(original, weights.spec, *seen, detections, **options)
        summary = f"{difference.pixels:.2g} px and {difference.score:.2g} in score"
        if is_float32 and not difference.is_small:
            raise UserError(f"The converted model differs from {weights.path} by {summary}, and was not written.")
        if len(wanted):
            logger.info("The converted model is within %s of the original.", summary)
        else:
            logger.warning("The original finds nothing in an image, so that checks no box. Add one with --test-img.")
    return [draw_detections(picture, each[each.scores >= DEFAULT_CONF]) for each in (detections, wanted)]
