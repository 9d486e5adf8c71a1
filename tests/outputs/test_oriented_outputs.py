"""Oriented boxes in every file of `predict` and `test`."""

import csv
import json
import re
import shutil
import zipfile
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
import shapely
from rasterio import Affine
from rasterio.warp import transform

from helpers.deploy_cases import NARROW_SPEC, write_weights
from helpers.oriented_cases import SHIPS, ShipFinder, assert_outlines, oriented_detections, turned
from helpers.predict_cases import (
    CLASSES,
    contents,
    records,
    save_drone_photo,
    save_photo,
    save_raster,
    save_video,
    scene,
)
from sora_det.cli.main import main
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.gis.layers import read_layer
from sora_det.evaluation.protocols import score
from sora_det.evaluation.results import read_results
from sora_det.geometry.oriented import corners
from sora_det.visualization.drawing import draw_detections
from sora_det.workflows.predict import predict


@pytest.fixture
def finder(monkeypatch):
    return ShipFinder().install(monkeypatch)


def whole_split(data, **options):
    dataset = open_dataset(data, options)
    return dataset.split(*dataset.split_names)


def in_metres(points, crs, centre):
    """East and true north of a longitude and latitude, by PROJ."""
    local = f"+proj=aeqd +lon_0={centre[0]} +lat_0={centre[1]} +datum=WGS84"
    return np.array(transform(crs, local, *np.transpose(points))).T


def test_records_keep_the_bounds_and_add_the_polygon(tmp_path, finder):
    predict(save_photo(tmp_path / "a.png"), out=tmp_path, formats=["csv", "visdrone"])
    assert_outlines([record["polygon"] for record in records(tmp_path)], SHIPS)
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert_outlines([[float(row[key]) for key in row if key.startswith("polygon")] for row in rows], SHIPS)
    bounds = np.array([(*xy.min(0), *np.ptp(xy, axis=0)) for xy in (turned(*ship[:5]) for ship in SHIPS)])
    assert [record["bbox"] for record in records(tmp_path)] == pytest.approx(bounds, abs=0.01)
    assert np.loadtxt(tmp_path / "visdrone/a.txt", delimiter=",")[:, :4] == pytest.approx(bounds, abs=0.01)


@pytest.mark.parametrize(
    ("format", "labels"),
    [
        ("dota", "dota/labelTxt"),
        ("yolo", "yolo"),
        ("coco", "instances.json"),
        ("cvat", "cvat/annotations.xml"),
        ("labelstudio", "labelstudio/tasks.json"),
    ],
)
def test_labels_come_back_through_our_readers(tmp_path, finder, format, labels):
    photos, out = tmp_path / "photos", tmp_path / "out"
    predict(save_photo(photos / "a.png"), out=out, formats=format, drawings=False)
    if format == "yolo":
        shutil.copy(out / "classes.txt", out / "yolo")
    if format == "labelstudio":  # as a person submits them
        (out / labels).write_text((out / labels).read_text().replace('"predictions"', '"annotations"'))
    split = whole_split(photos, labels=out / labels)
    assert_outlines(corners(split.oriented_boxes()), SHIPS)
    assert [split.classes[label] for label in split.labels] == [CLASSES[ship[5]] for ship in SHIPS]


def test_task1_files_score_against_the_labels_beside_them(tmp_path, finder):
    photos, out = tmp_path / "photos", tmp_path / "out"
    for name in ("day1/a.png", "day2/a.png", "day2/b.v2.png"):
        save_photo(photos / name)
    predict(photos, out=out, formats="dota", drawings=False)
    shutil.copytree(out / "dota/labelTxt", photos, dirs_exist_ok=True)
    split = whole_split(photos)
    assert len(split) == 3
    for results in (out / "dota", out):
        scores = score(split, read_results(results, split))
        assert (scores.protocol, scores.summary["AP"]) == ("dota", 100)


def test_a_box_longer_than_its_image_is_cut_where_a_tool_would_refuse_it(tmp_path, finder):
    finder.ships = [(64, 48, 170, 6, 37, 0, 0.9)]
    predict(save_photo(tmp_path / "a.png"), out=tmp_path, formats=["yolo", "labelstudio"], drawings=False)
    assert np.ptp(np.loadtxt(tmp_path / "yolo/a.txt")[1:].reshape(4, 2), axis=0).tolist() == [1, 1]
    [region] = json.loads((tmp_path / "labelstudio/tasks.json").read_text())[0]["predictions"][0]["result"]
    assert (region["value"]["width"], region["value"]["rotation"]) == pytest.approx((100, 37))


def test_a_stopped_job_goes_on_to_the_same_files(tmp_path, finder):
    for name in "abc":
        save_photo(tmp_path / f"photos/{name}.png")
    save_video(tmp_path / "photos/v.mp4", [scene()] * 3)
    options = {"formats": ["dota", "cvat", "csv"], "drawings": False}
    predict(tmp_path / "photos", out=tmp_path / "whole", **options)
    searched, finder.seen, finder.stop_at = finder.seen, 0, finder.seen - 1
    with pytest.raises(KeyboardInterrupt):
        predict(tmp_path / "photos", out=tmp_path / "resumed", **options)
    finder.seen, finder.stop_at = 0, None
    predict(tmp_path / "photos", out=tmp_path / "resumed", **options)
    assert 0 < finder.seen < searched
    assert contents(tmp_path / "whole").items() <= contents(tmp_path / "resumed").items()
    first = ElementTree.parse(tmp_path / "resumed/cvat/v.video.xml").find("track/box")
    assert [first.get(key) for key in ("xtl", "ybr", "rotation")] == ["10.00", "52.00", "35.00"]


def test_an_image_without_objects_gives_empty_files(tmp_path, finder):
    finder.ships = []
    formats = ["csv", "dota", "yolo", "coco", "cvat", "labelstudio", "geojson"]
    summary = predict(
        [save_raster(tmp_path / "a.tif", scene()), save_drone_photo(tmp_path / "b.jpg")], out=tmp_path, formats=formats
    )
    assert (summary.errors, records(tmp_path), (tmp_path / "dota/Task1_car.txt").read_text()) == ([], [], "")


@pytest.mark.parametrize(
    ("crs", "placing"),
    [
        ("EPSG:32633", Affine(0.5, 0, 700000, 0, -0.5, 7700000)),  # grid north is five degrees off
        ("EPSG:32633", Affine.translation(500000, 5000000) @ Affine.rotation(25) @ Affine.scale(0.5, -0.5)),
        ("EPSG:32633", Affine(0.5, 0, 500000, 0, 0.5, 5000000)),  # south is up
        ("EPSG:4326", Affine(1e-5, 0, 179.9994, 0, -1e-5, 60)),  # narrow pixels, across the antimeridian
        ("EPSG:3857", Affine(1, 0, 1000000, 0, -1, 8000000)),
        ("EPSG:2263", Affine(2, 0, 1000000, 0, -2, 200000)),  # feet
    ],
)
def test_a_rasters_layer_has_true_lengths_and_headings(tmp_path, finder, crs, placing):
    predict(
        save_raster(tmp_path / "a.tif", scene(), crs=crs, transform=placing),
        out=tmp_path,
        drawings=False,
        tile="off",
        size=128,
    )
    layer = read_layer(tmp_path / "a.gpkg")
    rings = [shapely.get_coordinates(polygon)[:4] for polygon in layer.geometries]
    assert_outlines([np.transpose(~placing @ ring.T) for ring in rings], SHIPS)
    for n, (ship, record) in enumerate(zip(SHIPS, records(tmp_path), strict=True)):
        centre = record["ground"]["longitude"], record["ground"]["latitude"]
        bow = ship[:2] + ship[2] / 2 * np.array([np.cos(np.radians(ship[4])), np.sin(np.radians(ship[4]))])
        [(east, north)] = in_metres([placing @ tuple(bow)], crs, centre)
        length, area = 2 * np.hypot(east, north), shapely.Polygon(in_metres(rings[n], crs, centre)).area
        fields = {name: layer.fields[name][n] for name in ("length_m", "width_m", "heading")}
        assert (fields["length_m"], fields["width_m"]) == pytest.approx((length, area / length), abs=0.03)
        assert (fields["heading"] - np.degrees(np.arctan2(east, north)) + 90) % 180 == pytest.approx(90, abs=0.06)
        assert layer.fields["area_m2"][n] == pytest.approx(area, rel=0.01)
        assert fields.items() <= record["ground"].items()


def test_a_placed_photos_layer_has_the_turned_outlines(tmp_path, finder):
    """The camera faces east, so the picture's x runs south and its y west."""
    photo, gsd = save_drone_photo(tmp_path / "a.jpg"), 40 / (24 * 160 / np.hypot(36, 24))
    predict(photo, out=tmp_path, formats=["gpkg", "csv"])
    layer = read_layer(tmp_path / "a.gpkg")
    rings = [in_metres(shapely.get_coordinates(each)[:4], "EPSG:4326", (9, 46)) for each in layer.geometries]
    assert_outlines([(64, 48) - ring[:, ::-1] / gsd for ring in rings], SHIPS, 0.1)
    assert layer.fields["heading"].tolist() == [ship[4] % 180 for ship in SHIPS]
    assert layer.fields["length_m"] == pytest.approx([ship[2] * gsd for ship in SHIPS], abs=0.01)
    row = next(csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert [float(row[key]) for key in ("length_m", "width_m", "heading")] == pytest.approx(
        [100 * gsd, 8 * gsd, 35], abs=0.01
    )
    predict(photo, out=tmp_path, formats="gpkg", centres=True)
    assert read_layer(tmp_path / "a.gpkg").geometries[0].geom_type == "Point"


def test_zones_and_areas_go_by_centres(tmp_path, finder):
    west = shapely.box(500000, 4999995, 500003.25, 5000000)  # to x = 65
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    feature = {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(west)}
    (layer := tmp_path / "west.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "crs": crs, "features": [feature]})
    )
    raster, options = save_raster(tmp_path / "a.tif", scene()), {"tile": "off", "size": 128}
    assert predict(raster, out=tmp_path / "zones", zones=layer, **options).zones[0].counts == {"car": 1, "=boat": 1}
    predict(raster, out=tmp_path / "area", area=layer, **options)
    assert_outlines([record["polygon"] for record in records(tmp_path / "area")], [SHIPS[0], SHIPS[2]])


def test_a_drawing_has_the_outline_and_not_the_bounds():
    drawing = draw_detections(
        np.zeros((200, 300, 3), np.uint8),
        oriented_detections([(200, 130, 24, 10, 30, 0, 0.9)], ["too long to be a label"]),
        steady=True,
    )
    y, x = np.nonzero(drawing[60:, :, 0] > 100)
    outline = shapely.LinearRing(turned(200, 130, 24, 10, 30))
    assert shapely.hausdorff_distance(shapely.multipoints(np.c_[x, y + 60] + 0.5), outline) < 1.5


def test_test_scores_oriented_weights_and_writes_the_submission(tmp_path, finder, capsys, monkeypatch):
    monkeypatch.setattr("sora_det.workflows.test.measure_model", lambda _: {})
    finder.spec = msgspec.structs.replace(NARROW_SPEC, classes=CLASSES, geometry="oriented")
    weights, data, out = write_weights(tmp_path / "best.safetensors", finder.spec), tmp_path / "data", tmp_path / "out"
    save_photo(data / "val/images/a.png")
    (data / "val/labelTxt").mkdir()
    labelled = [*SHIPS[1:], (60, 48, 100, 8, -35, 0)]  # the first crosses its object
    rows = [" ".join(map(str, [*turned(*ship[:5]).ravel(), CLASSES[ship[5]], 0])) for ship in labelled]
    (data / "val/labelTxt/a.txt").write_text("\n".join(rows))

    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    scores = run("test", weights, "--data", data, "--out", out, "--show-dir", out / "shown")
    assert (scores["protocol"], scores["counts"]["P"]) == ("dota", 80)
    assert scores["per_class"]["car"]["AP50"] == pytest.approx(100 * 7 / 11 * 2 / 3)
    assert zipfile.ZipFile(out / "submission.zip").namelist() == ["Task1_=boat.txt", "Task1_car.txt"]
    assert run("score", data, out / "submission.zip")["AP"] == scores["AP"]
    assert run("score", data, out, "--protocol", "voc")["AP50"] == 100
    drawn = re.findall(r'<polygon points="([^"]*)"><title>car', (out / "report.html").read_text())
    assert_outlines([list(map(float, each.split())) for each in drawn[:2]], [SHIPS[1], SHIPS[3]], 0.1)
    assert len(drawn) == 4
