"""The jobs of Ultralytics and SAHI."""

from __future__ import annotations

import shutil
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from peer import offline_yolo

from sora_det.compat.telemetry import import_silently, silence_telemetry
from suite import weights as fresh
from suite.jobs import CORES, Iterations, Work, boxes, command

_MOST_BOXES = 500
# Ultralytics would leave one core idle, and OpenVINO would report its use.
_SET_UP = (
    "import sys; from sora_det.compat.telemetry import silence_telemetry; silence_telemetry(); "
    f"import ultralytics.utils; ultralytics.utils.NUM_THREADS = {CORES}; "
)
_CODE = {
    "yolo": "from ultralytics.cfg import entrypoint; entrypoint()",
    "script": "ultralytics.YOLO(sys.argv[1]).predict(sys.argv[2], imgsz=int(sys.argv[3]), device='cpu')",
}


def prepare(root: Path) -> None:
    """Take Ultralytics offline, for its commands too, and import what the jobs would import on first use."""
    silence_telemetry()
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    offline_yolo("yolov8n.yaml", root)
    torch.set_num_threads(CORES)
    for name in ("torchvision", "matplotlib.pyplot", "sahi.predict", "ultralytics.trackers"):
        with suppress(ImportError):
            import_module(name)
    for name, module in sys.modules.copy().items():
        if name.startswith("ultralytics.") and "NUM_THREADS" in vars(module):
            module.NUM_THREADS = CORES


weights = fresh.theirs


def yolo(*words: str, **settings: object) -> Work:
    pairs = (f"{key}={value}" for key, value in settings.items())
    return command(
        sys.executable, "-c", _SET_UP + _CODE["yolo"], *words, *pairs, *[f"project={Path.cwd()}"] * bool(settings)
    )


def script(model: Path, photo: Path, size: int) -> Work:
    return command(sys.executable, "-c", _SET_UP + _CODE["script"], model, photo, size)


def index(data: Path, again: bool = False) -> Work:
    from ultralytics.data.dataset import YOLODataset

    def work() -> str:
        described = {"names": dict(enumerate("abcdefghij")), "channels": 3}
        labels = YOLODataset(str(data / "images"), data=described, augment=False).labels
        return f"{sum(len(each['cls']) for each in labels):,} objects"

    if not again:
        (data / "labels.cache").unlink(missing_ok=True)
    elif not (data / "labels.cache").exists():
        work()
    return work


def train(model: Path, **settings: Any) -> Work:
    return lambda: _open(model).train(project=Path.cwd(), **settings)


def steady(
    data: Path, *, size: int, batch: int, step: int, warmup: int, timed: int, device: str, **settings: Any
) -> Work:
    """As `ours.steady`, for YOLOv9-s."""
    model, iterations = _open(Path("yolov9s.yaml")), Iterations(warmup, timed, batch)
    model.add_callback("on_train_batch_end", iterations)
    settings |= {"imgsz": size, "batch": batch, "nbs": step, "device": device, "optimizer": "SGD", "warmup_epochs": 0}
    return iterations.of(
        lambda: model.train(data=data / "data.yaml", val=False, plots=False, project=Path.cwd(), **settings)
    )


def val(model: Path, **settings: Any) -> Work:
    return lambda: _open(model).val(project=Path.cwd(), **settings)


def detect(model: Path, photos: Path, *, device: str = "cpu", stream: bool = False, **settings: Any) -> Work:
    """A call for each photo of a folder, or one for all, after a warm-up."""
    detector, paths = _open(model), sorted(photos.glob("*.jpg"))
    settings |= {"conf": fresh.CONF, "max_det": _MOST_BOXES, "device": device}

    def count(paths: list[Path]) -> str:
        sources = [photos] if stream else paths
        return boxes([len(each) for source in sources for each in detector.predict(source, stream=stream, **settings)])

    count(paths[:1] if device == "cpu" else paths)
    return lambda: count(paths)


def tile(model: Path, photo: Path, sample: Path, tile: int, *, calls: int = 1, device: str = "cpu") -> Work:
    from sahi import AutoDetectionModel
    from sahi.predict import get_prediction, get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(model), confidence_threshold=fresh.CONF, device=device, image_size=tile
    )

    def count() -> int:
        return len(get_sliced_prediction(str(photo), detector, tile, tile, verbose=0).object_prediction_list)

    get_prediction(str(sample), detector)
    if device != "cpu":
        count()
    return lambda: boxes([count() for _ in range(calls)])


def predict(model: Path, source: Path, **settings: Any) -> Work:
    def work() -> str:
        results = _open(model).predict(source, project=Path.cwd(), stream=True, **settings)
        return f"{sum(map(len, results)):,} in all"

    return work


def track(model: Path, video: Path, imgsz: int) -> Work:
    settings = {"imgsz": imgsz, "conf": fresh.CONF, "device": "cpu", "tracker": "botsort.yaml", "stream": True}
    return lambda: boxes([len(each) for each in _open(model).track(video, **settings)])


def export(model: Path, **settings: Any) -> Work:
    for name in (settings["format"], *["onnxslim"] * (settings["format"] == "onnx"), *["nncf"] * ("data" in settings)):
        import_silently(name)
    shutil.copy(model, ".")  # it writes beside the weights
    return lambda: Path(_open(Path(model.name)).export(**settings))


def export_command(model: Path, **settings: Any) -> Work:
    return yolo("export", model=shutil.copy(model, "."), **settings)


def _open(model: Path) -> Any:
    from ultralytics import YOLO

    return YOLO(model, task="detect")
