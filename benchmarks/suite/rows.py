"""What is timed, on what, and beside what. Nothing here imports either side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from suite.jobs import File, Job
from suite.table import Row

job = Job.of
PYTHON, COMMAND, TOOL = "Python", "command", "tools/"
CPU = ("--device", "cpu")


class Scene(NamedTuple):
    """A kind of image, the input size for it, and the load that the weights are set to give on it.

    Attributes:
        shape: height and width.
        side: an object's usual side, in pixels.
        faint: candidates per image at the threshold of testing.
    """

    words: str
    shape: tuple[int, int] = (600, 800)
    size: int = 416
    classes: int = 12
    objects: int = 40
    side: float = 18
    faint: int = 1500

    def data(self, train: int, val: int) -> Job:
        kind = {"shape": self.shape, "objects": self.objects, "side": self.side, "classes": self.classes}
        return job("inputs.scenes", train, val, **kind)

    def photos(self, count: int = 4) -> File:
        return self.data(0, count) / "images/val"

    @property
    def photo(self) -> File:
        return self.data(0, 4) / "images/val/00000.jpg"

    @property
    def ours(self) -> File:
        return self._weights("weights.ours") / "ours.safetensors"

    @property
    def calibrated(self) -> File:
        """`ours` as `train` leaves weights where INT8 passes validation. They have no gate."""
        return job("weights.calibrated", self.ours, self.data(0, 4)) / "ours.safetensors"

    @property
    def theirs(self) -> File:
        return self._weights("peers.weights") / "theirs.pt"

    def _weights(self, function: str) -> Job:
        load = {"cells": self.objects, "faint": self.faint, "small_boxes": self.side < 100}
        return job(function, self.data(0, 4), self.size, **load)


USUAL = Scene("800 x 600 at 416")
ODD = {
    "200": Scene("200 classes, 540 x 960 at 480", (960, 540), 480, classes=200, objects=100, faint=3000),
    "crowd": Scene("1 class, 800 objects, 1500 x 500 at 768", (500, 1500), 768, 1, objects=800, side=10, faint=2500),
    "large": Scene("300 px objects, 700 x 700 at 352", (700, 700), 352, objects=12, side=300),
}
EMPTY = Scene("no objects, 1000 x 250 at 512", (250, 1000), 512, objects=0, faint=50)
NATIVE = Scene("512 x 512 at 512", (512, 512), 512, side=12)
PACKED = NATIVE._replace(objects=400, faint=4000)
FRAME = Scene("1360 x 765 at 640", (765, 1360), 640, classes=10, objects=60, side=24)
SLICE = Scene("640 x 640 at 640", (640, 640), 640, classes=10, objects=30, side=24)


def pair(name: str, small: int, make: Callable[[int], tuple], *, factor: int = 10, peer: bool = True) -> Iterator[Row]:
    """A row and one with `factor` times the job. Without `peer`, which may take minutes, the second is ours alone."""
    first, second = Row(name, *make(small)), Row(f"{name}-x{factor}", *make(small * factor))
    yield first
    yield second._replace(smaller=(first.ours, factor), **({} if peer else {"peer_name": "", "peer": None}))


def predict_commands(scene: Scene, source: File, *extra: str, ours: File | None = None, **theirs: Any) -> tuple:
    """Both sides' commands, which write drawings and boxes."""
    mine = job("ours.sora_det", "predict", source, "--weights", ours or scene.calibrated, *CPU, *extra)
    settings = {"model": scene.theirs, "imgsz": scene.size, "device": "cpu", "save_txt": True, **theirs}
    return COMMAND, mine, "`yolo predict`", job("peers.yolo", "predict", source=source, **settings)


def predict_calls(scene: Scene, source: File) -> tuple:
    theirs = job("peers.predict", scene.theirs, source, imgsz=scene.size, device="cpu", save=True, save_txt=True)
    return PYTHON, job("ours.predict", scene.calibrated, source), "`YOLO.predict`", theirs


def detect_calls(scene: Scene, **ours: Any) -> tuple:
    theirs = job("peers.detect", scene.theirs, scene.photos(12), imgsz=scene.size)
    return PYTHON, job("ours.detect", scene.calibrated, scene.photos(12), **ours), "`YOLO.predict`", theirs


def start_up() -> Iterator[Row]:
    yield Row(
        "start-help", "`--help`", COMMAND, job("ours.sora_det", "--help"), "`yolo help`", job("peers.yolo", "help")
    )
    yield Row("start-predict", "one photo to its drawing and boxes", *predict_commands(USUAL, USUAL.photo))
    ours, theirs = (
        job("ours.script", USUAL.calibrated, USUAL.photo),
        job("peers.script", USUAL.theirs, USUAL.photo, USUAL.size),
    )
    yield Row("start-script", "a new program: import, load, one photo", PYTHON, ours, "`YOLO.predict`", theirs)
    yield Row("start-info", "`info` of weights", COMMAND, job("ours.sora_det", "info", USUAL.ours))


def indexing() -> Iterator[Row]:
    def first(format: str, title: str) -> Callable[[int], tuple]:
        def make(files: int) -> tuple:
            data = job("inputs.annotations", format, files) / "data"
            peer = ("`YOLODataset`", job("peers.index", data)) if format == "yolo" else ()
            return f"{files:,} {title} files, first time", PYTHON, job("ours.index", data), *peer

        return make

    yield from pair("index-yolo", 500, first("yolo", "YOLO"))
    yield from pair("index-visdrone", 500, first("visdrone", "VisDrone"))
    yield from pair("index-voc", 500, first("voc", "VOC"))
    data = job("inputs.annotations", "yolo", 5000) / "data"
    ours, theirs = (job(f"{side}.index", data, again=True) for side in ("ours", "peers"))
    yield Row("index-again", "5,000 YOLO files, from the cache", PYTHON, ours, "`YOLODataset`", theirs)
    yield from pair(
        "inspect",
        40,
        lambda n: (f"check and plot {n} images", PYTHON, job("ours.inspect", USUAL.data(n - n // 5, n // 5))),
    )
    ours = job("ours.sora_det", "inspect", ODD["200"].data(32, 8))
    yield Row("inspect-200", "40 images, 200 classes", COMMAND, ours)


def training() -> Iterator[Row]:
    """Both sides step every 8 images, too gently to change the weights' load in validation."""
    config, batch, size = "yolov9_s_visdrone", 4, 256
    options = {
        "model.auxiliary": None,
        "optim_wrapper.images_per_step": 8,
        "optim_wrapper.optimizer.lr": 1e-6,
        "default_hooks.param_scheduler.warmup_epochs": 0,
        "train_dataloader.dataset.augmentation.close_mosaic": 0,
    }
    theirs = {"epochs": 1, "batch": batch, "imgsz": size, "device": "cpu", "optimizer": "SGD", "lr0": 1e-6, "nbs": 8}
    theirs |= {"warmup_epochs": 0, "close_mosaic": 0}

    def calls(scene: Scene, images: int, words: str) -> tuple:
        data, start = (
            scene.data(images, images // 4),
            {"epochs": 1, "batch": batch, "size": size, "weights": scene.ours},
        )
        ours = job("ours.train", config, data, tuple(options.items()), **start)
        peer = job("peers.train", scene.theirs, data=data / "data.yaml", **theirs)
        return f"{images} + {images // 4} images, {words}", PYTHON, ours, "`YOLO.train`", peer

    yield from pair(
        "train", 8, lambda images: calls(USUAL, images, "an epoch at 256 with validation, checkpoint, report")
    )
    for name, scene in ODD.items():
        yield Row(f"train-{name}", *calls(scene, 8, scene.words.rpartition(" at ")[0]))
    data = USUAL.data(8, 2)
    words = (config, "--data", data, "--weights", USUAL.ours, "--epochs", 1, "--batch", batch, "--size", size, *CPU)
    words += ("--work-dir", "run", "--cfg-options", *(f"{key}={value}" for key, value in options.items()))
    peer = "`yolo train`", job("peers.yolo", "train", model=USUAL.theirs, data=data / "data.yaml", **theirs)
    yield Row("train-command", "as `train`", COMMAND, job("ours.sora_det", "train", *words), *peer)
    yield Row("train-tool", "as `train`", TOOL, job("ours.tool", "train.py", *words), *peer)


def testing() -> Iterator[Row]:
    def theirs(scene: Scene, images: int) -> dict[str, Any]:
        return {"data": scene.data(0, images) / "data.yaml", "imgsz": scene.size, "device": "cpu"}

    def calls(scene: Scene, images: int) -> tuple:
        ours, peer = (
            job("ours.test", scene.ours, scene.data(0, images)),
            job("peers.val", scene.theirs, **theirs(scene, images)),
        )
        return f"{images} images to scores and report, {scene.words}", PYTHON, ours, "`YOLO.val`", peer

    yield from pair("test", 4, lambda images: calls(USUAL, images))
    for name in ("200", "crowd"):
        yield Row(f"test-{name}", *calls(ODD[name], 4))
    words = (USUAL.ours, "--data", USUAL.data(0, 4), "--protocol", "ultralytics", *CPU)
    peer = "`yolo val`", job("peers.yolo", "val", model=USUAL.theirs, **theirs(USUAL, 4))
    yield Row("test-command", "as `test`", COMMAND, job("ours.sora_det", "test", *words), *peer)
    yield Row("test-tool", "as `test`", TOOL, job("ours.tool", "test.py", "yolov9_s_visdrone", *words), *peer)


def scoring() -> Iterator[Row]:
    def results(scene: Scene, images: int) -> Job:
        return job("inputs.results", scene.data(0, images))

    def files(scene: Scene, images: int) -> tuple[Job, File]:
        return scene.data(0, images), results(scene, images) / "predictions.json"

    def coco(scene: Scene, images: int, words: str = "COCO files to scores") -> tuple:
        folder = results(scene, images)
        ours = job("ours.score", folder / "instances.json", folder / "results.json", max_detections=500)
        return (
            f"{images} images of 500 detections, {words}",
            PYTHON,
            ours,
            "pycocotools",
            job("evaluators.score", folder),
        )

    yield from pair("score", 50, lambda images: coco(USUAL, images), peer=False)
    for name, scene in ODD.items():
        yield Row(f"score-{name}", *coco(scene, 4 if name == "crowd" else 50, scene.words.rpartition(",")[0]))
    for protocol in ("visdrone", "voc", "ultralytics"):
        small, large = (job("ours.score", *files(USUAL, images), protocol) for images in (50, 500))
        yield Row(
            f"score-{protocol}", f"500 images against 50, `{protocol}` protocol", PYTHON, large, smaller=(small, 10)
        )
    folder = results(USUAL, 50)
    ours = job("ours.sora_det", "score", folder / "instances.json", folder / "results.json", "--max-detections", 500)
    yield Row("score-command", "as `score`", COMMAND, ours, "pycocotools", job("evaluators.script", folder))

    yield from pair(
        "report", 50, lambda n: (f"the HTML report of {n} images", PYTHON, job("ours.report", *files(USUAL, n)))
    )
    yield Row("report-200", "50 images, 200 classes", PYTHON, job("ours.report", *files(ODD["200"], 50)))
    runs = job("ours.runs", *files(USUAL, 50), 30)
    yield from pair("table", 3, lambda n: (f"tables and plots of {n} runs", PYTHON, job("ours.table", runs, n)))
    yield Row("table-command", "as `table`", COMMAND, job("ours.sora_det", "table", *(runs / run for run in "012")))


def detecting() -> Iterator[Row]:
    yield Row("detect", f"12 calls from file to boxes, {USUAL.words}", *detect_calls(USUAL))
    yield Row("detect-float32", "as `detect`, ours in float32 too", *detect_calls(USUAL, precision="float32"))
    for name, scene in {**ODD, "empty": EMPTY}.items():
        yield Row(f"detect-{name}", scene.words, *detect_calls(scene))
    small, large = (job("ours.detect", None, job("inputs.street", (720, 960)), size=size) for size in (480, 1440))
    yield Row("detect-bundled", "a call of SORA-DET itself, at 1440 against 480", PYTHON, large, smaller=(small, 9))
    yield from pair(
        "folder", 4, lambda n: (f"{n} photos to drawings and boxes", *predict_calls(USUAL, USUAL.photos(n)))
    )
    yield Row("folder-crowd", f"4 photos, {ODD['crowd'].words}", *predict_calls(ODD["crowd"], ODD["crowd"].photos()))
    both = (USUAL.ours, ODD["large"].ours)
    yield Row("compare", "2 models' boxes and feature maps", PYTHON, job("ours.compare", USUAL.photo, both))
    words = ("compare", USUAL.photo, "--weights", both[0], "--weights", both[1], "--features", *CPU)
    yield Row("compare-command", "as `compare`", COMMAND, job("ours.sora_det", *words))


def extras() -> Iterator[Row]:
    photos = USUAL.photos()
    ours = job("ours.detect", USUAL.calibrated, photos, tta=True)
    theirs = job("peers.detect", USUAL.theirs, photos, imgsz=544, augment=True)
    yield Row("tta", "4 calls, each 6 views of up to 544 px", PYTHON, ours, "`augment`: 3 such views", theirs)

    def ensemble(members: int) -> tuple:
        return f"4 calls, {members} members", PYTHON, job("ours.detect", (USUAL.ours,) * members, photos)

    yield from pair("ensemble", 2, ensemble, factor=3)
    words = ("predict", photos, "--weights", USUAL.ours, "--weights", USUAL.ours, "--tta", *CPU)
    yield Row("ensemble-command", "as `folder`, 2 members with `--tta`", COMMAND, job("ours.sora_det", *words))
    trained = job("ours.train_classifier", USUAL.data(8, 2))
    yield Row("classifier-train", "an epoch on the crops of 8 images", PYTHON, trained)
    ours = job("ours.detect", USUAL.ours, photos, classifier=trained / "crops.safetensors")
    yield Row("classifier", "4 calls, rescored", PYTHON, ours)


def tiling() -> Iterator[Row]:
    def calls(scene: Scene, times: int, tile: int | str = 512, words: str = "tiles of 512") -> tuple:
        height, width = (round(side * times**0.5) for side in (700, 1300))
        photo = job("inputs.mosaic", scene.photo, (height, width)) / "mosaic.jpg"
        ours = job("ours.tile", scene.calibrated, photo, scene.photo, tile)
        peer = job("peers.tile", scene.theirs, photo, scene.photo, 512)
        return f"{width} x {height} to boxes, {words}", PYTHON, ours, "SAHI, slices of 512", peer

    yield from pair("tile", 1, lambda times: calls(NATIVE, times))
    yield Row("tile-auto", *calls(NATIVE, 10, "auto", "tiles as chosen by default"))
    yield Row("tile-crowd", *calls(PACKED, 1, words="ten times the objects"))
    raster = job("inputs.geotiff", NATIVE.photo, 2100) / "map.tif"
    words = ("predict", raster, "--weights", NATIVE.ours, "--format", "geojson", *CPU)
    yield Row("tile-command", "a 2100 px GeoTIFF to GeoJSON and drawing", COMMAND, job("ours.sora_det", *words))


def video() -> Iterator[Row]:
    def clip(frames: int) -> File:
        return job("inputs.video", USUAL.photo, frames) / "video.mp4"

    def tracked(frames: int) -> tuple:
        ours, theirs = (
            job("ours.track", USUAL.calibrated, clip(frames)),
            job("peers.track", USUAL.theirs, clip(frames), USUAL.size),
        )
        return f"{frames} frames to tracks", PYTHON, ours, "`YOLO.track`, BoT-SORT", theirs

    yield from pair("video", 5, lambda n: (f"{n} frames to a drawn video and boxes", *predict_calls(USUAL, clip(n))))
    yield from pair("video-track", 5, tracked)
    yield Row("video-command", "as `video`", *predict_commands(USUAL, clip(5)))


def exporting() -> Iterator[Row]:
    """Ours is checked against the original, and takes any shape. The peer's is made for the photos' own."""
    frame, data = (320, 416), USUAL.data(8, 2)
    onnx = job("ours.export", USUAL.ours, "onnx"), job("peers.export", USUAL.theirs, format="onnx", imgsz=frame)
    openvino = (
        job("ours.export", USUAL.ours, "openvino"),
        job("peers.export", USUAL.theirs, format="openvino", imgsz=frame),
    )
    int8 = (
        job("ours.export", USUAL.ours, "openvino", int8=data, max_drop=100),
        job(
            "peers.export",
            USUAL.theirs,
            format="openvino",
            imgsz=frame,
            quantize=8,
            data=USUAL.data(0, 8) / "data.yaml",
        ),
    )
    yield Row(
        "export-onnx", "to ONNX, any shape, checked", PYTHON, onnx[0], "`YOLO.export`: one shape, unchecked", onnx[1]
    )
    yield Row("export-openvino", "to OpenVINO, likewise", PYTHON, openvino[0], "the same", openvino[1])
    yield Row(
        "export-int8", "to INT8: calibrated on 8 images, scored on 2", PYTHON, int8[0], "the same, unscored", int8[1]
    )
    ours = job("ours.sora_det", "export", USUAL.ours, "--to", "onnx", "--out", "model.onnx")
    theirs = job("peers.export_command", USUAL.theirs, format="onnx", imgsz="320,416")
    yield Row("export-command", "as `export-onnx`", COMMAND, ours, "`yolo export`", theirs)
    ours = job("ours.tool", "deploy.py", "onnxruntime_dynamic", "yolov9_s_visdrone", USUAL.ours, USUAL.photo)
    yield Row("export-tool", "to ONNX through mmdeploy, checked", TOOL, ours)

    photos, model = USUAL.photos(40), openvino[1] / "theirs_openvino_model"
    peer = "its OpenVINO export", job("peers.detect", model, photos, imgsz=frame)
    ours = job("ours.detect", openvino[0] / "model.xml", photos)
    yield Row("exported-openvino", "40 calls from file to boxes", PYTHON, ours, *peer)
    peer = "its INT8 export", job("peers.detect", int8[1] / "theirs_int8_openvino_model", photos, imgsz=frame)
    yield Row("exported-int8", "the same in INT8", PYTHON, job("ours.detect", int8[0] / "model.xml", photos), *peer)
    ours = job("ours.detect", onnx[0] / "model.onnx", USUAL.photos(), runtime="onnxruntime")
    theirs = job("peers.detect", onnx[1] / "theirs.onnx", USUAL.photos(), imgsz=frame)
    yield Row("exported-onnx", "4 calls in ONNX Runtime", PYTHON, ours, "its ONNX export", theirs)
    commands = predict_commands(USUAL, USUAL.photo, ours=openvino[0] / "model.xml", model=model, imgsz="320,416")
    yield Row("exported-command", "as `start-predict`, in OpenVINO", *commands)


def bundled() -> Iterator[Row]:
    """SORA-DET itself in each runtime."""
    photos, onnx = FRAME.photos(), job("ours.export", None, "onnx") / "model.onnx"
    for name, words, ours in (
        ("pytorch", "PyTorch", job("ours.detect", None, photos)),
        ("unfused", "PyTorch, unfused", job("ours.detect_unfused", photos)),
        ("openvino", "OpenVINO", job("ours.detect", onnx, photos, runtime="openvino")),
        ("onnx", "ONNX Runtime", job("ours.detect", onnx, photos, runtime="onnxruntime")),
    ):
        yield Row(f"bundled-{name}", f"4 calls of the bundled weights in {words}", PYTHON, ours)


def steady(name: str, images: int, ours: dict[str, Any], theirs: dict[str, Any], **both: Any) -> Row:
    """YOLOv9-s in the middle of its training. Ours goes without the PGI branch, which the peer's network lacks."""
    data, both = FRAME.data(images, 2), {"size": FRAME.size, **both}
    mine = job("ours.steady", "yolov9_s_visdrone", data, **{"model.auxiliary": None, **ours}, **both)
    words = f"{both['timed']} iterations of {both['batch']} mosaics, {FRAME.words}"
    return Row(name, words, PYTHON, mine, "`YOLO.train`", job("peers.steady", data, **theirs, **both))


def frames(name: str, words: str, count: int, theirs: dict[str, Any], precision: str | None = None, **both: Any) -> Row:
    ours = job("ours.detect", FRAME.calibrated, FRAME.photos(count), precision=precision, **both)
    peer = job("peers.detect", FRAME.theirs, FRAME.photos(count), imgsz=FRAME.size, **theirs, **both)
    return Row(name, f"{count} {words} from file to boxes, {FRAME.words}", PYTHON, ours, "`YOLO.predict`", peer)


def photo_4k(name: str, **both: Any) -> Row:
    photo = job("inputs.mosaic", SLICE.photo, (2160, 3840)) / "mosaic.jpg"
    ours = job("ours.tile", SLICE.calibrated, photo, SLICE.photo, "auto", **both)
    peer = job("peers.tile", SLICE.theirs, photo, SLICE.photo, SLICE.size, **both)
    words = f"{both['calls']} calls, 3840 x 2160 to boxes at full resolution"
    return Row(name, words, PYTHON, ours, "SAHI, slices of 640", peer)


CPU_STEADY = {"batch": 4, "step": 32, "warmup": 2, "timed": 8, "device": "cpu"}


def headline() -> Iterator[Row]:
    yield steady("steady-train", 48, {}, {}, **CPU_STEADY)
    yield frames("frame", "calls", 32, {})
    yield frames("frame-float32", "calls in float32", 32, {}, "float32")
    yield photo_4k("photo-4k", calls=2)


def large() -> Iterator[Row]:
    def raster(side: int, strips: bool = False) -> tuple:
        source = job("inputs.geotiff", job("inputs.street", (720, 960)) / "street.jpg", side, strips) / "map.tif"
        words = f"the bundled weights on a {side:,} px GeoTIFF{' in strips' * strips}, to GeoJSON and drawing"
        return words, COMMAND, job("ours.raster", source)

    yield steady("steady-train-uncached", 48, {"train_dataloader.dataset.cache_gib": 0}, {}, **CPU_STEADY)
    yield from pair("raster", 1, lambda times: raster(round(10_000 * times**0.5)), factor=16)
    yield Row("raster-strips", *raster(10_000, strips=True))
    folder = job("inputs.results", FRAME.data(0, 548))
    ours = job("ours.score", folder / "instances.json", folder / "results.json", max_detections=500)
    for peer in ("pycocotools", "hotcoco"):
        words = "548 images of 500 detections, COCO files to scores"
        yield Row(f"split-{peer}", words, PYTHON, ours, peer, job("evaluators.score", folder, peer))


def gpu() -> Iterator[Row]:
    """Training is timed within its second epoch, when both sides hold the images in memory."""
    images = 640
    for batch in (4, 16):
        both = {"batch": batch, "step": 64, "warmup": images // batch + 4, "timed": 512 // batch, "device": "cuda"}
        yield steady(f"gpu-train-{batch}", images, {}, {"cache": "ram"}, **both)
    own = job("ours.steady", "sora_det_visdrone", FRAME.data(images, 2), size=FRAME.size, **both)
    yield Row("gpu-train-sora-det", "as `gpu-train-16`, SORA-DET itself", PYTHON, own)
    yield frames("gpu-frame", "calls", 200, {"quantize": 16}, device="cuda")
    yield frames("gpu-folder", "photos in one call", 200, {"quantize": 16, "batch": 16}, device="cuda", stream=True)
    yield photo_4k("gpu-photo-4k", calls=10, device="cuda")


_FEATURES = (start_up, indexing, training, testing, scoring, detecting, bundled, extras, tiling, video, exporting)
SUITES = {
    "headline": list(headline()),
    "features": [row for group in _FEATURES for row in group()],
    "large": list(large()),
    "gpu": list(gpu()),
}
