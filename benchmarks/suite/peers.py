"""The jobs of Ultralytics, SAHI and pycocotools, and the weights of both sides, whose making needs Ultralytics."""

from __future__ import annotations

import shutil
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import scoring
import torch
from fresh_weights import CONF, make_weights
from peer import offline_yolo

from sora_det.compat.telemetry import import_silently, silence_telemetry
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.resize import fitted_shape
from suite.jobs import CORES, Work, boxes, command

_MOST_BOXES = 500
# Ultralytics would leave one core idle, and OpenVINO would report its use.
_SET_UP = (
    "import sys; from sora_det.compat.telemetry import silence_telemetry; silence_telemetry(); "
    f"import ultralytics.utils; ultralytics.utils.NUM_THREADS = {CORES}; "
)
_CODE = {
    "yolo": "from ultralytics.cfg import entrypoint; entrypoint()",
    "script": "ultralytics.YOLO(sys.argv[1]).predict(sys.argv[2], imgsz=int(sys.argv[3]), device='cpu')",
    "pycocotools": (
        "import sys; from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval; "
        "truth = COCO(sys.argv[1]); scorer = COCOeval(truth, truth.loadRes(sys.argv[2]), 'bbox'); "
        f"scorer.params.maxDets = [1, 100, {scoring.DETECTIONS}]; scorer.evaluate(); scorer.accumulate()"
    ),
}


def prepare(root: Path) -> None:
    """Take Ultralytics offline, for its commands too, and import what the jobs would import on first use."""
    silence_telemetry()
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    offline_yolo("yolov8n.yaml", root)
    torch.set_num_threads(CORES)
    for name in ("torchvision", "matplotlib.pyplot", "sahi.predict", "pycocotools.cocoeval", "ultralytics.trackers"):
        import_module(name)
    for name, module in sys.modules.copy().items():
        if name.startswith("ultralytics.") and "NUM_THREADS" in vars(module):
            module.NUM_THREADS = CORES


def weights(data: Path, size: int, **load: Any) -> None:
    """An input: YOLOv9-s for both sides, calibrated on this data at this size."""
    split = open_dataset(data).split("val")
    make_weights(Path(), "s", split.paths[:2], split.classes, fitted_shape(tuple(split.shapes[0]), size), **load)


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


def val(model: Path, **settings: Any) -> Work:
    return lambda: _open(model).val(project=Path.cwd(), **settings)


def score(folder: Path) -> Work:
    return lambda: f"AP {scoring.time_peer('pycocotools', folder / 'truth.json', folder / 'results.json')[2]:.2f}"


def score_script(folder: Path) -> Work:
    return command(sys.executable, "-c", _CODE["pycocotools"], folder / "truth.json", folder / "results.json")


def detect(model: Path, photos: Path, **settings: Any) -> Work:
    """A call for each photo of a folder, once the first has been seen."""
    detector, paths = _open(model), sorted(photos.glob("*.jpg"))

    def count(path: Path) -> int:
        return len(detector.predict(path, conf=CONF, max_det=_MOST_BOXES, device="cpu", **settings)[0])

    count(paths[0])
    return lambda: boxes([count(path) for path in paths])


def tile(model: Path, photo: Path, sample: Path, tile: int) -> Work:
    from sahi import AutoDetectionModel
    from sahi.predict import get_prediction, get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=str(model), confidence_threshold=CONF, device="cpu", image_size=tile
    )
    get_prediction(str(sample), detector)
    return lambda: boxes(
        [len(get_sliced_prediction(str(photo), detector, tile, tile, verbose=0).object_prediction_list)]
    )


def predict(model: Path, source: Path, **settings: Any) -> Work:
    def work() -> str:
        results = _open(model).predict(source, project=Path.cwd(), stream=True, **settings)
        return f"{sum(map(len, results)):,} in all"

    return work


def track(model: Path, video: Path, imgsz: int) -> Work:
    settings = {"imgsz": imgsz, "conf": CONF, "device": "cpu", "tracker": "botsort.yaml", "stream": True}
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
