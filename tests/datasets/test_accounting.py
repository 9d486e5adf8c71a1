"""Every image, label file and class list is used or reported, and a guess that could change labels is refused."""

import json
import random
import shutil
from collections import Counter

import pytest
from PIL import Image

from helpers.dataset_cases import (
    CLASSES,
    WRITERS,
    assert_holds,
    coco_content,
    make_scenes,
    write,
    write_coco,
    write_cvat,
    write_data,
    write_voc,
    write_yolo,
)
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind
from sora_det.datasets.dataset import DataOptions, open_dataset
from sora_det.datasets.readers.class_lists import class_names

SCENES, OTHERS = make_scenes(4), make_scenes(4, seed=1)
"""Two flights whose photos have the same names."""


def notes(dataset, problem=True):
    for name in dataset.split_names:
        dataset.split(name)
    return {note.kind: note for note in dataset.notes() if note.problem == problem}


def counts(split):
    return Counter(split.classes[label] for label in split.labels[split.kinds == Kind.OBJECT])


@pytest.mark.parametrize("format", WRITERS)
def test_clean_data_has_no_notes_and_each_stray_file_is_reported(tmp_path, format):
    write_data(format, SCENES, tmp_path)
    write(tmp_path / "README.txt", "About")
    dataset = open_dataset(tmp_path)
    assert_holds(dataset.split(), SCENES)
    assert (dataset.format, dataset.notes()) == (format, [])

    rng = random.Random(format)
    names = ["z.jpg", "z.dng", "z.mp4", "z.zip", "z.txt", "z.json", "z.csv", "z.xml", "z.names", "z.yaml"]
    strays = {
        write(tmp_path / rng.choice(["more", "more/old", "spare"]) / f"{n}{name}", "?") for n, name in enumerate(names)
    }
    dataset = open_dataset(tmp_path)
    assert_holds(dataset.split(), SCENES)
    assert {example for note in dataset.notes() for example in note.examples} == set(map(str, strays))


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("pattern", ["{kind}/{day}", "{day}/{kind}", "{kind}_{day}"])
def test_flights_with_the_same_file_names_keep_their_own_labels(tmp_path, format, pattern):
    writer, place = WRITERS[format]
    suffix = "".join(place.partition(".")[1:])
    for day, scenes in (("day1", SCENES), ("day2", OTHERS)):
        images, labels = (pattern.format(kind=kind, day=day) for kind in ("images", "labels"))
        writer(scenes, tmp_path / images, tmp_path / f"{labels}{suffix}")
        write(tmp_path / ("" if suffix else labels) / "classes.txt", "\n".join(CLASSES))
    assert_holds(open_dataset(tmp_path).split(), SCENES + OTHERS)
    assert_holds(open_dataset(tmp_path / f"{labels}{suffix}").split(), OTHERS)


@pytest.mark.parametrize("format", WRITERS)
def test_labels_that_fit_two_flights_are_refused_until_the_options_say(tmp_path, format):
    writer, place = WRITERS[format]
    labels = tmp_path / ("labels" if "." not in place else place)
    writer(OTHERS, tmp_path / "images" / "north", labels)
    writer(SCENES, tmp_path / "images" / "south", labels)
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    with pytest.raises(UserError, match=r"north.*south.*--labels"):
        open_dataset(tmp_path)
    assert_holds(open_dataset(tmp_path / "images" / "south", DataOptions(labels=labels)).split(), SCENES)


@pytest.mark.parametrize("format", ["coco", "labelstudio"])
def test_images_spread_over_folders_are_found_by_name(tmp_path, format):
    scenes = make_scenes(6)
    WRITERS[format][0](scenes, tmp_path / "images" / "north", tmp_path / "export.json")
    for scene in scenes[4:]:
        (tmp_path / "images" / "north" / f"{scene.name}.jpg").unlink()
        scene.save(tmp_path / "images" / "south")
    assert_holds(open_dataset(tmp_path).split(), scenes)


def test_a_flight_whose_photos_are_gone_does_not_take_anothers(tmp_path):
    write_coco(SCENES, tmp_path / "images" / "day1", tmp_path / "annotations" / "day1.json")
    write(tmp_path / "annotations" / "day2.json", json.dumps(coco_content(OTHERS)))
    with pytest.raises(UserError, match=r"day2.json: names images like those in .*day1"):
        open_dataset(tmp_path / "annotations" / "day2.json")


def test_an_export_without_images_keeps_its_splits(tmp_path):
    parts = {"train": SCENES, "valid": make_scenes(2, "v")}
    for name, scenes in parts.items():
        write_yolo(scenes, tmp_path / "photos", tmp_path / "export" / f"obj_{name}_data")
    write(tmp_path / "export" / "obj.names", "0: car\n1: van\n2: bus")
    for dataset in (open_dataset(tmp_path), open_dataset(tmp_path / "photos", {"labels": tmp_path / "export"})):
        for split, scenes in zip(dataset.for_training(), parts.values(), strict=True):
            assert_holds(split, scenes)


def test_an_image_whose_label_file_is_misnamed_is_no_background(tmp_path):
    write_data("yolo", SCENES, tmp_path)
    (tmp_path / "labels" / "a003.txt").rename(tmp_path / "labels" / "a003_label.txt")
    dataset = open_dataset(tmp_path)
    assert_holds(dataset.split(), SCENES[:3])
    assert set(notes(dataset)) == {"unused_labels", "unlabelled_images"}


def test_each_folder_follows_its_own_class_list(tmp_path):
    for name, classes in (("a", "car\nvan\nbus"), ("b", "Bus\nship\ncar")):
        write_yolo(SCENES[:1], tmp_path / name, tmp_path / name)
        write(tmp_path / name / "classes.txt", classes)
    split = open_dataset(tmp_path).split()
    assert counts(split) == {"car": 2, "bus": 2, "van": 1, "ship": 1}
    assert split.known.tolist() == [[True, True, True, False], [True, False, True, True]]

    description = write(tmp_path / "data.yaml", "train: [a, b]\nnames: [car, van, bus]")
    with pytest.raises(UserError, match=r"classes.txt and .*data.yaml: number the classes differently"):
        open_dataset(tmp_path)
    description.unlink()
    (tmp_path / "b" / "classes.txt").unlink()
    with pytest.raises(UserError, match="nothing names the class numbers"):
        open_dataset(tmp_path)


def test_labels_that_mirror_the_photos_folders_with_a_longer_list(tmp_path):
    for day, scenes in (("day1", SCENES), ("day2", OTHERS)):
        write_yolo(scenes, tmp_path / day, tmp_path / "labels" / day)
    write(tmp_path / "classes.txt", "car")
    write(tmp_path / "labels" / "classes.txt", "\n".join(CLASSES))
    assert_holds(open_dataset(tmp_path).split(), SCENES + OTHERS)
    assert class_names(tmp_path) == CLASSES


@pytest.mark.parametrize("format", ["yolo", "voc", "dota", "labelme"])
def test_a_mistyped_folder_of_labels_is_refused(tmp_path, format):
    write_data(format, SCENES, tmp_path / "site1")
    WRITERS[format][0](OTHERS, tmp_path / "site2" / "images", tmp_path / "site2" / "lables")
    with pytest.raises(UserError, match=r"lables: holds .* labels for the images in .*site2"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("format", ["yolo", "voc", "coco"])
@pytest.mark.parametrize("missing", [1, 9])
def test_images_without_labels_are_background_only_if_few(tmp_path, format, missing):
    write_data(format, SCENES, tmp_path)
    for scene in make_scenes(missing, "z"):
        scene.save(tmp_path / "images")
    few = missing == 1 and format != "coco"  # a file that lists its images says which were looked at
    dataset = open_dataset(tmp_path)
    assert len(dataset.split()) == 4 + missing * few
    assert notes(dataset, not few)["background_images" if few else "unlabelled_images"].count == missing
    assert len(open_dataset(tmp_path, {"unlabelled": "background"}).split()) == 4 + missing
    assert len(open_dataset(tmp_path, {"unlabelled": "skip"}).split()) == 3


def test_an_export_whose_labelling_stopped(tmp_path):
    content = coco_content(SCENES)
    content["images"] += [{"id": n, "file_name": f"{n}.jpg", "width": 9, "height": 9} for n in range(4, 40)]
    assert notes(open_dataset(write(tmp_path / "a.json", json.dumps(content))))["unfinished_labels"].count == 36


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["farm", "train_station", "test_field"], {"all": 3}),
        (["cars-train", "cars-val", "spare"], {"train": 1, "all": 1, "val": 1}),
        (["train/test_field", "train/b", "validate/a"], {"train": 2, "val": 1}),
        (["Training", "eval"], {"train": 1, "val": 1}),
    ],
)
def test_split_names(tmp_path, folders, expected):
    for folder in folders:
        write_voc(SCENES[:1], tmp_path / "data" / folder, tmp_path / "data" / folder)
    dataset = open_dataset(tmp_path / "data")
    assert {name: len(dataset.split(name)) for name in dataset.split_names} == expected
    assert ("unused_split" in notes(dataset)) == ("spare" in folders)


def test_images_that_no_list_names_are_reported(tmp_path):
    write_data("voc", SCENES, tmp_path)
    write(tmp_path / "ImageSets" / "Main" / "train.txt", "a000\na001\na002")
    assert notes(open_dataset(tmp_path))["unused_images"].examples == (str(tmp_path / "images" / "a003.jpg"),)


def test_a_list_tells_namesakes_apart_by_their_folders(tmp_path):
    for day, scenes in (("day1", SCENES), ("day2", OTHERS)):
        write_voc(scenes, tmp_path / "JPEGImages" / day, tmp_path / "Annotations" / day)
    listing = write(tmp_path / "ImageSets" / "Main" / "val.txt", "day1/a000\nday2/a002")
    assert_holds(open_dataset(tmp_path).split(), [SCENES[0], OTHERS[2]])
    write(listing, "a000")
    with pytest.raises(UserError, match=r"val.txt, line 1: could mean"):
        open_dataset(tmp_path).split()


def test_two_formats_for_the_same_images(tmp_path):
    write_data("yolo", SCENES, tmp_path)
    write_cvat(SCENES, tmp_path / "images", tmp_path / "annotations.xml")
    dataset = open_dataset(tmp_path)
    assert dataset.format == "cvat" and "--label-format yolo" in notes(dataset, False)["other_labels"].message

    write(tmp_path / "labels" / "a001.txt", "0 .5 .5 .1 .1")
    with pytest.raises(UserError, match=r"both label a001.jpg, with 0 and 1 objects.*--label-format yolo"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, {"label_format": "yolo"}).split().objects(1)[0]) == 1
    assert_holds(open_dataset(tmp_path, {"labels": tmp_path / "annotations.xml"}).split(), SCENES)


def test_a_second_version_of_the_labels_is_chosen_by_name(tmp_path):
    for split in ("train", "val"):
        write_data("dota", SCENES, tmp_path / split)
        shutil.copytree(tmp_path / split / "labelTxt", tmp_path / split / "labelTxt-v2")
    assert_holds(open_dataset(tmp_path).split(), SCENES)
    for split in ("train", "val"):
        write(tmp_path / split / "labelTxt-v2" / "a001.txt", "1 1 5 1 5 5 1 5 car 0")
    with pytest.raises(UserError, match="both hold annotations"):
        open_dataset(tmp_path)
    dataset = open_dataset(tmp_path, {"labels": "labelTxt-v2"})
    assert [len(dataset.split(name).objects(1)[0]) for name in ("train", "val")] == [1, 1] and not notes(dataset)


def test_one_folder_labelled_in_two_formats(tmp_path):
    write_voc(SCENES[:2], tmp_path, tmp_path)
    write_yolo(SCENES[2:], tmp_path, tmp_path)
    write(tmp_path / "classes.txt", "\n".join(CLASSES))
    assert_holds(open_dataset(tmp_path).split(), SCENES)


def test_results_among_the_data_do_not_compete(tmp_path):
    write_data("voc", SCENES, tmp_path)
    (tmp_path / "out" / ".sora-det").mkdir(parents=True)
    write(tmp_path / "out" / "instances.json", json.dumps(coco_content(OTHERS)))
    dataset = open_dataset(tmp_path)
    assert_holds(dataset.split(), SCENES)
    assert list(notes(dataset, False)) == ["other_files"] and not notes(dataset)


@pytest.mark.parametrize("name", ["0a1b2c3d-my_photo_1", "0a1b2c3d__my%20photo%20%281%29", "my photo (1).jpg"])
def test_label_files_as_tools_name_them(tmp_path, name):
    write_data("yolo", SCENES[:1], tmp_path)
    shutil.move(tmp_path / "images" / "a000.jpg", tmp_path / "images" / "my photo (1).jpg")
    shutil.move(tmp_path / "labels" / "a000.txt", tmp_path / "labels" / f"{name}.txt")
    assert len(open_dataset(tmp_path).split().boxes) == 3


def test_a_vrt_is_an_image_but_no_copy_of_its_rasters(tmp_path):
    Image.new("L", (40, 30)).save(tmp_path / "tile.tif")
    source = '<SimpleSource><SourceFilename relativeToVRT="1">tile.tif</SourceFilename></SimpleSource>'
    band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
    write(tmp_path / "map.vrt", f'<VRTDataset rasterXSize="40" rasterYSize="30">{band}</VRTDataset>')
    labels = write(tmp_path / "tile.txt", "0 .5 .5 .1 .1")
    assert open_dataset(tmp_path).split().paths == [str(tmp_path / "tile.tif")]
    labels.rename(tmp_path / "map.txt")
    assert open_dataset(tmp_path).split().paths == [str(tmp_path / "map.vrt")]


def test_several_data_sets(tmp_path):
    ships = make_scenes(10, "s")
    for scene in ships:
        scene.objects = [("ship" if name == "car" else "Van", *box) for name, *box in scene.objects]
    paths = [write_data("yolo", make_scenes(10), tmp_path / "a"), write_data("csv", ships, tmp_path / "b")]
    dataset = open_dataset(paths)
    train, val = dataset.for_training()
    assert (dataset.classes, dataset.format, len(train), len(val)) == ((*CLASSES, "ship"), "mixed", 18, 2)
    assert val.known.tolist() == [[True, True, True, False], [False, True, False, True]]
    assert counts(train)["ship"] + counts(val)["ship"] == sum(row[0] == "ship" for s in ships for row in s.objects)
    assert dataset.split(None, val.identify()).paths == val.paths

    given = write_data("voc", SCENES, tmp_path / "val")
    assert [len(split) for split in open_dataset([*paths, given]).for_training()] == [20, 4]


CASES = {
    "class-lists-differ-a/data": {"car": 6, "boat": 6},
    "class-lists-differ-b/data": {"car": 6, "ship": 6},
    "coco-key-spelling/data": {"Person": 16, "Bicycle": 16, "Car": 3},
    "cvat-masks/data": {"tree": 6},
    "cvat-xml/data": {"label1": 1, "object": 1},
    "dota/data": {"ship": 2, "large-vehicle": 1},
    "fair1m/data": {"Motorboat": 3},
    "labels-suffix/data": {"car": 6},
    "names-file/data": {"car": 4, "truck": 2},
    "rotated-xml/data": {"Person": 8},
    "video-rows-a/VisDrone2019-VID-val": {"car": 6},
    "yaml-lists-images/data": {"label_2": 1, "label_4": 1},
    "../data/gis/deepforest-csv": {"Tree": 61},
}


def test_real_exports(real_data):
    for case, expected in CASES.items():
        dataset = open_dataset(real_data.parent / "cases" / case)
        assert sum((counts(dataset.split(name)) for name in dataset.split_names), Counter()) == expected, case
