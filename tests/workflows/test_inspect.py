import json
import shutil
from collections import Counter

import numpy as np
import pytest

from helpers.dataset_cases import coco_content, make_scenes, write, write_data, write_visdrone, write_voc
from sora_det.cli.main import main
from sora_det.datasets.inspection import size_advice
from sora_det.datasets.objects import Objects
from sora_det.datasets.options import DataOptions
from sora_det.geometry.detections import Detections
from sora_det.media.images import read_image
from sora_det.visualization.statistics import draw_sheet
from sora_det.workflows.inspect import inspect_dataset


def inspect(capsys, data, out, *options):
    assert main(["inspect", str(data), "--out", str(out), *options]) == 0
    return capsys.readouterr().out


def test_counts_problems_and_pictures(tmp_path, capsys):
    scenes = {"train": make_scenes(6, "t"), "val": make_scenes(3, "v")}
    for name, each in scenes.items():
        write_visdrone(each, tmp_path / name / "images", tmp_path / name / "annotations")
    train = tmp_path / "train"
    rows = ["5,5,9,9,1,1"] * 3 + ["5,5,9,9,1,2", "3,3,0,9,1,1", "-4,3,9,9,1,1", "20,20,9,0.1,1,1", "1,1,30,30,0,0"]
    write(train / "annotations" / "t001.txt", "\n".join(rows))
    shutil.copy(train / "images" / "t001.jpg", train / "images" / "copy.jpg")
    shutil.copy(train / "images" / "t000.jpg", tmp_path / "val" / "images" / "v001.jpg")
    (tmp_path / "train" / "images" / "t002.jpg").write_bytes(b"broken")

    found = json.loads(inspect(capsys, tmp_path, tmp_path / "out", "--json", "--size", "256"))

    counts = Counter(row[0] for each in scenes.values() for scene in each for row in scene.objects)
    assert {name: n for name, n in found["classes"].items() if n} == {**counts, "pedestrian": 5, "people": 1}
    assert (found["images"], found["objects"]) == (10, counts.total() + 6)
    assert [(each["images"], each["ignored"]) for each in found["splits"].values()] == [(7, 1), (3, 0)]
    assert {(each["kind"], *each["splits"]): each["count"] for each in found["problems"]} == {
        ("shared_images", "train", "val"): 1,
        ("duplicate_images", "train"): 1,
        ("unusable_images", "train"): 1,
        ("duplicate_boxes", "train"): 2,
        ("conflicting_boxes", "train"): 1,
        ("boxes_without_area", "train"): 1,
        ("boxes_past_the_edge", "train"): 1,
        ("small_boxes", "train"): 1,
        ("classes_without_objects", "train"): 5,
        ("classes_without_objects", "val"): 7,
    }
    assert list(found["pictures"]) == ["classes", "sizes", "samples"]
    assert all(read_image(path).std() > 10 for path in found["pictures"].values())


def test_annotations_alone_with_odd_names(tmp_path, capsys):
    content = coco_content(make_scenes(1))
    for category, name in zip(content["categories"], ("汽车", r"$\nonsense$", "a\x1b[2Jb"), strict=True):
        category["name"] = name
    text = inspect(capsys, write(tmp_path / "val.json", json.dumps(content)), tmp_path / "out")
    assert "汽车" in text and "a?[2Jb" in text and "a000.jpg: is missing" in text
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["classes.png", "sizes.png"]


def test_a_split_without_labels(tmp_path, capsys):
    make_scenes(1)[0].save(tmp_path / "VisDrone2019-DET-test-challenge" / "images")
    found = json.loads(inspect(capsys, tmp_path, tmp_path / "out", "--json"))
    assert [found[key] for key in ("images", "objects", "problems", "pictures")] == [1, 0, [], {}]


def test_a_bad_size(tmp_path, capsys):
    assert main(["inspect", str(tmp_path), "--size", "100"]) == 2
    assert "--size is 100" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("side", "long_side", "expected"),
    [(20, 1000, ["suits"]), (4, 1000, ["100.0%", "`--size 1024` that is 0.0%"]), (6, 6000, ["100.0%", "`--tile 640`"])],
)
def test_size_advice(side, long_side, expected):
    objects = Objects(np.zeros(1, int), np.zeros(1, int), np.array([[0.0, 0, side, 50]]), np.array([long_side]))
    advice = size_advice([objects], 640)
    assert all(words in line for words, line in zip(expected, advice, strict=True))


def test_the_sheet_tints_what_is_ignored(tmp_path):
    grey = np.full((64, 64, 3), 90, np.uint8)
    draw_sheet(tmp_path / "a.jpg", [(grey, Detections.empty(("car",)), np.array([[0.0, 0, 32, 16]]))])
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[[8, 40], [16, 8]], [[145, 60, 145], [90] * 3], atol=3)


def test_the_sheet_gives_names_without_scores(tmp_path):
    sheets = []
    for score, name in ((1.0, "car"), (0.37, "car"), (1.0, "")):
        found = Detections(np.array([[100.0, 100, 160, 140]]), np.array([score]), np.array([0]), (name,))
        draw_sheet(tmp_path / "a.jpg", [(np.full((200, 200, 3), 90, np.uint8), found, np.zeros((0, 4)))])
        sheets.append(read_image(tmp_path / "a.jpg")[80:])
    assert (sheets[0] == sheets[1]).all() and (sheets[0] != sheets[2]).any()


def test_two_formats_in_one_folder_and_a_region_without_area(tmp_path):
    data = tmp_path / "data"
    write_voc(make_scenes(1), data, data)
    write(data / "a000.txt", "5,5,9,9,1,1,0,0\n5,4,10,0,0,0,0,0")
    found = inspect_dataset(data, out=tmp_path / "out", size=64)
    assert [each.count for each in found.problems if each.kind == "boxes_without_area"] == [1]


def test_unused_files_are_problems_and_choices_are_notes(tmp_path, capsys):
    paths = [write_data("yolo", make_scenes(3), tmp_path / "a"), write_data("csv", make_scenes(3, "b"), tmp_path / "b")]
    stray = write(paths[0] / "labels" / "lost.txt", "0 .5 .5 .1 .1")
    write(
        paths[1] / "boxes.csv", "image_path,xmin,ymin,xmax,ymax,label\nb000.jpg,1,1,20,20,ship\nb001.jpg,1,1,9,9,ship"
    )
    assert (
        main(
            [
                "inspect",
                *map(str, paths),
                "--unlabelled",
                "background",
                "--size",
                "64",
                "--out",
                str(tmp_path / "out"),
                "--json",
            ]
        )
        == 0
    )
    found = json.loads(capsys.readouterr().out)
    assert (found["images"], found["classes"]["ship"]) == (6, 2)
    assert [each["examples"] for each in found["problems"] if each["kind"] == "unused_labels"] == [[str(stray)]]
    assert [each["kind"] for each in found["notes"]] == ["background_images", "training"]


def test_points_on_a_raster_of_four_bands(tmp_path, real_data):
    options = DataOptions(bands=("nir", "red", "green"))
    found = inspect_dataset(real_data / "gis" / "naip", out=tmp_path, size=64, options=options)
    assert (found.problems, found.to_json()["objects"], list(found.pictures)) == (
        [],
        194,
        ["classes", "samples", "area"],
    )
