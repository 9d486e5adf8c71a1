"""Oriented labels: reading them, and augmenting images and labels alike."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
from shapely import affinity

from helpers.gis_cases import grid, on_ground, write_raster, write_shapes
from helpers.oriented_cases import outlined_split, turned
from helpers.rotated_data import write_bars
from sora_det.datasets.angles import choose_rotation, round_classes, seems_rotated
from sora_det.datasets.annotations import Kind
from sora_det.datasets.augment import Augmentation, Piece, Sample, assemble
from sora_det.datasets.crops import Cropping, CropSet
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.holdout import cut_in_two
from sora_det.datasets.rotation import Turn
from sora_det.datasets.training import Draw, TrainingSet
from sora_det.datasets.training_images import TrainingImages
from sora_det.workflows.inspect import inspect_dataset
from sora_det.workflows.score import score_results

BARS = [(30, 30, 44, 12, 35), (100, 78, 60, 14, -60), (90, 20, 18, 18, 20), (30, 76, 30, 16, 0, 1)]
PLAIN = {"hsv": (0, 0, 0), "rotate": 180, "rotate_chance": 0.8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("bars"), {"train": [BARS] * 2, "val": [BARS]})


def covered(shapes, side):
    y, x = np.mgrid[:side, :side] + 0.5
    return shapely.contains_xy(shapely.union_all(list(shapes)), x, y)


@pytest.mark.parametrize("recipe", ["crops", "mosaic"])
def test_boxes_and_regions_follow_their_pixels(data, recipe):
    split = open_dataset(data).split("train").as_oriented()
    images = TrainingImages(split, 128)
    samples = (
        CropSet(split, Cropping(128, zoom=(0.8, 1.4), mosaic=0.5, turn=True, **PLAIN), images)
        if recipe == "crops"
        else TrainingSet(split, Augmentation(128, mosaic=0.5, mixup=0, scale=(0.8, 1.4), **PLAIN), images)
    )
    red, missed, green, counted, spared, fills, angles = 0, 0, 0, 0, 0, [], []
    for sample in (samples[Draw(0, index)] for index in range(40)):
        is_red, is_green = (sample.image[..., band] > 200 for band in (0, 1))
        shapes = [shapely.Polygon(turned(*box[:4], np.degrees(box[4]))) for box in sample.boxes]
        fills += [(is_red & covered([shape], 128)).sum() / shape.area for shape in shapes]
        red += is_red.sum()
        missed += (is_red & ~covered(shapely.buffer(shapes, 1.5), 128)).sum()
        ignored = covered(shapely.box(*sample.ignored.T), 128)
        green, spared, counted = green + is_green.sum(), spared + ignored.sum(), counted + (is_green & ~ignored).sum()
        angles += list(sample.boxes[:, 4])
        assert (np.abs(sample.boxes[:, :2] - 64) < 64.001).all()
    assert missed < 0.01 * red and counted < 0.05 * green and spared < 2 * green
    assert np.median(fills) > 0.9 and min(fills) > 0.25  # a corner that an edge cuts off fills half of its box
    assert np.histogram(np.mod(angles, np.pi), 6, (0, np.pi))[0].min() > 3


def turned_sample(bands=3, round_classes=None):
    part = Sample(
        np.zeros((64, 64, bands), np.uint8), np.array([[32, 32, 10, 10, 0.0]]), np.array([0]), np.zeros((0, 4))
    )
    turn = Turn(0.5, np.array([32, 32]), round_classes)
    return assemble([Piece(part, np.ones(2), np.zeros(2), np.array([[0, 0], [64, 64]]), turn)], 64)


@pytest.mark.parametrize("bands", [1, 4, 7])
def test_a_turn_leaves_padding_in_every_band(bands):
    image = turned_sample(bands).image
    assert image[0, 0].tolist() == [114] * bands and not image[32, 32].any()


def labelled(*classes):
    """A split with 40 objects of each class, given by length, width and a function from 0..39 to degrees."""
    rows = [
        (turned(50, 50, length, width, degrees(n)), label, Kind.OBJECT)
        for label, (length, width, degrees) in enumerate(classes)
        for n in range(40)
    ]
    return outlined_split([rows], ("a", "b")).as_oriented()


def test_a_class_of_upright_squares_stays_upright():
    split = labelled((20, 19, lambda _: 0), (20, 19, lambda n: 9 * n))
    assert round_classes(split).tolist() == [True, False]
    assert [turned_sample(3, np.array([each])).boxes[0, 4] for each in (True, False)] == [0, 0.5]


def test_rotation_is_slight_where_people_stand_upright():
    cars, people = (30, 12, lambda n: 9 * n), (18, 8, lambda n: 88 + n % 5)
    assert choose_rotation(labelled(cars)) == 180
    assert choose_rotation(labelled(cars, people)) == 10
    assert choose_rotation(replace(labelled(cars, people), gsds=np.array([0.3]))) == 180
    assert choose_rotation(labelled((30, 12, lambda _: 0))) == 0


def xml(body):
    return f"<annotation><size><width>128</width><height>96</height></size><object>{body}</object></annotation>"


CORNERS = turned(60, 50, 40, 10, 30)
DIOR_R = "<name>ship</name><robndbox>{}</robndbox>".format(
    "".join(
        f"<x_{name}>{x}</x_{name}><y_{name}>{y}</y_{name}>"
        for name, (x, y) in zip(("left_top", "right_top", "right_bottom", "left_bottom"), CORNERS, strict=True)
    )
)
HALVES = [turned(60 + side * 15 * np.cos(np.pi / 6), 50 + side * 7.5, 10, 10, 30).ravel().tolist() for side in (-1, 1)]
IMAGE = {"id": 1, "file_name": "a.png", "width": 128, "height": 96}


def coco(**row):
    rows = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [40, 45, 40, 10], **row}]
    return json.dumps({"images": [IMAGE], "annotations": rows, "categories": [{"id": 1, "name": "ship"}]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/a.txt", "0 " + " ".join(map(str, (CORNERS / [128, 96]).ravel()))),
        ("labelTxt/a.txt", " ".join(map(str, CORNERS[::-1].ravel())) + " ship 0"),
        ("Annotations/a.xml", xml(DIOR_R)),
        (
            "Annotations/a.xml",
            xml("<name>s</name><robndbox><cx>60</cx><cy>50</cy><w>10</w><h>40</h><angle>2.0944</angle></robndbox>"),
        ),
        ("labels.json", coco(attributes={"rotation": 30})),
        ("labels.json", coco(segmentation=[*HALVES, [1e300] * 6, [1, 2, 3]])),
        ("labels.json", coco(segmentation=[[*CORNERS.ravel(), 60, 50]])),
        ("labels.csv", f'image_path,geometry,label\nimages/a.png,"{shapely.Polygon(CORNERS).wkt}",ship'),
        (
            "images/a.json",
            json.dumps(
                {"imagePath": "a.png", "shapes": [{"label": "s", "points": CORNERS.tolist(), "shape_type": "rotation"}]}
            ),
        ),
        (
            "annotations.xml",
            '<annotations><version>1.1</version><image id="0" name="a.png" width="128" height="96">'
            '<box label="ship" xtl="40" ytl="45" xbr="80" ybr="55" rotation="30"/></image></annotations>',
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_reader_gives_the_same_oriented_box(data, tmp_path, name, text):
    for path, content in ((name, text.encode()), ("images/a.png", next(data.glob("val/images/*")).read_bytes())):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(content)
    split = open_dataset(tmp_path).split()
    assert seems_rotated(split) and split.geometry == "box"
    np.testing.assert_allclose(split.oriented_objects(0)[0], [[60, 50, 40, 10, np.pi / 6]], atol=0.01)


def test_dior_gives_its_oriented_labels_when_they_are_asked_for(data, tmp_path):
    upright = "<name>ship</name><bndbox><xmin>40</xmin><ymin>35</ymin><xmax>80</xmax><ymax>65</ymax></bndbox>"
    files = {
        "Annotations/Horizontal Bounding Boxes/00001.xml": xml(upright).encode(),
        "Annotations/Oriented Bounding Boxes/00001.xml": xml(DIOR_R + "<angle>30</angle>").encode(),
        "JPEGImages-test/00001.png": next(data.glob("val/images/*")).read_bytes(),
        "ImageSets/Main/test.txt": b"00001\r\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    for options, box in ((None, [60, 50, 40, 30, 0]), ({"oriented": True}, [60, 50, 40, 10, np.pi / 6])):
        split = open_dataset(tmp_path, options).split("test")
        assert len(split.classes) == 20
        np.testing.assert_allclose(split.oriented_boxes(), [box], atol=1e-6)
    (tmp_path / "Task1_ship.txt").write_text(" ".join(map(str, ["00001", 0.9, *CORNERS.ravel()])))
    assert score_results(tmp_path, tmp_path / "Task1_ship.txt", split="test").summary["AP75"] == pytest.approx(100)


def test_gis_polygons_keep_their_angle_also_where_a_block_cuts_them(tmp_path):
    write_raster(tmp_path / "ortho.tif", [])
    ships = [affinity.rotate(affinity.scale(each, 2, 0.5), 30) for each in on_ground(grid(24, 16) - 7.5)]
    write_shapes(tmp_path / "ships.gpkg", ships)
    for split in open_dataset(tmp_path).for_training():
        boxes = split.oriented_boxes()[split.kinds == Kind.OBJECT]
        np.testing.assert_allclose(boxes[:, 2:], [[24, 6, -np.pi / 6]] * len(boxes), atol=1e-3)


def test_an_image_that_is_cut_in_two_keeps_its_outlines():
    rows = [(turned(100 + 90 * n, 300, 40, 10, 30), 0, Kind.OBJECT) for n in range(30)]
    split = outlined_split([rows], shapes=np.array([[600, 3000]]))
    for part in cut_in_two(split):
        boxes = part.oriented_boxes()
        np.testing.assert_allclose((boxes[:, 0] + part.windows[0, 0]) % 90, 10)
        np.testing.assert_allclose(boxes[:, 4], np.pi / 6)


def test_inspect_counts_rotated_labels_and_crossing_boxes_are_no_duplicates(tmp_path):
    data = write_bars(tmp_path / "data", {"train": [[(60, 50, 60, 8, 30), (60, 50, 60, 8, -30), (20, 20, 9, 9, 0)]]})
    result = inspect_dataset(data, out=tmp_path / "out", size=128)
    assert result.splits["train"]["rotated"] == 2 and "--oriented" in result.text()
    assert not result.problems and result.pictures["samples"].exists()
