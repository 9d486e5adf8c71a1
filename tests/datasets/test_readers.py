"""What each format's rows mean, and what is refused."""

import json
import logging

import numpy as np
import pytest

from helpers.dataset_cases import coco_content, make_scenes, write, write_voc
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS, Kind
from sora_det.datasets.dataset import check_images, open_dataset

(SCENE,) = make_scenes(1)
VOC_OBJECT = (
    "<object><name>{}</name>{}<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
)


def visdrone(root, rows):
    SCENE.save(root / "images")
    write(root / "annotations" / "a000.txt", rows)
    return open_dataset(root).split()


def yolo(root, rows, description="names: [car, van]"):
    SCENE.save(root / "images")
    write(root / "labels" / "a000.txt", rows)
    write(root / "data.yaml", f"train: images\n{description}\n")
    return open_dataset(root).split()


def coco(root, content):
    return open_dataset(write(root / "boxes.json", json.dumps(content))).split()


def voc(root, *objects, start=""):
    write(root / "a000.xml", "\n".join([f"{start}<annotation>", *objects, "</annotation>"]))
    return open_dataset(root).split()


def test_visdrone_kinds(tmp_path):
    split = visdrone(tmp_path, "1,2,3,4,1,10,0,0\n5,5,9,9,0,0,0,0\n6,6,2,2,0,11,0,0\n7,7,2,2,0,4,0,0\n1,1,2,2,1,11\n")
    assert split.kinds.tolist() == [Kind.OBJECT, Kind.REGION, Kind.FLAGGED, Kind.FLAGGED, Kind.FLAGGED]
    assert split.labels.tolist() == [9, NO_CLASS, NO_CLASS, 3, NO_CLASS]
    assert split.objects(0)[0].tolist() == [[1, 2, 4, 6]] and len(split.ignored(0)) == 4


def test_visdrone_keeps_fractions_and_large_numbers(tmp_path):
    assert visdrone(tmp_path, "1.5, 2, 40000, 4, 1, 1, 0, 0").boxes.tolist() == [[1.5, 2, 40001.5, 6]]


@pytest.mark.parametrize(
    "row",
    ["1,2,3", "1,2,3,4,1,12,0,0", "1,2,x,4,1,1,0,0", "1,2,nan,4,1,1,0,0", "1,,3,4,1,1,0,0", "1,2,3,4,0.9,1,-1,-1",
     "1;2;3;4;1;1;0;0", ",,3,4,1,1,0,0", "1,2,3,4,1,1.5,0,0", "1,0,2,3,4,5,1,1,0,0"],
)  # fmt: skip
def test_visdrone_names_the_bad_line(tmp_path, row):
    write(tmp_path / "annotations" / "a.txt", "1,2,3,4,1,1,0,0\n" * 3)
    with pytest.raises(UserError, match=rf"a000.txt, line 3: '{row}'"):
        visdrone(tmp_path, f"1,2,3,4,1,1,0,0\n\n{row}\n")


def test_yolo_polygons_and_keypoints_become_boxes(tmp_path):
    expected = np.array([[0.2, 0.1, 0.6, 0.5]]) * (SCENE.size * 2)
    np.testing.assert_allclose(yolo(tmp_path, "1 0.2 0.3 0.4 0.1 0.6 0.3 0.4 0.5").boxes, expected)
    pose = yolo(tmp_path, "1 0.4 0.3 0.4 0.4 0.9 0.9", "names: [car, van]\nkpt_shape: [1, 2]")
    np.testing.assert_allclose(pose.boxes, expected)


@pytest.mark.parametrize(
    "row",
    ["2 .5 .5 .1 .1", "-1 .5 .5 .1 .1", "car .5 .5 .1 .1", "0 50 50 10 10", "0 0,5 0,5 0,1 0,1", "0 .5 .5 .1 .1 1.9",
     "0 .5 .5 .1", "0 .5 nan .1 .1", "0 .1 .1 nan .2 .3 .3"],
)  # fmt: skip
def test_yolo_names_the_bad_line(tmp_path, row):
    with pytest.raises(UserError, match=rf"a000.txt, line 2: '{row}'"):
        yolo(tmp_path, f"0 .5 .5 .1 .1\n{row}")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("names: [car, van]\nnc: 3", "`nc` is 3"),
        ("names: {1: car, 2: van}", "numbered from 0"),
        ("names: [car, Car]", "two classes are called"),
        ("names: [car\nval: x", "line 3: is not valid YAML"),
        ("nc: 99999999", "the limit is"),
        ("val: images", "lists no classes"),
        ("names: [car]\nval: gone", "'gone', were not found"),
    ],
)
def test_bad_data_yaml(tmp_path, description, message):
    with pytest.raises(UserError, match=rf"data.yaml.*{message}"):
        yolo(tmp_path, "", description)


def test_data_yaml_is_only_data(tmp_path):
    mark = tmp_path / "ran"
    code = f"download: open({str(mark)!r}, 'w')\nx: !!python/object/apply:os.mkdir [{str(mark)!r}]"
    assert yolo(tmp_path, "0 .5 .5 .1 .1", f"names: [no, 007]\n{code}").classes == ("no", "007")
    assert not mark.exists()


def test_yolo_without_names_or_with_stray_files(tmp_path, caplog):
    for scene in make_scenes(2):
        scene.save(tmp_path / "images")
    for name in ("a000", "lost"):
        write(tmp_path / "labels" / f"{name}.txt", "2 .5 .5 .1 .1")
    dataset = open_dataset(tmp_path)
    dataset.report()
    assert (dataset.classes, dataset.split().offsets.tolist()) == (("0", "1", "2"), [0, 1, 1])
    assert f"without an image of their name: 1 ({tmp_path / 'labels' / 'lost.txt'})" in caplog.text
    (tmp_path / "images" / "a000.png").write_bytes((tmp_path / "images" / "a001.jpg").read_bytes())
    with pytest.raises(UserError, match=r"a000.jpg and .*a000.png"):
        open_dataset(tmp_path).split()


def test_yolo_needs_its_images(tmp_path):
    write(tmp_path / "labels" / "a.txt", "0 .5 .5 .1 .1")
    with pytest.raises(UserError, match="images were not found"):
        open_dataset(tmp_path)


def test_coco_kinds_areas_and_loose_types(tmp_path):
    content = coco_content([SCENE])
    content["categories"].append({"id": 0, "name": "ignored"})
    content["annotations"][0].update(iscrowd=1, area=7.5, image_id="0")
    content["annotations"][1].update(category_id=0, iscrowd=False)
    content["annotations"][2].update(bbox=["1", 2, 3.0, 4], category_id="3", area=None)
    split = coco(tmp_path, content)
    assert split.classes == ("car", "van", "bus")
    assert split.kinds.tolist() == [Kind.CROWD, Kind.REGION, Kind.OBJECT]
    assert (split.labels.tolist(), split.areas[[0, 2]].tolist()) == ([0, NO_CLASS, 2], [7.5, 12])


@pytest.mark.parametrize(
    "file_name",
    ["photos\\A000.JPG", "/home/someone/photos/a000.jpg", "a000.png", "/data/local-files/?d=top/photo%73/a000.jpg"],
)
def test_coco_file_names_as_tools_write_them(tmp_path, file_name):
    SCENE.save(tmp_path / "photos")
    content = coco_content([SCENE])
    content["images"] = [{"id": 0, "file_name": file_name}]
    split = coco(tmp_path, content)
    assert split.paths == [str(tmp_path / "photos" / "a000.jpg")]
    assert split.shapes.tolist() == [list(SCENE.pixels.shape[:2])]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"category_id": 9}, r"annotations\[1\] has the category_id 9"),
        ("annotations", {"image_id": 9}, r"annotations\[1\] has the image_id 9"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\].bbox"),
        ("annotations", {"bbox": [1, 2, 3, "nan"]}, r"annotations\[1\] has the bbox"),
        ("images", {"id": 0}, "image id 0 is used twice"),
        ("categories", {"id": 1}, "category id 1 is used twice"),
        ("categories", {"name": "CAR"}, "two classes are called"),
    ],
)
def test_bad_coco(tmp_path, key, change, message):
    content = coco_content(make_scenes(2))
    content[key][1].update(change)
    with pytest.raises(UserError, match=rf"boxes.json: .*{message}"):
        coco(tmp_path, content)


def test_coco_with_trailing_commas_and_nan_in_other_fields(tmp_path):
    content = coco_content([SCENE])
    content["images"][0]["altitude"] = float("nan")
    content["categories"][0]["name"] = 'NaN \\",]'
    split = open_dataset(write(tmp_path / "a.json", json.dumps(content).replace("}]", "},\n]"))).split()
    assert (split.classes[0], len(split.boxes)) == ('NaN \\",]', 3)


def test_a_bad_first_row_does_not_hide_a_split(tmp_path):
    visdrone(tmp_path / "train", "1,1,5,5,1,1,0,0")
    with pytest.raises(UserError, match="line 1"):
        visdrone(tmp_path / "val", "1,1\n1,1,5,5,1,1,0,0")
    for rows in ("1,1", "x"):
        write(tmp_path / "val" / "annotations" / "a000.txt", rows)
        with pytest.raises(UserError, match="line 1"):
            open_dataset(tmp_path).for_training()
    write(tmp_path / "val" / "annotations" / "a000.txt", "")
    assert open_dataset(tmp_path).split().name == "val"


def test_a_damaged_coco_file_is_not_passed_over(tmp_path):
    text = json.dumps(coco_content([SCENE]), indent=1)
    write(tmp_path / "train.json", text)
    for damaged, message in ((text[:200], ":"), ("", ":"), (text.replace('"id": 0,', '"id": 0,,'), ", line 4:")):
        write(tmp_path / "val.json", damaged)
        with pytest.raises(UserError, match=f"val.json{message} is not valid JSON"):
            open_dataset(tmp_path)


def test_voc_difficult_parts_and_letter_case(tmp_path):
    part = "<part><name>wheel</name><bndbox><xmin>5</xmin></bndbox></part>"
    split = voc(
        tmp_path, VOC_OBJECT.format("Van", part, 1.5), VOC_OBJECT.format(" van ", "<difficult>1</difficult>", 3)
    )
    assert (split.classes, split.kinds.tolist()) == (("Van",), [Kind.OBJECT, Kind.DIFFICULT])
    assert split.boxes.tolist() == [[1.5, 2, 9, 8], [3, 2, 9, 8]]


@pytest.mark.parametrize(
    "bad", [("car", "", "x"), ("car", "", "nan"), ("car", "", "1,5"), ("", "", 1), ("a", "<b>", 1)]
)
def test_voc_names_the_bad_line(tmp_path, bad):
    with pytest.raises(UserError, match=r"a000.xml, line 4: "):
        voc(tmp_path, VOC_OBJECT.format("car", "", 1), VOC_OBJECT.format(*bad), start="\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_refused(tmp_path, encoding):
    secret = write(tmp_path / "secret", "car")
    for entity in ('"car"', f'SYSTEM "{secret.as_uri()}"'):
        text = f"<!DOCTYPE annotation [<!ENTITY e {entity}>]><annotation>{VOC_OBJECT.format('&e;', '', 1)}</annotation>"
        (tmp_path / "a.xml").write_text(text, encoding)
        with pytest.raises(UserError, match="declares entities"):
            open_dataset(tmp_path)


def test_dior(tmp_path):
    parts = {"train": make_scenes(2, "a"), "val": make_scenes(1, "b"), "test": make_scenes(1, "c")}
    for name, scenes in parts.items():
        for scene in scenes:
            scene.objects = [("expressway-toll-station", *row[1:]) for row in scene.objects]
        images = tmp_path / ("JPEGImages-test" if name == "test" else "JPEGImages-trainval")
        for kind in ("Horizontal", "Oriented"):
            write_voc(scenes, images, tmp_path / "Annotations" / f"{kind} Bounding Boxes")
        write(tmp_path / "ImageSets" / "Main" / f"{name}.txt", "".join(f"{scene.name}\r\n" for scene in scenes))
    dataset = open_dataset(tmp_path)
    train, test = dataset.split("trainval"), dataset.split("test")
    assert (dataset.format, train.image_ids, test.image_ids) == ("dior", ["a000", "a001", "b000"], ["c000"])
    assert (len(dataset.classes), train.labels.tolist(), train.offsets.tolist()) == (20, [8] * 6, [0, 3, 3, 6])
    check_images(train)
    write_voc(make_scenes(1, "c"), tmp_path / "JPEGImages-test", tmp_path / "Annotations" / "Horizontal Bounding Boxes")
    with pytest.raises(UserError, match=r"c000.xml, line 3: the class 'car' is not one of airplane"):
        open_dataset(tmp_path).split("test")


def test_training_is_told_of_dropped_and_clipped_boxes(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    visdrone(tmp_path / "val", "1,1,5,5,1,1,0,0")
    visdrone(tmp_path / "train", "1,1,5,0,1,1,0,0\n500,1,5,5,1,1,0,0\n-2,1,5,5,1,2,0,0")
    train, _ = open_dataset(tmp_path).for_training()
    assert train.objects(0)[0].tolist() == [[0, 1, 3, 6]] and len(train.boxes) == 3
    assert "without area dropped: 2" in caplog.text and "edge: 1" in caplog.text


def test_paths_that_hold_no_data(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        open_dataset(tmp_path / "nothing")
    SCENE.save(tmp_path / "photos")
    with pytest.raises(UserError, match="holds no annotations"):
        open_dataset(tmp_path)
    write(tmp_path / "data.zip", "")
    with pytest.raises(UserError, match=r"Unpack .*data.zip"):
        open_dataset(tmp_path)


def test_real_visdrone(real_data):
    split = open_dataset(real_data / "VisDrone").split()
    files = sorted((real_data / "VisDrone" / "VisDrone2019-DET-val" / "annotations").iterdir())
    rows = np.array([line.split(",")[:6] for path in files for line in path.read_text().split()], int)
    np.testing.assert_array_equal(split.boxes[:, 2:], rows[:, :2] + rows[:, 2:4])
    np.testing.assert_array_equal(split.labels[split.kinds == Kind.OBJECT] + 1, rows[rows[:, 4] == 1, 5])


def test_real_seadronessee(real_data):
    split = open_dataset(real_data / "scoring" / "seadronessee" / "instances_val.json").split()
    assert (split.format, len(split), len(split.boxes)) == ("seadronessee", 1547, 9630)
    assert split.category_ids == (1, 2, 3, 4, 5)
    check_images(open_dataset(real_data / "SeaDronesSee").split())


def test_real_oddities(real_data):
    splits = {path: open_dataset(path).split() for path in (real_data / "odd-annotations").iterdir()}
    for path, split in splits.items():
        text = path.read_text()
        assert len(split.boxes) == (text.count("<object>") or len(text.split()))
    dropped, clipped = np.sum([np.sum(split.flaws(), axis=1) for split in splits.values()], axis=0)
    assert dropped and clipped
