import json

import numpy as np
import pyogrio
import pytest
import shapely

from helpers.gdal_tools import features, gdal, needs_gdal
from sora_det import UserError
from sora_det.outputs.layers import Layer, feature_collection, write_layer

SUFFIXES = [".gpkg", ".geojson", ".kml"]
# On the central meridian of its zone, 15 degrees east, and on the equator.
LAYER = Layer(
    [shapely.Point(500000, 0), shapely.Point(500000, 110.53)],
    {"class": ['<b>"é" & co', None], "score": np.array([0.25, np.nan]), "sightings": [None, 3]},
    "EPSG:32633",
)


@needs_gdal
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_gdal_reads_places_text_and_nulls(tmp_path, suffix):
    write_layer(tmp_path / f"a!b{suffix}", LAYER, "objects")
    rows = features(tmp_path / f"a!b{suffix}", "-t_srs", "EPSG:4326")
    places = shapely.get_coordinates(shapely.from_wkt([row["WKT"] for row in rows]))
    np.testing.assert_allclose(places, [[15, 0], [15, 0.001]], atol=1e-7, rtol=0)
    assert [[row[name] for name in LAYER.fields] for row in rows] == [['<b>"é" & co', "0.25", ""], ["", "", "3"]]


@needs_gdal
def test_a_geopackage_keeps_its_crs_and_types(tmp_path):
    write_layer(tmp_path / "a.gpkg", LAYER)
    report = gdal("ogrinfo", "-ro", "-al", tmp_path / "a.gpkg")
    assert all(
        text in report for text in ('ID["EPSG",32633]]', "Geometry: Point", "sightings: Integer ", "score: Real")
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_equal_layers_give_equal_bytes(tmp_path, suffix):
    for name in "ab":
        write_layer(tmp_path / f"{name}{suffix}", LAYER, "objects")
    assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson"])
@pytest.mark.parametrize("geometries", [[], [None]])
def test_no_features_and_no_place_are_ordinary(tmp_path, suffix, geometries):
    write_layer(tmp_path / f"a{suffix}", Layer(geometries, {"class": ["car"] * len(geometries)}, "EPSG:32633"))
    assert pyogrio.read_info(tmp_path / f"a{suffix}")["features"] == len(geometries)


def test_geojson_is_counterclockwise_and_cut_at_the_antimeridian(tmp_path):
    layer = Layer(shapely.box([10, 179.999], 0, [11, 180.003], 1, ccw=False), {})
    write_layer(tmp_path / "a.geojson", layer)
    written = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert written == feature_collection(layer)["features"]
    plain, cut = (shapely.geometry.shape(feature["geometry"]) for feature in written)
    assert all(part.exterior.is_ccw for part in (plain, *cut.geoms))
    assert sorted(part.bounds for part in cut.geoms) == [(-180, 0, -179.997, 1), (179.999, 0, 180, 1)]


def test_a_table_gives_centres_and_no_formulas(tmp_path):
    write_layer(tmp_path / "a.csv", Layer([shapely.box(10, 50, 11, 52), None], {"class": ["=1+1", "a,b"]}))
    assert (tmp_path / "a.csv").read_text().splitlines() == ["longitude,latitude,class", "10.5,51,'=1+1", ',,"a,b"']


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.shp: .*\.gpkg"):
        write_layer(tmp_path / "a.shp", LAYER)
