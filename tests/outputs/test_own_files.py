"""Results go among people's labels and layers without displacing any."""

import os

import pytest

from helpers.predict_cases import contents, records, save_photo, save_raster, scene
from sora_det.inference.sources import Source
from sora_det.outputs.journal import Journal
from sora_det.outputs.results import SourceResult
from sora_det.outputs.summary import summarise
from sora_det.workflows.predict import predict

BOTH = [(16, 32, 0), (64, 48, 1)]


def ids(path):
    return [int(line.split()[0]) for line in path.read_text().splitlines()]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffship\r\n=Boat\r\nCar"),
        ("labels/classes.txt", "ship\n=boat\ncar\n"),
        ("data.yaml", "train: images\nval: images\nnames: {0: ship, 1: '=boat', 2: car}"),
    ],
)
def test_yolo_ids_follow_the_data_sets_list(tmp_path, finder, name, text):
    save_photo(tmp_path / "images/a.png", scene(BOTH))
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.1 0.1\n")
    write(tmp_path / name, text)
    before = contents(tmp_path)
    predict(tmp_path / "images", out=tmp_path, formats=["yolo"], drawings=False)
    assert ids(tmp_path / "yolo/a.txt") == [2, 1]
    assert before.items() <= contents(tmp_path).items()
    assert contents(tmp_path).keys() - before.keys() == {"yolo/a.txt", "predictions.json", "summary.json"}


def test_classes_that_the_list_lacks_come_after_it(tmp_path, finder, caplog):
    write(tmp_path / "classes.txt", "ship\n=boat\n")
    predict(save_photo(tmp_path / "a.png", scene(BOTH)), out=tmp_path, formats=["yolo"], drawings=False)
    assert ids(tmp_path / "yolo/a.txt") == [2, 1] and "lacks car" in caplog.text
    assert (tmp_path / "classes.txt").read_text() == "ship\n=boat\n"
    assert (tmp_path / "yolo/classes.txt").read_text() == "ship\n=boat\ncar\n"


@pytest.mark.parametrize("in_use", [False, True])
def test_our_own_list_gives_way_to_other_weights_unless_labels_depend_on_it(tmp_path, finder, in_use):
    photo, options = save_photo(tmp_path / "a.png"), {"out": tmp_path, "formats": ["yolo"], "drawings": False}
    predict(photo, **options)
    if in_use:
        (tmp_path / "yolo").rename(tmp_path / "labels")
    finder.spec = type(finder.spec)({}, ("=boat", "car"))
    predict(photo, conf=0.5, **options)
    listed = (tmp_path / "classes.txt").read_text().split()
    assert listed == (["car", "=boat"] if in_use else ["=boat", "car"])
    assert [listed[each] for each in ids(tmp_path / "yolo/a.txt")] == [records(tmp_path)[0]["category_name"]]


def test_peoples_files_and_corrections_stay_and_ours_go_beside_them(tmp_path, finder, caplog):
    path = save_raster(tmp_path / "map.tif", scene(BOTH))
    theirs = {
        "map.gpkg": "map.detections.gpkg",
        "map.geojson": "map.detections.geojson",
        "instances.json": "instances.detections.json",
        "cvat/annotations.xml": "cvat.detections/annotations.xml",
        "visdrone/map.txt": "visdrone.detections/map.txt",
    }
    options = {"formats": ["gpkg", "geojson", "kml", "coco", "cvat", "visdrone", "yolo"], "drawings": False}
    for name in theirs:
        write(tmp_path / name, "mine")
    predict(path, out=tmp_path, **options)
    write(tmp_path / "yolo/map.txt", "mine")
    theirs["yolo/map.txt"] = "yolo.detections/map.txt"
    predict(path, out=tmp_path, conf=0.5, **options)

    predict(path, out=tmp_path / "clean", conf=0.5, **options)
    after, clean = contents(tmp_path), contents(tmp_path / "clean")
    for name, beside in theirs.items():
        assert (after[name], after[beside]) == (b"mine", clean[name]) and beside.split("/")[0] in caplog.text
    assert after["map.kml"] == clean["map.kml"] and os.listdir(tmp_path / "cvat") == ["annotations.xml"]


def test_a_folder_of_the_first_release_is_taken_up(tmp_path, finder):
    """Its journal opens, but is not reused, since that release capped the boxes. Nothing in the folder is lost."""
    path, out = save_raster(tmp_path / "map.tif", scene(BOTH)), tmp_path / "out"
    journal = Journal(out / ".sora-det", Source(str(path), "map", "map.tif"), "first release")
    lines = (
        '{"type":"Begin","height":96,"width":128,"gps":null,"crc":"b2cd6c3b"}\n'
        '{"type":"Part","boxes":[[1.0,2.0,9.0,8.0]],"scores":[0.5],"labels":[1],"crc":"6168f21a"}\n'
        '{"type":"End","complete":true,"error":null,"drawing":null,"crc":"00117cb2"}\n'
    )
    write(journal.path, lines)
    stored = summarise(SourceResult(Source(str(path), "map", "map.tif"), journal.load(), ("car", "van")))
    assert (stored.status, stored.counts, stored.scale) == ("done", {"van": 1}, None)

    old = {
        "map.geojson": '{"type":"FeatureCollection","features":[{"properties":{"bbox_px":[1.0,2.0,8.0,6.0]}}]}',
        "yolo/map.txt": "1 0.04 0.05 0.06 0.06\n",
        "classes.txt": "car\nvan\n",
        "summary.json": "{}",
    }
    for second, (name, text) in enumerate(old.items()):
        write(out / name, text)
        os.utime(out / name, (second, second))
    predict(path, out=out, formats=["geojson", "yolo"], drawings=False)
    assert ids(out / "yolo/map.txt") == [0, 1] and (out / "classes.txt").read_text() == "car\n=boat\n"
    assert "width_m" in (out / "map.geojson").read_text() and journal.path.read_text() == lines
    [earlier] = out.glob("earlier/*")
    assert contents(earlier) == {name: text.encode() for name, text in old.items()}
