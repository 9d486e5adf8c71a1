import json
import math

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio import Affine

from helpers.gdal_tools import features, gdal, needs_gdal
from helpers.predict_cases import CLASSES, UTM, records, save_photo, save_raster, scene
from media.test_remote import certificate, https  # noqa: F401
from sora_det import Detections, UserError
from sora_det.cli.main import main
from sora_det.datasets.gis.layers import read_layer
from sora_det.inference.geo import to_geojson
from sora_det.inference.gps import Position, gps_position
from sora_det.workflows.predict import predict

EARTH_RADIUS = 6378137


def found(*boxes):
    return Detections(np.float32(boxes).reshape(-1, 4), np.full(len(boxes), 0.5), np.zeros(len(boxes), int), CLASSES)


def signed_area(ring):
    x, y = (np.array(ring) - ring[0]).T
    return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def test_web_mercator_by_its_formula(tmp_path):
    path = save_raster(tmp_path / "a.tif", scene(), crs="EPSG:3857", transform=Affine(0.5, 0, 1e6, 0, -0.5, 6e6))
    [feature] = to_geojson(found((10, 20, 30, 60)), path)["features"]
    ring = np.array(feature["geometry"]["coordinates"][0])
    west, east = (math.degrees((1e6 + x / 2) / EARTH_RADIUS) for x in (10, 30))
    north, south = (math.degrees(math.atan(math.sinh((6e6 - y / 2) / EARTH_RADIUS))) for y in (20, 60))
    expected = [[west, north], [west, south], [east, south], [east, north], [west, north]]
    np.testing.assert_allclose(ring, expected, rtol=0, atol=6e-9)
    shrink = math.cos(math.radians(north))
    assert feature["properties"] == {
        "class": "car", "class_id": 1, "score": 0.5, "x_px": 10, "y_px": 20, "width_px": 20, "height_px": 40,
        "width_m": pytest.approx(10 * shrink, 0.005), "height_m": pytest.approx(20 * shrink, 0.005),
        "area_m2": pytest.approx(200 * shrink**2, 0.005),
    }  # fmt: skip
    assert to_geojson(found(), path) == {"type": "FeatureCollection", "features": []}


@needs_gdal
@pytest.mark.parametrize(
    "place",
    [
        UTM,
        {"crs": "EPSG:32633", "transform": Affine(0.02, -0.04, 500000, 0.04, 0.02, 5000000)},
        {"crs": "EPSG:4326", "transform": Affine(1e-6, 0, -70.5, 0, -1e-6, -33.4)},
        {"crs": "EPSG:2193", "transform": Affine(0.1, 0, 1750000, 0, -0.1, 5430000)},
    ],
    ids=["utm", "turned and mirrored", "degrees", "northing first"],
)
def test_gdal_agrees(tmp_path, finder, place):
    path = save_raster(tmp_path / "map.tif", scene([(16, 32, 0)]), **place)
    predict(path, out=tmp_path / "out", formats=["geojson"])
    file = tmp_path / "out" / "map.geojson"
    [ring] = json.loads(file.read_text())["features"][0]["geometry"]["coordinates"]
    corners = gdal("gdaltransform", "-t_srs", "EPSG:4326", "-output_xy", path, text="16 32\n32 32\n32 48\n16 48\n")
    distances = np.abs(np.array(ring[:4])[:, None] - np.loadtxt(corners.splitlines())).max(axis=2)
    assert distances.min(axis=0).max() < 1e-8
    assert ring[0] == ring[4] and signed_area(ring) > 0
    report = gdal("ogrinfo", "-ro", "-al", file)
    assert all(text in report for text in ("Geometry: Polygon", "Feature Count: 1", "WGS 84", "class (String) = car"))


@pytest.mark.parametrize(
    "place",
    [
        {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 179.995, 0, -1e-4, -16.8)},
        {"crs": "EPSG:32760", "transform": Affine(100, 0, 815000, 0, -100, 8140000)},
    ],
)
def test_boxes_are_cut_at_the_antimeridian(tmp_path, place):
    path = save_raster(tmp_path / "a.tif", scene(), **place)
    west, crossing, east = (
        feature["geometry"]
        for feature in to_geojson(found((0, 0, 10, 10), (0, 0, 120, 10), (110, 0, 120, 10)), path)["features"]
    )
    assert west["coordinates"][0][0][0] > 179 and -180 < east["coordinates"][0][0][0] < -179
    [after], [before] = sorted(crossing["coordinates"])
    assert crossing["type"] == "MultiPolygon"
    assert max(x for x, _ in before) == 180 and min(x for x, _ in after) == -180
    assert min(signed_area(before), signed_area(after)) > 0
    assert signed_area(before) + signed_area(after) == pytest.approx(12 * signed_area(west["coordinates"][0]), 1e-3)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize(
    "place", [{"crs": None}, {"transform": None}, {"crs": 'LOCAL_CS["site",UNIT["metre",1]]'}, {"crs": "EPSG:4326"}]
)
def test_a_raster_with_no_place_is_refused_before_any_work(tmp_path, place):
    with pytest.raises(UserError, match=r"a\.tif: .*leave out --format geojson"):
        predict(save_raster(tmp_path / "a.tif", scene(), **place), out=tmp_path / "out", formats=["geojson"])
    assert not (tmp_path / "out").exists()


def test_a_photo_among_maps_is_reported_and_keeps_its_other_results(tmp_path, finder):
    sources = [save_photo(tmp_path / "photo.png"), save_raster(tmp_path / "map.tif", scene())]
    summary = predict(sources, out=tmp_path / "out", formats=["geojson"])
    assert len(summary.errors) == 1 and "photo.png: records no GPS position" in summary.errors[0]
    assert [path.name for path in (tmp_path / "out").glob("*.geojson")] == ["map.geojson"]
    assert [record["image_id"] for record in records(tmp_path / "out")] == ["photo", "map"]


@needs_gdal
@pytest.mark.parametrize("suffix", ["gpkg", "geojson", "kml"])
def test_a_layer_survives_as_a_shapefile_with_sizes_in_metres(tmp_path, finder, suffix):
    place = {"crs": "EPSG:2263", "transform": Affine(0.5, 0, 1e6, 0, -0.25, 2e5)}  # in US survey feet
    path = save_raster(tmp_path / "map.tif", scene([(16, 32, 0), (64, 48, 1)]), **place)
    predict(path, out=tmp_path, formats=[] if suffix == "gpkg" else [suffix], drawings=False)
    expected = {"class_id": 2, "score": 0.4, "x_px": 64, "width_px": 16, "width_m": 2.438, "height_m": 1.219}
    # GDAL's reader of KML adds fields of its own, with long names.
    chosen = ["-select", ",".join(["class", *expected])] if suffix == "kml" else []
    gdal("ogr2ogr", "-t_srs", "EPSG:2263", tmp_path / "map.shp", tmp_path / f"map.{suffix}", *chosen)
    _, boat = features(tmp_path / "map.shp")
    assert boat["class"] == "=boat" and {name: float(boat[name]) for name in expected} == expected
    bounds = 1e6 + 32, 2e5 - 16, 1e6 + 40, 2e5 - 12
    np.testing.assert_allclose(shapely.from_wkt(boat["WKT"]).bounds, bounds, rtol=0, atol=0.01)
    assert [each.name for each in tmp_path.glob("*.gpkg")] == ["map.gpkg"] * (suffix == "gpkg")


def test_centres_in_the_rasters_own_crs_also_by_a_world_file(tmp_path, finder):
    save_photo(tmp_path / "map.png")
    (tmp_path / "map.png.aux.xml").write_text("<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    for east in (500000, 600000):  # a world file gives the first pixel's centre
        (tmp_path / "map.pgw").write_text(f"1\n0\n0\n-1\n{east}.5\n99.5\n")
        assert main(["predict", str(tmp_path / "map.png"), "--out", str(tmp_path / "out"), "--centres"]) == 0
        layer = read_layer(tmp_path / "out/map.gpkg")
        assert (layer.crs, layer.geometries[0].wkt) == ("EPSG:32633", f"POINT ({east + 24} 60)")
        assert layer.fields["area_m2"].tolist() == [256]
    assert finder.seen == 2


def test_a_cog_by_its_address(tmp_path, finder, https):  # noqa: F811
    path = save_raster(tmp_path / "map.tif", scene(), tiled=True)
    predict(path, out=tmp_path / "local")
    for _ in range(2):
        summary = predict(f"https://{https.address}/map.tif?key=secret", out=tmp_path / "out")
    [layer] = (tmp_path / "out").glob("*.gpkg")
    assert layer.read_bytes() == (tmp_path / "local/map.gpkg").read_bytes()
    assert not summary.errors and finder.seen == 2
    assert not any(b"secret" in each.read_bytes() for each in (tmp_path / "out").rglob("*") if each.is_file())


def with_gps(path, tags):
    exif = Image.Exif()
    exif[0x8825] = tags
    Image.fromarray(scene()).save(path, exif=exif.tobytes())
    return path


SOUTH_WEST = {1: "S", 2: (33.0, 27.0, 36.0), 3: "W", 4: (70.0, 39.0, 0.0), 5: b"\1", 6: 12.5}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_gps_position(tmp_path, suffix):
    assert gps_position(with_gps(tmp_path / f"a.{suffix}", SOUTH_WEST)) == Position(-33.46, -70.65, -12.5)


@pytest.mark.parametrize("change", [{9: "V"}, {2: (0.0,) * 3, 4: (0.0,) * 3}, {2: (95.0, 0.0, 0.0)}, {1: ""}])
def test_no_position_without_a_fix(tmp_path, change):
    assert gps_position(with_gps(tmp_path / "a.jpg", SOUTH_WEST | change)) is None


def test_gps_is_in_the_results(tmp_path, finder):
    summary = predict(with_gps(tmp_path / "a.png", SOUTH_WEST), out=tmp_path, formats=["csv"])
    assert records(tmp_path)[0]["gps"] == {"latitude": -33.46, "longitude": -70.65, "altitude": -12.5}
    assert (tmp_path / "predictions.csv").read_text().splitlines()[1].endswith(",-33.46,-70.65,-12.5,,,")
    assert not summary.errors and "a.png: records no height or" in summary.report()
    assert summary.sources[0].gps == Position(-33.46, -70.65, -12.5)


@needs_gdal
def test_a_real_drone_photo_is_where_gdal_says(real_data):
    path = real_data / "imagery" / "DJI_0024.JPG"
    tags = json.loads(gdal("gdalinfo", "-json", path))["metadata"][""]
    north, west = (
        np.dot([float(part.strip("()")) for part in tags[name].split()], [1, 1 / 60, 1 / 3600])
        for name in ("EXIF_GPSLatitude", "EXIF_GPSLongitude")
    )
    position = gps_position(path)
    assert (position.latitude, position.longitude) == pytest.approx((north, -west), abs=1e-7)
