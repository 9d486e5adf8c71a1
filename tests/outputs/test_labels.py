"""Predictions as labels, as points, and ranked for labelling."""

import json
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from helpers.predict_cases import records, save_photo, save_raster, save_video, scene
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.datasets.gis.layers import read_layer
from sora_det.workflows.inspect import inspect_dataset
from sora_det.workflows.predict import predict

LABELS = ["coco", "cvat", "labelstudio", "yolo"]


def test_yolo_labels_of_subfolders_train_after_the_documented_step(tmp_path, finder):
    photos = tmp_path / "photos"
    for cars, name in enumerate(["top.png", "day1/a.png", "day2/a.png", "day2/deep/b.v2.png"]):
        save_photo(photos / name, scene([(24 * index, 8, 0) for index in range(cars)]))
    predict(photos, out=photos, formats="yolo", drawings=False)
    assert len((photos / "yolo/day2/deep/b.v2.txt").read_text().splitlines()) == 3
    (photos / "yolo").rename(photos / "labels")
    seen = inspect_dataset(photos, out=tmp_path / "seen", size=64).to_json()
    assert (seen["images"], seen["classes"]) == (4, {"car": 6, "=boat": 0})


def test_an_image_that_was_not_searched_never_passes_for_empty(tmp_path, finder):
    save_photo(tmp_path / "photos/a\1.png")
    save_photo(tmp_path / "photos/empty.png", scene([]))
    (tmp_path / "photos/bad.png").write_text("damaged")
    out = tmp_path / "out"
    predict(tmp_path / "photos", out=out, formats=LABELS, drawings=False)
    coco = COCO(out / "instances.json")
    assert [(each["file_name"], each["width"]) for each in coco.imgs.values()][1:] == [("empty.png", 128)]
    assert [(each["image_id"], each["bbox"], each["area"]) for each in coco.anns.values()] == [
        (1, [16, 32, 16, 16], 256)
    ]
    images = ElementTree.parse(out / "cvat/annotations.xml").findall("image")
    assert [(image.get("name"), len(image)) for image in images] == [("a?.png", 1), ("empty.png", 0)]
    tasks = json.loads((out / "labelstudio/tasks.json").read_text())
    assert [task["data"]["image"].partition("?d=")[2] for task in tasks] == ["photos/a%01.png", "photos/empty.png"]
    assert len(list(out.glob("yolo/*"))) == 2


def test_a_cvat_track_ends_when_its_object_goes(tmp_path, finder):
    pytest.importorskip("trackers")
    frames = [scene([] if index in (3, 4, 7) else [(16 + 2 * index, 32, 0)]) for index in range(8)]
    video = save_video(tmp_path / "a.mp4", frames)
    predict(video, out=tmp_path, formats="cvat", track=True, drawings=False)
    [track] = ElementTree.parse(tmp_path / "cvat/a.video.xml").findall("track")
    assert [(int(box.get("frame")), int(box.get("outside"))) for box in track] == [
        (0, 0), (1, 0), (2, 0), (3, 1), (5, 0), (6, 0), (7, 1)
    ]  # fmt: skip
    with pytest.raises(UserError, match="labelstudio is for images"):
        predict(video, out=tmp_path, formats="labelstudio")


def test_a_point_model_gives_points_everywhere(tmp_path, finder):
    finder.spec = msgspec.structs.replace(finder.spec, geometry="point")
    path = save_raster(tmp_path / "map.tif", scene([(16, 32, 1)]))
    predict(path, out=tmp_path, formats=[*LABELS, "csv", "visdrone", "gpkg"])
    [record] = records(tmp_path)
    assert (record["point"], record["bbox"]) == ([24, 40], [24, 40, 0, 0])
    assert ",24.0,40.0,0.0,0.0," in (tmp_path / "predictions.csv").read_text()
    assert (tmp_path / "visdrone/map.txt").read_text().startswith("24.0,40.0,0.0,0.0,")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "yolo/map.txt"), [1, 24 / 128, 40 / 96, 0, 0])
    assert COCO(tmp_path / "instances.json").anns[1]["keypoints"] == [24, 40, 2]
    assert ElementTree.parse(tmp_path / "cvat/annotations.xml").find("image/points").get("points") == "24.00,40.00"
    [region] = json.loads((tmp_path / "labelstudio/tasks.json").read_text())[0]["predictions"][0]["result"]
    assert (region["type"], region["value"]["x"]) == ("keypointlabels", 18.75)
    layer = read_layer(tmp_path / "map.gpkg")
    assert layer.geometries[0].wkt == "POINT (500001.2 4999998)" and "width_m" not in layer.fields
    red, _, blue = np.asarray(Image.open(tmp_path / "map.detections.jpg"), int).transpose(2, 0, 1)
    assert red[40, 24] > blue[40, 24] and (blue - red)[32, 18:30].min() > 80  # an orange dot, and no outline


def test_the_summary_ranks_the_doubtful_images_and_gives_each_scale(tmp_path, finder, capsys):
    images = {"sure": [(0, 0, 0), (32, 0, 0)], "empty": [], "unsure": [(0, 0, 1)], "both": [(0, 0, 0), (32, 0, 1)]}
    for name, squares in images.items():
        save_photo(tmp_path / f"{name}.png", scene(squares))
    assert main(["predict", str(tmp_path), "--out", str(tmp_path / "out"), "--no-drawings", "--gsd", "0.07"]) == 0
    summary, printed = json.loads((tmp_path / "out/summary.json").read_text()), capsys.readouterr().out
    assert summary["label_next"] == [str(tmp_path / f"{name}.png") for name in ("both", "unsure", "sure")]
    assert [source["doubt"] for source in summary["sources"]] == [0.7, 0, 0.2, 0.6]
    assert all(source["scale"]["gsd"] == 0.07 and source["scale"]["reason"] in printed for source in summary["sources"])
    assert ", ".join(summary["label_next"]) in printed
