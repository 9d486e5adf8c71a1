"""SORA-DET's jobs."""

from __future__ import annotations

import compileall
import json
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from indexing import SETTLING_SECONDS
from mmengine.hooks import Hook

from sora_det import Detector
from sora_det.compat.telemetry import import_silently
from sora_det.datasets.dataset import open_dataset
from sora_det.engine.config import load_config, set_data
from sora_det.engine.session import build_runner, processes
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
from suite.jobs import Iterations, Work, boxes, command, peak_memory

_TOOLS = Path(__file__).parents[2] / "tools"


def prepare(_: Path) -> None:
    """Compile the package, as installing it does, and import what the jobs would import on first use."""
    compileall.compile_dir(import_module("sora_det").__path__[0], quiet=2)
    for name in ("sora_det.registry", "sora_det.deploy.exporter", "trackers", "onnxruntime"):
        with suppress(ImportError):  # an extra that is missing fails only the rows that need it
            import_silently(name)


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


def steady(
    config: str, data: Path, *, size: int, batch: int, step: int, warmup: int, timed: int, device: str, **options: Any
) -> Work:
    """Iterations in the middle of a training, with an optimiser step for every `step` images."""
    options |= {"model.size": size, "train_dataloader.batch_size": batch, "optim_wrapper.images_per_step": step}
    options |= {"train_cfg.val_interval": 1000, "default_hooks.param_scheduler.warmup_epochs": 0, "work_dir": "run"}
    options["model.classes"] = open_dataset(data).classes
    cfg, hook = load_config(config, options), Hook()
    hook.after_train_iter = Iterations(warmup, timed, batch)
    set_data(cfg, data)

    def train() -> None:
        with processes(cfg, "none", device):
            runner = build_runner(cfg, verbose=False)
            runner.register_hook(hook, "LOWEST")
            runner.train()

    return hook.after_train_iter.of(train)


def train_classifier(data: Path) -> Work:
    return lambda: f"{classifying.train_classifier(data, 'crops.safetensors', epochs=1, device='cpu').crops:,} crops"


def test(weights: Path, data: Path) -> Work:
    return lambda: testing.test([weights], data, protocol="ultralytics", out="run", device="cpu")


def score(data: Path, results: Path, protocol: str = "coco", **options: Any) -> Work:
    return lambda: f"AP {score_results(data, results, protocol=protocol, **options).summary['AP']:.2f}"


def report(data: Path, results: Path) -> Work:
    split = open_dataset(data).split("val")
    detections = read_results(results, split)
    scores = protocols.score(split, detections, warn=False)
    return lambda: write_report("report.html", title="Run", split=split, detections=detections, scores=scores)


def runs(data: Path, results: Path, count: int) -> None:
    """An input: the records of so many runs, in folders named by their numbers."""
    split = open_dataset(data).split("val")
    detections = read_results(results, split)
    scores = protocols.score(split, detections, "ultralytics", warn=False)
    for run in range(count):
        sizes = {"size": 640, "params_fused": (run + 1) * 10**6, "gflops": 20 + run, "latency_ms": 30 + run}
        write_record(str(run), f"run {run}", split, detections, scores, {"device": "cpu", **sizes})


def table(folder: Path, count: int) -> Work:
    return lambda: make_tables([folder / str(run) for run in range(count)], out="tables")


def compare(photo: Path, weights: tuple[Path, ...]) -> Work:
    return lambda: comparing.compare([photo], weights, out="sheets", features="neck", device="cpu")


def detect(weights: Any, photos: Path, *, device: str = "cpu", stream: bool = False, **options: Any) -> Work:
    """A call for each photo of a folder, or one for all, after a warm-up."""
    detector, paths = Detector(weights, device=device, **{"tile": "off", **options}), sorted(photos.glob("*.jpg"))

    def count(paths: list[Path]) -> str:
        return boxes(list(map(len, detector.stream(paths) if stream else map(detector, paths))))

    count(paths[:1] if device == "cpu" else paths)  # on a GPU, the third pass of a shape captures its graph
    return lambda: count(paths)


def detect_unfused(photos: Path) -> Work:
    with (
        mock.patch("sora_det.inference.runtimes.torch_runtime.fuse", lambda network, **_: network.eval()),
        mock.patch("sora_det.inference.runtimes.sparse_head.SparseHeadNetwork.fits", return_value=False),
    ):
        return detect(None, photos)


def tile(weights: Path, photo: Path, sample: Path, tile: int | str, *, calls: int = 1, device: str = "cpu") -> Work:
    detector = Detector(weights, device=device, tile=tile)
    for source in [sample] if device == "cpu" else [photo] * 3:
        detector(source)
    return lambda: boxes([len(detector(photo)) for _ in range(calls)])


def raster(source: Path) -> Work:
    work = sora_det("predict", source, "--out", "run", "--format", "geojson", "--device", "cpu")
    return lambda: work() and peak_memory()


def predict(weights: Path, source: Path, **options: Any) -> Work:
    def work() -> str:
        predicting.predict(source, weights=weights, out="run", device="cpu", **options)
        return f"{sum(json.loads(Path('run/summary.json').read_bytes())['counts'].values()):,} in all"

    return work


def track(weights: Path, video: Path) -> Work:
    return lambda: boxes([len(each.found) for each in detect_video(Detector(weights, device="cpu"), video, track=True)])


def export(weights: Path, to: str, **options: Any) -> Work:
    for name in ("onnx", *["openvino"] * (to == "openvino")):
        import_silently(name)
    return lambda: exporting.export(weights, to, "model.xml" if to == "openvino" else "model.onnx", **options)
