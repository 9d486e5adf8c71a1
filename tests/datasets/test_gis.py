import json
from functools import partial

import numpy as np
import pytest
import shapely
from PIL import Image

from helpers.gis_cases import grid, on_ground, write_raster, write_shapes
from sora_det import UserError
from sora_det.datasets import image_cache
from sora_det.datasets.annotations import Kind
from sora_det.datasets.crops import Cropping, CropSet
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.gis.area import AreaGrid
from sora_det.datasets.gis.layers import read_layer
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.scale import measure_scale, point_side
from sora_det.datasets.training import Draw
from sora_det.datasets.training_images import TrainingImages

EVERYWHERE, WEST = grid(24, 16), grid(16, 16)


@pytest.fixture
def site(tmp_path):
    write_raster(tmp_path / "ortho.tif", EVERYWHERE)
    return tmp_path


def centres_of(split):
    """In metres, sorted."""
    rows = split.kinds == Kind.OBJECT
    corners = 0 if split.windows is None else split.windows[split.owners[rows], :2]
    centres = ((split.boxes[rows, :2] + split.boxes[rows, 2:]) / 2 + corners) * split.gsds[split.owners[rows], None]
    return sorted(map(tuple, centres.round(1).tolist()))


def background_of(split, shape=(512, 768)):
    """Where the split says what there is, in the raster's pixels."""
    known = np.zeros(shape, bool)
    for index in range(len(split)):
        left, top, width, height = split.window(index) or (0, 0, *shape[::-1])
        own = np.ones((height, width), bool)
        for x1, y1, x2, y2 in split.ignored(index).astype(int):
            own[y1:y2, x1:x2] = False
        known[top : top + height, left : left + width] |= own
    return known


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("trees.gpkg", "EPSG:32612"),
        ("trees.geojson", "EPSG:4326"),
        ("trees.shp", "EPSG:3857"),
        ("trees.json", "EPSG:32612"),
    ],
)
def test_any_layer_in_any_crs_gives_each_object_once_and_only_labelled_ground(site, name, crs):
    write_shapes(site / name.replace(".json", ".geojson"), on_ground(WEST), crs).rename(site / name)
    data = open_dataset(site)
    train, val = data.for_training()
    assert data.classes == ("trees",)
    assert sorted(centres_of(train) + centres_of(val)) == sorted(map(tuple, WEST.tolist()))
    assert 0.1 < len(centres_of(val)) / len(WEST) < 0.3
    learned, scored = background_of(train), background_of(val)
    assert not (learned & scored).any()
    assert (learned | scored)[24:-24, 24:488].all() and not (learned | scored)[:, 520:].any()


def test_an_area_replaces_the_inferred_one_and_labels_outside_it_are_reported(site):
    write_shapes(site / "trees.gpkg", on_ground(WEST))
    area = write_shapes(site / "searched.geojson", on_ground([(256, 128)], half=128))
    data = open_dataset(site, {"area": area})
    train, val = data.for_training()
    known = background_of(train) | background_of(val)
    assert known[:, 256:].all() and not known[:, :256].any()
    assert len(centres_of(train) + centres_of(val)) == 128
    assert [note.count for note in data.notes() if note.kind == "outside"] == [128]


def test_the_ground_between_two_plots_is_not_background():
    centres = np.vstack([grid(6, 6), grid(6, 6) + 400]) * 2
    area = AreaGrid.around((1000, 1000), np.hstack([centres - 6, centres + 6]))
    assert area.holds(np.array([[96, 96], [896, 896], [500, 500], [96, 896]])).tolist() == [True, True, False, False]


@pytest.mark.parametrize("seed", range(5))
def test_the_gaps_of_a_window_are_exactly_what_the_area_lacks(seed):
    area = AreaGrid(np.random.default_rng(seed).random((9, 12)) < 0.6, 8)
    covered = np.zeros((45, 61), int)
    for x1, y1, x2, y2 in area.gaps((16, 24, 61, 45)).astype(int):
        covered[y1:y2, x1:x2] += 1
    assert np.array_equal(covered, ~np.kron(area.cells, np.ones((8, 8), bool))[24:69, 16:77])


@pytest.mark.parametrize(
    ("fields", "asked", "classes"),
    [
        ({"Species": ["oak", "Oak ", "ash", "ash"], "id": [1, 2, 3, 4]}, None, ("ash", "oak")),
        ({"class": ["a", "b"] * 2, "species": ["x", "x", "y", "y"]}, None, ("a", "b")),
        ({"class": ["a", "b"] * 2, "class_id": [1, 2] * 2, "label": ["A1", "B1"] * 2}, None, ("A1", "B1")),
        ({"observer": ["p", "q"] * 2}, None, ("trees",)),
        ({"code": [7.0, 9.0] * 2}, "CODE", ("7", "9")),
        ({"class": ["a", "b"] * 2, "label": ["x", "x", "y", "y"]}, None, "class.*--label-field"),
        ({"code": [1, 2] * 2}, "kode", "one of: code"),
    ],
)
def test_the_class_comes_from_an_evident_field_an_option_or_the_name(site, fields, asked, classes):
    write_shapes(site / "trees.gpkg", on_ground(WEST), **{name: values * 64 for name, values in fields.items()})
    if isinstance(classes, str):
        with pytest.raises(UserError, match=classes):
            open_dataset(site, {"label_field": asked})
    else:
        assert open_dataset(site, {"label_field": asked}).classes == classes


def test_a_geopackage_may_hold_a_layer_for_each_class_and_the_area(site):
    for layer, shapes in (
        ("oak", on_ground(WEST[::2])),
        ("ash", on_ground(WEST[1::2])),
        ("AOI", on_ground([(0, 0)], 999)),
    ):
        path = write_shapes(site / "project.gpkg", shapes, layer=layer)
    path.rename(site / "project!.gpkg")
    data = open_dataset(site)
    assert data.classes == ("ash", "oak")
    assert np.logical_or(*map(background_of, data.for_training())).all()


def test_tiles_with_a_layer_each_are_whole_and_follow_their_lists(tmp_path):
    for name in ("2018", "2020", "empty"):  # the same ground
        write_raster(tmp_path / "images" / f"{name}.tif", grid(2, 2), (64, 64))
    write_shapes(tmp_path / "json" / "2018.geojson", on_ground(grid(1, 2), 0))
    write_shapes(tmp_path / "json" / "2020.geojson", on_ground(grid(2, 2), 0))
    (tmp_path / "train_west.txt").write_text("2018\r\nempty\r\n")
    (tmp_path / "val.txt").write_text("2020.tif\n")
    train, val = open_dataset(tmp_path).for_training("train_west")
    assert (train.geometry, train.windows, np.diff(train.offsets).tolist()) == ("point", None, [2, 0])
    assert centres_of(val) == sorted(map(tuple, grid(2, 2).tolist()))


def test_held_out_ground_is_learned_from_no_other_raster(site):
    write_raster(site / "later.tif", EVERYWHERE)
    write_shapes(site / "trees.gpkg", on_ground(WEST))
    train, val = open_dataset(site).for_training()
    assert centres_of(val) and not set(centres_of(train)) & set(centres_of(val))


@pytest.mark.parametrize(("half", "bands", "cached"), [(3, 3, True), (3, 5, False), (0, 1, False)])
def test_rasters_of_two_resolutions_train_at_one_scale(tmp_path, monkeypatch, half, bands, cached):
    monkeypatch.setattr(image_cache, "MAX_RASTER_PIXELS", 10**9 * cached)
    write_raster(tmp_path / "coarse.tif", EVERYWHERE, (192, 256), 0.5, bands)
    write_raster(tmp_path / "fine.tif", EVERYWHERE, (192, 256), 0.2, bands, east=192)
    write_shapes(tmp_path / "trees.gpkg", on_ground(EVERYWHERE, half))
    train = open_dataset(tmp_path).split("train")
    images = TrainingImages(train, 256, cache=partial(ImageCache, bands=range(1, bands + 1)))
    assert bool(images.cache.needed) == cached and set(train.gsds.tolist()) == {0.2, 0.5}
    crops = CropSet(train, Cropping(96, zoom=(1, 1), mosaic=0, turn=True, hsv=(0, 0, 0)), images)
    sides = []
    for crop in (crops[Draw(0, index)] for index in range(30)):
        assert crop.image.shape == (96, 96, bands)
        x, y = ((crop.boxes[:, :2] + crop.boxes[:, 2:]) / 2).clip(0, 95).astype(int).T
        assert (crop.image[y, x, -1] > 120).all()
        sides += np.ptp(crop.boxes.reshape(-1, 2, 2), axis=1).max(1).tolist()
    metres = 2 * half or 16  # points stand 16 m apart
    assert np.percentile(sides, [30, 99]) * images.scale.gsd == pytest.approx([metres] * 2, rel=0.03)


def test_scattered_points_do_not_pass_for_huge_objects(site):
    write_shapes(site / "birds.gpkg", on_ground(np.random.default_rng(0).random((30, 2)) * [384, 256], 0))
    assert point_side(open_dataset(site).split("train")) <= 32


def test_polygons_keep_their_outline_and_lines_are_reported(site):
    shapes = on_ground(WEST)
    shapes[::2] = shapely.buffer(on_ground(WEST[::2], 0), 3, quad_segs=1)
    write_shapes(
        site / "trees.gpkg",
        [*shapes, shapes[0].exterior.simplify(0).boundary.union(shapely.LineString([(0, 0), (1, 1)]))],
    )
    data = open_dataset(site)
    val = data.split("val")
    assert {len(val.polygons[row]) for row in np.flatnonzero(val.kinds == Kind.OBJECT)} == {0, 4}
    assert [note.count for note in data.notes() if note.kind == "features"] == [1]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (on_ground(WEST + 5000), "none of its features lies on"),
        ([*on_ground(WEST), *on_ground(WEST, 0)], "has points and"),
    ],
)
def test_labels_that_cannot_be_right_are_refused(site, shapes, message):
    write_shapes(site / "trees.gpkg", shapes)
    with pytest.raises(UserError, match=message):
        open_dataset(site)


@pytest.mark.parametrize("suffix", [".gpkg", ".shp", ".geojson"])
def test_a_layer_cannot_name_another_source(tmp_path, suffix):
    other = write_shapes(tmp_path / "other.geojson", on_ground(WEST))
    layer = f"<OGRVRTLayer name='other'><SrcDataSource>{other}</SrcDataSource></OGRVRTLayer>"
    virtual = f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>"
    link = {"type": "FeatureCollection", "features": [], "crs": {"type": "link", "properties": {"href": str(other)}}}
    for text in (virtual, json.dumps(link)):
        (tmp_path / f"trees{suffix}").write_text(text)
        with pytest.raises(UserError, match="Save it again"):
            read_layer(tmp_path / f"trees{suffix}")


def counts_of(data):
    return [len(centres_of(split)) for split in data.for_training()]


@pytest.mark.parametrize(
    ("train", "val", "name"), [("train", "val", "object"), ("train_cars", "cars_val_labels", "cars")]
)
def test_a_split_in_a_layers_name_is_no_class(tmp_path, train, val, name):
    write_raster(tmp_path / "train_images" / "west.tif", EVERYWHERE, (256, 256))
    write_raster(tmp_path / "val_images" / "east.tif", EVERYWHERE, (128, 256), east=256)
    write_shapes(tmp_path / f"{train}.gpkg", on_ground(WEST))
    write_shapes(tmp_path / f"{val}.gpkg", on_ground(EVERYWHERE[len(WEST) :]))
    data = open_dataset(tmp_path)
    assert (data.classes, counts_of(data)) == ((name,), [256, 128])


@pytest.mark.parametrize(("raster", "layer"), [("{}/ortho.tif", "{}/cars.gpkg"), ("{}.tif", "{}_cars.gpkg")])
def test_each_date_has_only_its_own_labels(tmp_path, raster, layer):
    for date, centres in (("may", WEST[::2]), ("june", WEST[1::2])):
        write_raster(tmp_path / raster.format(date), centres)
        write_shapes(tmp_path / layer.format(date), on_ground(centres))
    data = open_dataset(tmp_path)
    assert data.classes == ("cars",)
    train = data.split("train")
    for date, centres in (("may", WEST[::2]), ("june", WEST[1::2])):
        found = centres_of(train.subset(np.array([date in path[len(str(tmp_path)) :] for path in train.paths])))
        assert found and set(found) <= set(map(tuple, centres.tolist()))


def test_exports_heights_notes_and_merged_features_change_no_count(site):
    shapes = on_ground(WEST)
    write_shapes(site / "trees.gpkg", [shapely.MultiPolygon(list(shapes[:8])), *shapes[8:]])
    write_shapes(site / "trees.shp", shapes, "EPSG:4326").with_suffix(".prj").unlink()
    write_raster(site / "dsm.tif", EVERYWHERE, bands=1, dtype="float32")
    (site / "training notes.txt").write_text("The west is done.\n")
    data = open_dataset(site)
    assert sum(counts_of(data)) == len(WEST)
    assert {path for split in data.for_training() for path in split.paths} == {str(site / "ortho.tif")}
    assert {note.kind: note.count for note in data.notes()}.items() >= {"twice": 256, "one band": 1}.items()


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("copy", on_ground(WEST[:200]), "the same objects different classes"),
        ("zones", on_ground([(64, 128), (300, 128)], 60), "zones.*--area"),
        ("test", on_ground(EVERYWHERE[len(WEST) :]), "test.*would be trained on"),
    ],
)
def test_a_second_layer_that_is_no_class_is_refused(site, name, shapes, message):
    write_shapes(site / "train.gpkg", on_ground(WEST))
    write_shapes(site / f"{name}.gpkg", shapes)
    with pytest.raises(UserError, match=message):
        open_dataset(site)


def test_a_shapefile_without_its_table_does_not_lose_its_classes_in_silence(site):
    write_shapes(site / "trees.shp", on_ground(WEST), label=["oak", "ash"] * 128).with_suffix(".dbf").unlink()
    with pytest.raises(UserError, match=r"\.dbf file is missing"):
        open_dataset(site)


def test_what_a_lone_list_for_validation_leaves_is_trained_on(tmp_path):
    for place in range(3):
        write_raster(tmp_path / f"{place}.tif", EVERYWHERE, (128, 256), east=128 * place)
    write_shapes(tmp_path / "trees.gpkg", on_ground(EVERYWHERE))
    (tmp_path / "val.txt").write_text("./1.tif\n")
    assert counts_of(open_dataset(tmp_path)) == [256, 128]


def test_photos_beside_a_raster_do_not_shrink_its_objects(tmp_path):
    write_raster(tmp_path / "site" / "ortho.tif", EVERYWHERE)
    write_shapes(tmp_path / "site" / "car.gpkg", on_ground(WEST))
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "classes.txt").write_text("van\n")
    for number in range(4):
        Image.new("L", (2000, 1500), 9 * number).save(tmp_path / "photos" / f"{number}.jpg")
        (tmp_path / "photos" / f"{number}.txt").write_text("0 .5 .5 .02 .02\n")
    train, _ = open_dataset([tmp_path / "site", tmp_path / "photos"]).for_training()
    assert min(measure_scale(train, 1024).object_sides) == pytest.approx(10)
