"""Every layout, and every harmless way of saving it, gives the scenes that were written."""

import json
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image

from helpers.dataset_cases import (
    CLASSES,
    assert_holds,
    make_scenes,
    write,
    write_coco,
    write_cvat,
    write_dota,
    write_label_studio,
    write_labelme,
    write_visdrone,
    write_voc,
    write_yolo,
)
from sora_det.common.errors import UserError
from sora_det.datasets.dataset import check_images, open_dataset

SCENES = {"train": make_scenes(4, "t"), "val": make_scenes(3, "v")}
NAMES = "names: [car, van, bus]\n"
LAYOUTS = {}


def layout(format):
    def register(function):
        LAYOUTS[function.__name__] = format, function
        return function

    return register


def build(name, root):
    for split, scenes in SCENES.items():
        LAYOUTS[name][1](root, split, scenes)
    return root


def write_list(path, scenes, form="{}"):
    write(path, "".join(f"{form.format(scene.name)}\n" for scene in scenes))


@layout("visdrone")
def visdrone(root, split, scenes):
    folder = root / f"VisDrone2019-DET-{split}"
    write_visdrone(scenes, folder / "images", folder / "annotations")


@layout("visdrone")
def visdrone_doubled(root, split, scenes):
    visdrone(root / f"VisDrone2019-DET-{split}", split, scenes)


@layout("visdrone")
def visdrone_with_conversions_and_results(root, split, scenes):
    visdrone(root, split, scenes)
    folder = root / f"VisDrone2019-DET-{split}"
    write_yolo(scenes[:1], folder / "images", folder / "labels")
    write(root / "results" / f"{scenes[0].name}.txt", "1,1,5,5,0.9,4,-1,-1\n")
    write(folder / "annotations_old" / f"{scenes[0].name}.txt", "1,1,5,5,1,4,0,0\n")


@layout("yolo")
def yolo_yaml(root, split, scenes):
    write_yolo(scenes, root / "images" / split, root / "labels" / split)
    text = "path: ../datasets/mine\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: car\n  2: bus\n  1: van\n"
    write(root / "data.yaml", text)


@layout("yolo")
def yolo_roboflow(root, split, scenes):
    split = split.replace("val", "valid")
    write_yolo(scenes, root / split / "images", root / split / "labels")
    write(root / "data.yaml", f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3\n{NAMES}")
    write(root / "README.roboflow.txt", "2 images, exported\n")


@layout("yolo")
def yolo_from_another_disk(root, split, scenes):
    write_yolo(scenes, root / split / "images", root / split / "labels")
    write(root / "drones.yml", f"train: C:\\data\\train\\images\nval: /content/drones/val/images/\n{NAMES}")


@layout("yolo")
def yolo_lists(root, split, scenes):
    write_yolo(scenes, root / "images", root / "labels")
    write_list(root / f"{split}.txt", scenes, "./images/{}.jpg")
    write(root / "data.yaml", f"train: [train.txt]\nval: val.txt\n{NAMES}")


@layout("yolo")
def yolo_darknet(root, split, scenes):
    write_yolo(scenes, root / "obj_data", root / "obj_data")
    write_list(root / f"{split}.txt", scenes, "data/obj_data/{}.jpg")
    write(root / "obj.names", "car\nvan\nbus\n")


@layout("yolo")
def yolo_plain(root, split, scenes):
    write_yolo(scenes[:2], root / "images" / split / "day", root / "labels" / split / "day")
    write_yolo(scenes[2:], root / "images" / split / "night", root / "labels" / split / "night")
    write(root / "classes.txt", "car\nvan\nbus\n")
    scenes[0].save(root / "sample_images")
    write_yolo(scenes, root / "runs" / "val", root / "runs" / "val" / "labels")


@layout("yolo")
def yolo_labelimg(root, split, scenes):
    write_yolo(scenes, root / split, root / split)
    write(root / split / "classes.txt", "car\nvan\nbus\n")


@layout("coco")
def coco_2017(root, split, scenes):
    ids = (1, 2, 3) if split == "train" else (7, 0, 4)
    write_coco(scenes, root / f"{split}2017", root / "annotations" / f"instances_{split}2017.json", ids)
    write(root / "annotations" / f"captions_{split}2017.json", '{"images": [{"file_name": "a.jpg"}]}')
    write(root / "predictions.json", '[{"file_name": "a.jpg"}]')


@layout("coco")
def coco_image_folders(root, split, scenes):
    write_coco(scenes, root / "images" / split, root / "annotations" / f"instances_{split}.json")
    write_coco(scenes[:1], root / "images" / split, root / "annotations" / f"instances_{split}_few.json")


@layout("coco")
def coco_one_folder(root, split, scenes):
    write_coco(scenes, root / "shots", root / f"{split}.json")


@layout("coco")
def coco_roboflow(root, split, scenes):
    path = root / split.replace("val", "valid") / "_annotations.coco.json"
    write_coco(scenes, path.parent, path)
    content = json.loads(path.read_text())
    project = {"id": 0, "name": "car", "supercategory": "none"}
    content["categories"] = [project, *({**each, "supercategory": "car"} for each in content["categories"])]
    write(path, json.dumps(content))


@layout("voc")
def voc_devkit(root, split, scenes):
    year = root / "VOCdevkit" / "VOC2007"
    write_voc(scenes, year / "JPEGImages", year / "Annotations")
    write_list(year / "ImageSets" / "Main" / f"{split}.txt", scenes)
    write_list(year / "ImageSets" / "Main" / f"car_{split}.txt", scenes[:1], "{} -1")


@layout("voc")
def voc_beside_images(root, split, scenes):
    write_voc(scenes, root / split, root / split)


@layout("voc")
def voc_folders(root, split, scenes):
    write_voc(scenes, root / "images" / split, root / "annotations" / split)


@layout("dota")
def dota(root, split, scenes):
    write_dota(scenes, root / split / "images", root / split / "labelTxt")


@layout("voc")
def drone_vehicle(root, split, scenes):
    write_voc(scenes, root / split / f"{split}img", root / split / f"{split}label")


@layout("labelme")
def labelme(root, split, scenes):
    write_labelme(scenes, root / split, root / split)


@layout("cvat")
def cvat(root, split, scenes):
    write_cvat(scenes, root / f"task_{split}" / "images", root / f"task_{split}" / "annotations.xml")


@layout("labelstudio")
def label_studio(root, split, scenes):
    write_label_studio(scenes, root / "photos", root / f"{split}.json")


def rewrite(change, patterns=("*.txt", "*.yaml", "*.yml", "*.xml", "*.json", "*.names")):
    def apply(root):
        for path in [path for pattern in patterns for path in root.rglob(pattern)]:
            path.write_bytes(change(path.read_bytes()))

    return apply


def upper_case(root):
    for path in sorted(root.rglob("*"), reverse=True):
        if path.suffix == ".jpg" or path.name in ("images", "labels", "annotations", "Annotations", "JPEGImages"):
            path.rename(path.with_name(path.name.upper()))


def mac_litter(root):
    files = [path for path in root.rglob("*") if path.is_file()]
    shutil.copytree(root, root.with_name("copy"))
    root.with_name("copy").rename(root / "__MACOSX")
    for path in files:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")


def other_pixels(root):
    """Rotated with an EXIF tag, grey, and PNG with alpha under a JPEG's name."""
    exif = Image.Exif()
    exif[274] = 6
    for index, path in enumerate(sorted(root.rglob("*.jpg"))):
        with Image.open(path) as file:
            image = file.copy()
        if index % 3 == 0:
            image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
        else:
            image.convert("L" if index % 3 == 1 else "RGBA").save(path, "JPEG" if index % 3 == 1 else "PNG")


HABITS = {
    "clean": lambda root: None,
    "windows": rewrite(lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
    "old_mac": rewrite(lambda data: data.replace(b"\n", b"\r")),
    "blank_lines": rewrite(lambda data: b"\n" + data.replace(b"\n", b"  \n\n")),
    "no_last_newline": rewrite(bytes.rstrip),
    "trailing_commas": rewrite(lambda data: data.replace(b"\n", b",\n"), ["*.txt"]),
    "upper_case": upper_case,
    "mac_litter": mac_litter,
    "other_pixels": other_pixels,
}


TOGETHER = [
    ["clean"],
    ["trailing_commas", "windows", "other_pixels", "upper_case"],
    ["blank_lines", "old_mac", "mac_litter"],
    ["no_last_newline"],
]


@pytest.mark.parametrize("habits", TOGETHER, ids="+".join)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(tmp_path, name, habits):
    root = build(name, tmp_path / "test 数据 [é] labels")
    for habit in habits:
        HABITS[habit](root)
    dataset = open_dataset(root)
    assert (dataset.format, dataset.split_names[:2]) == (LAYOUTS[name][0], ("train", "val"))
    assert "all" not in dataset.split_names and "test" not in dataset.split_names
    for split in dataset.for_training():
        assert split.classes == dataset.classes
        assert_holds(split, SCENES[split.name])
        check_images(split)
    assert dataset.split() is dataset.split("val") is dataset.split("Valid")


@pytest.mark.parametrize("name", LAYOUTS)
def test_unpacked_into_a_folder_of_its_own(tmp_path, name):
    build(name, tmp_path / "download" / "export")
    assert_holds(open_dataset(tmp_path / "download").split(), SCENES["val"])


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("visdrone", "VisDrone2019-DET-val"),
        ("visdrone", "VisDrone2019-DET-val/annotations"),
        ("visdrone", "VisDrone2019-DET-val/images"),
        ("yolo_yaml", "data.yaml"),
        ("yolo_yaml", "images/val"),
        ("yolo_yaml", "labels/val"),
        ("yolo_roboflow", "valid"),
        ("yolo_roboflow", "valid/images"),
        ("yolo_plain", "images/val"),
        ("coco_2017", "annotations"),
        ("coco_2017", "annotations/instances_val2017.json"),
        ("coco_2017", "val2017"),
        ("coco_image_folders", "images/val"),
        ("coco_roboflow", "valid"),
        ("voc_devkit", "VOCdevkit/VOC2007/Annotations"),
        ("voc_beside_images", "val"),
        ("voc_folders", "annotations/val"),
    ],
)
def test_a_part_of_the_data_set(tmp_path, name, inside):
    split = open_dataset(build(name, tmp_path) / inside).split()
    assert split.name == "val"
    assert_holds(split, SCENES["val"])


@pytest.mark.parametrize("name", ["visdrone", "coco_2017", "voc_devkit"])
def test_annotations_alone_can_be_scored_but_not_trained_on(tmp_path, name):
    whole = open_dataset(build(name, tmp_path)).split()
    for path in list(tmp_path.rglob("*.jpg")):
        path.unlink()
    alone = open_dataset(tmp_path).split()
    assert alone.image_ids == whole.image_ids
    for index in range(len(whole)):
        np.testing.assert_array_equal(alone.objects(index)[0], whole.objects(index)[0])
    with pytest.raises(UserError, match=r"3 images of the val split(.*\n.*v00\d.jpg: is missing){3}"):
        check_images(alone)


def test_category_ids_are_each_splits_own(tmp_path):
    ids = {name: open_dataset(build(name, tmp_path / name)).split().category_ids for name in LAYOUTS}
    assert ids["visdrone"] == tuple(range(1, 11))
    assert (ids["yolo_yaml"], ids["voc_devkit"], ids["coco_2017"]) == ((0, 1, 2), (1, 2, 3), (7, 0, 4))


@pytest.mark.parametrize(
    ("name", "images"), [("instances_default", "images/default"), ("info_test-dev2017", "test2017")]
)
def test_coco_images_in_a_folder_of_another_name(tmp_path, name, images):
    path = tmp_path / "annotations" / f"{name}.json"
    write_coco(SCENES["val"], tmp_path / images, path)
    for given in (tmp_path, path):
        assert_holds(open_dataset(given).split(), SCENES["val"])


def test_coco_never_borrows_another_splits_images(tmp_path):
    scenes = make_scenes(3)
    for split in ("train", "val"):
        write_coco(scenes, tmp_path / split / "images", tmp_path / split / "annotations" / "instances.json")
    shutil.rmtree(tmp_path / "val" / "images")
    with pytest.raises(UserError, match="is missing"):
        check_images(open_dataset(tmp_path).split("val"))


def test_a_neighbouring_data_set_is_not_drawn_on(tmp_path):
    scenes = make_scenes(2)
    write_coco(scenes, tmp_path / "old val run" / "images", tmp_path / "new labels" / "val.json")
    with pytest.raises(UserError, match="is missing"):
        check_images(open_dataset(tmp_path / "new labels" / "val.json").split())
    write_yolo(scenes, tmp_path / "my images", tmp_path / "my images")
    write(tmp_path / "my images" / "classes.txt", "\n".join(CLASSES))
    write(tmp_path / "labels" / "a000.txt", "0 0.5 0.5 0.1 0.1")
    assert_holds(open_dataset(tmp_path / "my images").split(), scenes)


def test_a_label_folder_that_is_given_wins_and_rivals_are_refused(tmp_path):
    scenes = make_scenes(3)
    write_yolo(scenes, tmp_path / "images", tmp_path / "labels_v2")
    write(tmp_path / "labels_v1" / "a000.txt", "0 0.5 0.5 0.1 0.1")
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert_holds(open_dataset(tmp_path / "labels_v2").split(), scenes)
    with pytest.raises(UserError, match=r"labels_v1 and .*labels_v2: both hold annotations"):
        open_dataset(tmp_path)


def test_a_split_without_labels(tmp_path):
    build("visdrone", tmp_path)
    for scene in make_scenes(2):
        scene.save(tmp_path / "VisDrone2019-DET-test-challenge" / "images")
    for path in (tmp_path, tmp_path / "VisDrone2019-DET-test-challenge"):
        split = open_dataset(path).split("test-challenge")
        assert (split.labelled, split.image_ids, len(split.boxes)) == (False, ["a000", "a001"], 0)
        check_images(split)


def test_names_match_however_their_accents_are_encoded(tmp_path):
    (scene,) = make_scenes(1, "café ")
    write_visdrone([scene], tmp_path / "images", tmp_path / "annotations")
    (text,) = (tmp_path / "annotations").iterdir()
    text.rename(text.with_name(unicodedata.normalize("NFD", text.name)))
    assert_holds(open_dataset(tmp_path).split(), [scene])


def test_links_are_followed_but_not_in_circles(tmp_path):
    build("visdrone", tmp_path / "disk")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "val").symlink_to(tmp_path / "disk" / "VisDrone2019-DET-val")
    (tmp_path / "data" / "again").symlink_to(tmp_path / "data")
    assert_holds(open_dataset(tmp_path / "data").split(), SCENES["val"])


def test_reading_needs_no_torch(tmp_path):
    code = "import sys; from sora_det.datasets.dataset import *; open_dataset(sys.argv[1]).split(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, build("visdrone", tmp_path)], text=True).split()
    assert "numpy" in loaded and not {"torch", "mmengine", "cv2", "rasterio"} & set(loaded)
