"""SORA-DET's jobs."""

from __future__ import annotations

import compileall
import json
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from indexing import SETTLING_SECONDS

from sora_det import Detector
from sora_det.compat.telemetry import import_silently
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation import protocols
from sora_det.evaluation.record import write_record
from sora_det.evaluation.results import read_results
from sora_det.inference.video import detect_video
from sora_det.visualization.report import write_report
from sora_det.workflows import compare as comparing
from sora_det.workflows import export as exporting
from sora_det.workflows import predict as predicting
from sora_det.workflows import test as testing
from sora_det.workflows import train as training
from sora_det.workflows import train_classifier as classifying
from sora_det.workflows.inspect import inspect_dataset
from sora_det.workflows.score import score_results
from sora_det.workflows.table import make_tables
from suite.jobs import Work, boxes, command

_TOOLS = Path(__file__).parents[2] / "tools"


def prepare(_: Path) -> None:
    """Compile the package, as installing it does, and import what the jobs would import on first use."""
    compileall.compile_dir(import_module("sora_det").__path__[0], quiet=2)
    for name in ("sora_det.registry", "sora_det.deploy.exporter", "trackers"):
        import_module(name)
    import_silently("onnxruntime")


def sora_det(*arguments: object) -> Work:
    return command(Path(sys.executable).with_name("sora-det"), *arguments)


def tool(name: str, *arguments: object) -> Work:
    return command(sys.executable, _TOOLS / name, *arguments)


def script(weights: Path, photo: Path) -> Work:
    code = "import sys; from sora_det import Detector; Detector(sys.argv[1], device='cpu')(sys.argv[2])"
    return command(sys.executable, "-c", code, weights, photo)


def index(data: Path, again: bool = False) -> Work:
    def work() -> str:
        return f"{len(open_dataset(data).split().boxes):,} objects"

    if again:
        time.sleep(max(SETTLING_SECONDS - (time.time() - (data / "labels").stat().st_mtime), 0))
        work()
    return work


def inspect(data: Path) -> Work:
    return lambda: inspect_dataset(data, size=416)


def train(config: str, data: Path, options: tuple[tuple[str, Any], ...], **settings: Any) -> Work:
    return lambda: training.train(config, data, work_dir="run", device="cpu", options=dict(options), **settings)


def train_classifier(data: Path) -> Work:
    return lambda: f"{classifying.train_classifier(data, 'crops.safetensors', epochs=1, device='cpu').crops:,} crops"


def test(weights: Path, data: Path) -> Work:
    return lambda: testing.test([weights], data, protocol="ultralytics", out="run", device="cpu")


def score(data: Path, results: Path, protocol: str = "coco", **options: Any) -> Work:
    return lambda: f"AP {score_results(data, results, protocol=protocol, **options).summary['AP']:.2f}"


def report(data: Path, results: Path) -> Work:
    split = open_dataset(data).split("val")
    found = read_results(results, split)
    scores = protocols.score(split, found, warn=False)
    return lambda: write_report("report.html", title="Run", split=split, detections=found, scores=scores)


def runs(data: Path, results: Path, count: int) -> None:
    """An input: the records of so many runs, in folders named by their numbers."""
    split = open_dataset(data).split("val")
    found = read_results(results, split)
    scores = protocols.score(split, found, "ultralytics", warn=False)
    for run in range(count):
        sizes = {"size": 640, "params_fused": (run + 1) * 10**6, "gflops": 20 + run, "latency_ms": 30 + run}
        write_record(str(run), f"run {run}", split, found, scores, {"device": "cpu", **sizes})


def table(folder: Path, count: int) -> Work:
    return lambda: make_tables([folder / str(run) for run in range(count)], out="tables")


def compare(photo: Path, weights: tuple[Path, ...]) -> Work:
    return lambda: comparing.compare([photo], weights, out="sheets", features="neck", device="cpu")


def detect(weights: Any, photos: Path, **options: Any) -> Work:
    """A call for each photo of a folder, once the first has been seen."""
    detector, paths = Detector(weights, device="cpu", **{"tile": "off", **options}), sorted(photos.glob("*.jpg"))
    detector(paths[0])
    return lambda: boxes([len(detector(path)) for path in paths])


def tile(weights: Path, photo: Path, sample: Path, tile: int | str) -> Work:
    detector = Detector(weights, device="cpu", tile=tile)
    Detector(weights, device="cpu", tile="off")(sample)
    return lambda: boxes([len(detector(photo))])


def predict(weights: Path, source: Path, **options: Any) -> Work:
    def work() -> str:
        predicting.predict(source, weights=weights, out="run", device="cpu", **options)
        return f"{sum(json.loads(Path('run/summary.json').read_bytes())['counts'].values()):,} in all"

    return work


def track(weights: Path, video: Path) -> Work:
    return lambda: boxes([len(each.found) for each in detect_video(Detector(weights, device="cpu"), video, track=True)])


def export(weights: Path, to: str, **options: Any) -> Work:
    for name in ("onnx", *["openvino"] * (to == "openvino"), *["nncf"] * ("int8" in options)):
        import_silently(name)
    return lambda: exporting.export(weights, to, "model.xml" if to == "openvino" else "model.onnx", **options)
