import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from helpers.predict_cases import contents, records, save_photo, save_raster, scene
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.media import rasters
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.weights.spec import ModelSpec, Preprocessing
from sora_det.workflows.inspect import inspect_dataset
from sora_det.workflows.predict import predict
from sora_det.workflows.prediction import stills
from sora_det.workflows.score import score_results

ALL = ["csv", "yolo", "visdrone"]


@pytest.fixture
def photos(tmp_path):
    """Photo N has one car, at x = 8 N."""
    for index in range(6):
        save_photo(tmp_path / "photos" / f"{index}.png", scene([(8 * index, 32, 0)]))
    return tmp_path / "photos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_every_format(tmp_path, out, finder, capsys):
    photo = save_photo(tmp_path / "@a,b.png", scene([(16, 32, 0), (64, 48, 1)]))
    empty = save_photo(tmp_path / "empty.png", scene([]))
    formats = [f"--format={name}" for name in ALL]
    assert main(["predict", str(photo), str(empty), "--out", str(out), "--json", *formats]) == 0

    same = {"image_id": "@a,b", "file_name": "@a,b.png"}
    assert records(out) == [
        same | {"category_id": 1, "category_name": "car", "bbox": [16, 32, 16, 16], "score": 0.9},
        same | {"category_id": 2, "category_name": "=boat", "bbox": [64, 48, 16, 16], "score": 0.4},
    ]
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, "images": [{"id": "@a,b"}], "categories": [{"id": 1}, {"id": 2}]}
    summary = json.loads(capsys.readouterr().out)
    ground_truth.createIndex()
    assert len(ground_truth.loadRes(str(out / "predictions.json")).anns) == 2

    with (out / "predictions.csv").open(newline="") as file:
        boat = list(csv.DictReader(file))[1]
    assert [boat[key] for key in ("file_name", "category_name", "x", "score")] == ["'@a,b.png", "'=boat", "64.0", "0.4"]
    yolo = [[0, 24 / 128, 40 / 96, 16 / 128, 16 / 96], [1, 72 / 128, 56 / 96, 16 / 128, 16 / 96]]
    np.testing.assert_allclose(np.loadtxt(out / "yolo/@a,b.txt"), yolo, atol=1e-7)
    visdrone = [[16, 32, 16, 16, 0.9, 4, -1, -1], [64, 48, 16, 16, 0.4, 11, -1, -1]]
    np.testing.assert_allclose(np.loadtxt(out / "visdrone/@a,b.txt", delimiter=","), visdrone)
    assert (out / "yolo/empty.txt").read_text() == (out / "visdrone/empty.txt").read_text() == ""
    assert (out / "classes.txt").read_text() == "car\n=boat\n"
    assert Image.open(out / "@a,b.detections.jpg").size == (128, 96)
    assert summary == json.loads((out / "summary.json").read_text())
    assert summary["counts"] == {"car": 1, "=boat": 1} and summary["sources"][1]["counts"] == {}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_boxes_are_in_the_upright_picture(tmp_path, out, finder, suffix):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(scene())).save(tmp_path / f"a.{suffix}", exif=exif.tobytes(), lossless=True)
    predict(tmp_path / f"a.{suffix}", out=out)
    np.testing.assert_allclose(records(out)[0]["bbox"], [16, 32, 16, 16], atol=2)


def test_unreadable_files_are_reported_and_the_rest_finished(photos, out, finder, caplog):
    (photos / "1.png").write_bytes((photos / "1.png").read_bytes()[:200])
    (photos / "2x.mp4").write_text("no video")
    (photos / "3x.tif").write_bytes(save_raster(photos / "3x.tif", scene()).read_bytes()[:-5000])
    (photos / "4x.jpg").symlink_to("gone")
    assert main(["predict", str(photos), str(photos / "absent.jpg"), "--out", str(out)]) == 1
    assert [record["image_id"] for record in records(out)] == ["0", "2", "3", "4", "5"]
    errors = json.loads((out / "summary.json").read_text())["errors"]
    assert sorted(os.path.basename(error.split(":")[0]) for error in errors) == [
        "1.png", "2x.mp4", "3x.tif", "4x.jpg", "absent.jpg"
    ]  # fmt: skip


def test_when_nothing_can_be_read_there_is_one_message_and_earlier_results_stay(photos, out, finder, capsys):
    predict(photos, out=out)
    before = contents(out)
    (photos / "bad.jpg").touch()
    assert main(["predict", str(photos / "bad.jpg"), "--out", str(out)]) == 2
    assert capsys.readouterr().err.count("bad.jpg: is empty") == 1
    assert contents(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"track": True}, "--track is for video"),
        ({"bands": [1]}, "--bands is for TIFFs"),
        ({"zones": "zones.gpkg"}, "zones.gpkg"),
        ({"formats": ["xml"]}, "is not a format"),
    ],
)
def test_options_that_apply_to_nothing_are_refused(photos, out, options, message):
    with pytest.raises(UserError, match=message):
        predict(photos, out=out, **options)


def test_results_beside_the_inputs_change_none_and_are_never_inputs(photos, finder):
    save_photo(photos / "deep" / "0.png", scene([(96, 0, 1)]))
    save_photo(photos / os.fsdecode(b"caf\xe9.jpg"))
    inputs = contents(photos)
    predict(photos, out=photos, formats=ALL)
    first = contents(photos)
    assert inputs.items() <= first.items() and len(list(photos.glob("*.detections.jpg"))) == 8
    assert {(each["file_name"], each["bbox"][0]) for each in records(photos)} >= {("0.png", 0), ("deep/0.png", 96)}
    predict([photos, *photos.glob("*.jpg")], out=photos, formats=ALL)
    assert contents(photos) == first and finder.seen == 8


def test_a_later_run_keeps_every_file_that_it_replaces(tmp_path, out, finder):
    versions = []
    for folder in ("monday", "tuesday", "friday"):
        predict(save_photo(tmp_path / folder / "a.png", scene([(len(versions), 0, 0)])), out=out, formats=["yolo"])
        versions += [(out / name).read_bytes() for name in ("predictions.json", "a.detections.jpg", "yolo/a.txt")]
    assert len(set(versions)) == 9 and set(versions) <= set(contents(out).values())


def test_a_stopped_job_keeps_its_work_and_goes_on(photos, tmp_path, out, finder):
    predict(photos, out=tmp_path / "unbroken", formats=ALL)
    finder.seen, finder.stop_at = 0, 4
    assert main(["predict", str(photos), "--out", str(out)]) == 130
    assert [record["image_id"] for record in records(out)] == ["0", "1", "2", "3"]
    assert json.loads((out / "summary.json").read_text())["sources"][-1]["status"] == "stopped"
    finder.seen, finder.stop_at = 0, None
    predict(photos, out=out, formats=ALL)
    assert finder.seen == 2
    assert contents(tmp_path / "unbroken").items() <= contents(out).items()


def test_a_journal_cut_anywhere_gives_the_same_results(tmp_path, out, finder):
    photo = save_photo(tmp_path / "a.png")
    predict(photo, out=out)
    expected, [journal] = contents(out), out.glob(".sora-det/*.jsonl")
    for length in range(0, journal.stat().st_size, 13):
        journal.write_bytes(journal.read_bytes()[:length] + b"\0\0")
        predict(photo, out=out)
        assert contents(out) == expected


def test_results_are_reused_only_for_the_same_file_weights_and_options(tmp_path, out, finder):
    photo, weights = save_photo(tmp_path / "a.bmp", scene([(16, 32, 1)])), tmp_path / "weights"
    weights.write_bytes(b"one")

    def searched(**options):
        finder.seen = 0
        predict(photo, out=out, weights=weights, **options)
        return finder.seen > 0

    assert searched() and not searched(formats=["csv"])
    drawing = (out / "a.detections.jpg").read_bytes()
    assert searched(size=320) and searched(tta=True) and searched(tile=128)
    assert searched(conf=0.5) and records(out) == [] and (out / "a.detections.jpg").read_bytes() != drawing
    assert not searched() and len(records(out)) == 1 and (out / "a.detections.jpg").read_bytes() == drawing
    weights.write_bytes(b"two")
    assert searched()
    before = photo.stat()
    save_photo(photo, scene([(48, 32, 1)]))
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert searched() and records(out)[0]["bbox"][0] == 48


@pytest.mark.parametrize("layout", [{}, {"tiled": True}])
def test_a_large_raster_goes_on_from_its_last_band(tmp_path, out, finder, monkeypatch, layout):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", 0)
    monkeypatch.setattr(stills, "MAX_DRAWING_SIDE", 1000)
    squares = [(20 + y % 230, y, 0) for y in range(10, 7900, 97)]
    path = save_raster(tmp_path / "map.tif", scene(squares, (8000, 300)), **layout)
    options = {"tile": 512, "formats": ["geojson"]}
    predict(path, out=tmp_path / "unbroken", **options)
    assert sorted(tuple(np.round(each["bbox"][:2])) for each in records(tmp_path / "unbroken")) == sorted(
        square[:2] for square in squares
    )
    windows, finder.seen = finder.seen, 0
    finder.stop_at = windows - 4
    with pytest.raises(KeyboardInterrupt):
        predict(path, out=out, **options)
    assert 0 < len(records(out)) < len(squares) and not (out / "map.geojson").exists()
    finder.seen, finder.stop_at = 0, None
    predict(path, out=out, **options)
    assert finder.seen < windows * 0.75
    assert contents(tmp_path / "unbroken").items() <= contents(out).items()
    assert Image.open(out / "map.detections.jpg").size == (38, 1000)


def test_a_cap_and_a_choice_of_classes_hold_for_a_large_raster_too(tmp_path, out, finder, monkeypatch):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", 0)
    path = save_raster(tmp_path / "map.tif", scene([(8, y, y < 300) for y in range(8, 600, 100)], (640, 128)))
    assert predict(path, out=out, tile=128, drawings=False).counts == {"car": 3, "=boat": 3}
    assert predict(path, out=out, tile=128, drawings=False, max_detections=4).counts == {"car": 3, "=boat": 1}
    assert predict(path, out=out, tile=128, drawings=False, classes=["=boat"]).counts == {"=boat": 3}


def test_a_given_range_maps_the_values(tmp_path, out, finder):
    path = save_raster(tmp_path / "map.tif", scene().astype(np.uint16) * 10)
    for high, cars in ((2550, 1), (25500, 0)):
        assert main(["predict", str(path), "--out", str(out), "--no-drawings", f"--range=0,{high}"]) == 0
        assert len(records(out)) == cars


def test_weights_of_four_bands_are_drawn_in_colour_and_refuse_a_photo(tmp_path, out, finder, monkeypatch):
    bands = ("blue", "green", "red", "nir")
    finder.spec = ModelSpec({}, finder.spec.classes, Preprocessing(bands=bands))
    find = finder._find
    monkeypatch.setattr(finder, "_find", lambda image, *rest: find(image[..., 2::-1].copy(), *rest))
    path = save_raster(tmp_path / "map.tif", np.dstack([scene(), scene()[..., 1]]))
    summary = predict([path, save_photo(tmp_path / "photo.png")], out=out)
    assert summary.counts == {"car": 1} and "photo.png: has bands 1 to 3" in summary.errors[0]
    np.testing.assert_allclose(Image.open(out / "map.detections.jpg").getpixel((24, 40)), (255, 0, 0), atol=25)


def test_chosen_bands_are_searched(tmp_path, out, finder):
    path = save_raster(tmp_path / "a.tif", scene())
    assert predict(path, out=out).counts == {"car": 1}
    assert predict(path, out=out, bands=[3, 2, 1]).counts == {"=boat": 1}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_ranks_share_the_files_and_only_the_last_one_reports(photos, tmp_path, out, finder, monkeypatch, order):
    (photos / "1.png").write_text("damaged")
    predict(photos, out=tmp_path / "alone")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for searches in (5, 0):
        finder.seen, statuses = 0, []
        for rank in order:
            monkeypatch.setenv("RANK", str(rank))
            statuses.append(main(["predict", str(photos), "--out", str(out)]))
        # torchrun ends all processes as soon as one fails.
        assert statuses == [0, 0, 1] and finder.seen == searches
        assert contents(out) == contents(tmp_path / "alone")


def test_ranks_take_a_gpu_each(photos, out, finder, monkeypatch):
    devices = []
    monkeypatch.setattr(
        "sora_det.inference.detector.open_runtimes", lambda *given, **_: devices.append(given[1]) or [finder]
    )
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for name, value in {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    predict(photos, out=out)
    predict(photos, out=out, device="cpu")
    monkeypatch.setattr("sora_det.deploy.conversions.for_runtime", lambda file, _: file)
    predict(photos, out=out, runtime="openvino")
    assert devices == ["cuda:1", "cpu", None]


def test_a_folder_in_use_or_unfit_is_refused(photos, out, finder):
    with ResultsFolder(out).claimed(0), pytest.raises(UserError, match="another job is writing"):
        predict(photos, out=out)
    with pytest.raises(UserError, match="cannot be written"):
        predict(photos, out=photos / "0.png")
    shutil.rmtree(out)
    out.mkdir()
    (out / "yolo").touch()
    with pytest.raises(UserError, match=r"0\.txt: cannot be written"):
        predict(photos, out=out, formats=["yolo"])


def test_a_photo_loads_no_training_raster_or_video_library(tmp_path, out):
    script = (
        "import sys; from sora_det.cli.main import main; status = main(sys.argv[1:]); "
        "sys.exit(status or sorted({'mmdet', 'mmengine', 'rasterio', 'av', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    command = [sys.executable, "-c", script, "predict", save_photo(tmp_path / "a.jpg"), "--out", out, "--size=64"]
    command += ["--conf=0.001", "--max-detections=5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert records(out) and (out / "a.detections.jpg").exists()


def test_yolo_labels_can_be_trained_on_without_the_drawings(photos, finder, monkeypatch):
    monkeypatch.setenv("HOME", str(photos.parent))
    monkeypatch.chdir(photos)
    predict("~/photos", out="~/photos", formats="yolo")
    (photos / "yolo").rename(photos / "labels")
    counts = inspect_dataset("~/photos", out="~/seen", size=64).to_json()
    assert (counts["images"], counts["classes"]) == (6, {"car": 6, "=boat": 0})
    assert score_results("~/photos", "~/photos", out="~/seen").summary["AP"] == pytest.approx(100)
    assert {"classes.png", "report.html"} <= set(os.listdir(photos.parent / "seen"))
