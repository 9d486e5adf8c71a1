"""`--area`, `--zones` and the intervals of counts. The test rasters have 5 cm pixels."""

import csv
import json
import re

import msgspec
import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio.warp import transform_geom

from helpers.gdal_tools import features, gdal, needs_gdal
from helpers.predict_cases import UTM, records, save_photo, save_raster, scene
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.evaluation.intervals import count_interval
from sora_det.workflows.predict import predict

HECTARES_PER_PIXEL = 0.05**2 / 1e4


def save_polygons(path, geometries, properties=None, *, degrees=True):
    """`geometries` are in pixels of the test rasters."""
    a, b, c, d, e, f = UTM["transform"][:6]
    shapes = [shapely.affinity.affine_transform(each, (a, b, d, e, c, f)).__geo_interface__ for each in geometries]
    shapes = [transform_geom(UTM["crs"], "EPSG:4326", each) if degrees else each for each in shapes]
    rows = zip(shapes, properties or [{}] * len(shapes), strict=True)
    content = {"type": "FeatureCollection", "features": [{"geometry": g, "properties": p} for g, p in rows]}
    crs = {} if degrees else {"crs": {"type": "name", "properties": {"name": UTM["crs"]}}}
    path.write_text(json.dumps(content | crs))
    return path


def centres(out):
    return sorted((round(x + w / 2), round(y + h / 2)) for x, y, w, h in (each["bbox"] for each in records(out)))


def test_an_area_gives_its_part_of_the_full_search_for_less_work(tmp_path, finder):
    squares = [(x, y, 0) for x in range(10, 1000, 90) for y in (20, 110, 200)]
    path = save_raster(tmp_path / "map.tif", scene(squares, (256, 1024)))
    predict(path, out=tmp_path / "all", tile=128, drawings=False)
    windows, finder.seen = finder.seen, 0
    triangle = shapely.Polygon([(100, 0), (300, 0), (100, 256)])
    area = save_polygons(tmp_path / "area.geojson", [triangle])
    predict(path, out=tmp_path / "out", tile=128, area=area)
    inside = [(x, y) for x, y in centres(tmp_path / "all") if x > 100 and (x - 100) / 200 + y / 256 < 1]
    assert centres(tmp_path / "out") == inside and len(inside) == 5
    assert finder.seen < windows / 2
    assert Image.open(tmp_path / "out/map.detections.jpg").size == (328, 256)

    save_polygons(area, [shapely.box(900, 0, 1024, 60)])
    assert predict(path, out=tmp_path / "out", tile=128, area=area).counts == {"car": 1}
    left_out = json.loads(re.search(r'"unsearched":(\[.*?\]\])', (tmp_path / "out/review.html").read_text())[1])
    assert sum(shapely.box(*box).area for box in left_out) == pytest.approx(1024 * 256 - 124 * 60, abs=800)


def test_zones_count_each_object_once_and_only_the_ground_searched(tmp_path, finder, capsys):
    mask = np.ones((96, 128), bool)
    mask[:, 112:] = False
    squares = [(8, 8, 0), (8, 40, 1), (56, 70, 0), (80, 8, 0)]  # the third lies on the border of the zones
    path = save_raster(tmp_path / "map.tif", scene(squares), mask=mask)
    boxes = [shapely.box(0, 0, 64, 96), shapely.box(64, 0, 160, 96), shapely.box(500, 0, 600, 96)]
    properties = [
        {"Name": name, "count": 7, "fid": 1, "=code": code} for name, code in (("=a", 1), ("b", "x"), ("", []))
    ]
    zones = save_polygons(tmp_path / "zones.geojson", boxes, properties, degrees=False)
    before = zones.read_bytes()
    assert main(["predict", str(path), "--zones", str(zones), "--out", str(tmp_path), "--format", "geojson"]) == 0

    west, east, far = json.loads((tmp_path / "summary.json").read_text())["zones"]
    assert (west["zone"], west["counts"], east["counts"]) == ("=a", {"car": 1, "=boat": 1}, {"car": 2})
    assert (east["covered"], east["area_ha"]) == (0.5, pytest.approx(48 * 96 * HECTARES_PER_PIXEL))
    assert east["per_ha"] == pytest.approx(2 / (48 * 96 * HECTARES_PER_PIXEL), abs=0.001)
    assert (far["zone"], far["covered"], far["per_ha"]) == ("3", 0, None)
    with (tmp_path / "zone_counts.csv").open(newline="") as file:
        rows = [[row[key] for key in ("zone", "count", "n_car", "n__boat", "_code")] for row in csv.DictReader(file)]
    assert rows == [["'=a", "2", "1", "1", "1"], ["b", "2", "2", "0", "x"], ["3", "", "", "", "[]"]]
    assert "1,736.1" in capsys.readouterr().out and zones.read_bytes() == before


@needs_gdal
def test_gdal_counts_as_many_in_random_zones_over_two_rasters(tmp_path, finder, caplog):
    rng = np.random.default_rng(0)
    squares = [(x, y, 0) for x in range(4, 120, 20) for y in range(4, 90, 20)]
    beside = UTM["transform"] @ rasterio.Affine.translation(128, 0)
    paths = [save_raster(tmp_path / "a.tif", scene(squares, side=10))]
    paths.append(save_raster(tmp_path / "b.tif", scene(squares[::2], side=10), transform=beside))
    polygons = [shapely.MultiPoint(rng.uniform(0, (256, 96), (5, 2))).convex_hull for _ in range(6)]
    gdal("ogr2ogr", "-t_srs", "EPSG:3857", tmp_path / "z.shp", save_polygons(tmp_path / "z.geojson", polygons))
    summary = predict(paths, out=tmp_path, zones=tmp_path / "z.shp", centres=True, drawings=False)

    gdal("ogr2ogr", tmp_path / "counts.shp", tmp_path / "zone_counts.gpkg")
    for source in ("a", "b"):
        gdal("ogr2ogr", "-append", tmp_path / "zone_counts.gpkg", tmp_path / f"{source}.gpkg")
    query = (
        "SELECT z.count AS ours, ST_Area(z.geom) / 10000 AS ha, "
        "(SELECT COUNT(*) FROM detections d WHERE ST_Within(d.geom, z.geom)) AS theirs FROM zone_counts z"
    )
    rows = features(tmp_path / "zone_counts.gpkg", "-sql", query)
    assert (
        [int(row["ours"]) for row in rows] == [int(row["theirs"]) for row in rows] == [z.count for z in summary.zones]
    )
    assert [zone.area_ha for zone in summary.zones] == pytest.approx([float(row["ha"]) for row in rows], abs=1e-6)
    assert max(zone.count for zone in summary.zones) > 5 and "overlap" not in caplog.text

    save_raster(paths[1], scene(squares, side=10))
    predict(paths, out=tmp_path / "twice", zones=tmp_path / "z.shp", drawings=False)
    assert "objects there count twice" in caplog.text


def test_counts_have_intervals_only_under_the_settings_of_validation(tmp_path, finder):
    calibration = (1.5, 0.1, 0.01)
    finder.spec = msgspec.structs.replace(finder.spec, thresholds=(0.5, 0.5), count_calibration=(calibration, None))
    path = save_raster(tmp_path / "map.tif", scene([(8, 8, 0), (40, 8, 0), (80, 8, 0), (8, 40, 1)]))
    options = {"out": tmp_path, "zones": save_polygons(tmp_path / "z.geojson", [shapely.box(0, 0, 64, 96)])}
    summary = predict(path, **options)
    low, high = count_interval(3, calibration)
    assert (summary.counts, summary.intervals) == ({"car": 3}, {"car": (low, high)})
    assert summary.zones[0].interval == count_interval(2, calibration) and f"{low} to {high}" in summary.table()
    summary = predict(path, conf=0.3, **options)
    assert (summary.counts["=boat"], summary.intervals, summary.zones[0].interval) == (1, {}, None)


@pytest.mark.parametrize("option", ["area", "zones"])
@pytest.mark.parametrize(
    ("geometries", "message"),
    [
        ([], "z.geojson: holds no polygon"),
        ([shapely.box(0, 0, 9, 9), shapely.Point(5, 5)], "z.geojson: feature 2 is a Point"),
        ([shapely.box(900, 0, 999, 99)], "z.geojson: none of its polygons lies on .*map.tif"),
        (None, "photo.png: is not a georeferenced raster"),
    ],
)
def test_regions_that_cannot_apply_are_refused_before_any_work(tmp_path, option, geometries, message):
    sources = [save_raster(tmp_path / "map.tif", scene()), save_photo(tmp_path / "photo.png")]
    layer = save_polygons(tmp_path / "z.geojson", [shapely.box(0, 0, 9, 9)] if geometries is None else geometries)
    with pytest.raises(UserError, match=message):
        predict(sources if geometries is None else sources[0], out=tmp_path / "out", **{option: layer})
    assert not (tmp_path / "out").exists()
