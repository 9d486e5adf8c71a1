"""Choosing, dividing and relabelling splits."""

import shutil

import pytest

from helpers.dataset_cases import assert_holds, make_scenes, write, write_visdrone, write_yolo
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS
from sora_det.datasets.dataset import open_dataset


def visdrone(root, **counts):
    for name, count in counts.items():
        write_visdrone(make_scenes(count, name), root / name / "images", root / name / "annotations")
    return open_dataset(root)


def yolo(root, scenes, splits="train: images\n"):
    write_yolo(scenes, root / "images", root / "labels")
    return open_dataset(write(root / "data.yaml", f"{splits}names: [car, van, bus]"))


def test_a_seeded_validation_split_is_held_out_and_announced(tmp_path, caplog):
    dataset = visdrone(tmp_path / "here", train=30, test=2)
    train, val = dataset.for_training()
    assert "3 of the 30 images of train are held out" in caplog.text
    assert sorted(train.image_ids + val.image_ids) == dataset.split("train").image_ids
    assert val.image_ids == dataset.split("val").image_ids != dataset.for_training(seed=1)[1].image_ids
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert open_dataset(tmp_path / "there").for_training()[1].image_ids == val.image_ids


@pytest.mark.parametrize("count", [2, 3, 5, 11])
@pytest.mark.parametrize("seed", range(3))
def test_one_split_is_divided_with_objects_to_train_on(tmp_path, count, seed):
    scenes = {scene.name: scene for scene in make_scenes(count, "test")}
    parts = visdrone(tmp_path, test=count).for_training("trainval", "test", seed)
    assert sorted(parts[0].image_ids + parts[1].image_ids) == list(scenes)
    assert len(parts[0].boxes) and len(parts[1])
    for part in parts:
        assert_holds(part, [scenes[name] for name in part.image_ids])


def test_names_win_if_the_data_has_them(tmp_path):
    dataset = visdrone(tmp_path, train=3, val=2, test=1)

    def chosen(*names):
        return [(split.name, len(split)) for split in dataset.for_training(*names)]

    assert chosen() == chosen("other", "test-challenge") == [("train", 3), ("val", 2)]
    assert chosen("trainval") == chosen("trainval", "test") == [("train", 4), ("val", 1)]
    assert chosen("trainval", "val") == [("trainval", 3), ("val", 2)]
    with pytest.raises(UserError, match="Choose from: train, val, test"):
        dataset.split("tset")


def test_train_and_val_never_share_a_file(tmp_path):
    scenes = make_scenes(10)
    train, val = yolo(tmp_path, scenes, "train: images\nval: images\n").for_training()
    assert (len(train), len(val)) == (9, 1) and not set(train.paths) & set(val.paths)
    write_yolo(scenes[:1], tmp_path / "val" / "images", tmp_path / "val" / "labels")
    (tmp_path / "val" / "images" / "a000.jpg").unlink()
    (tmp_path / "val" / "images" / "a000.jpg").symlink_to(tmp_path / "images" / "a000.jpg")
    assert_holds(yolo(tmp_path, [], "train: images\nval: val/images\n").for_training()[0], scenes[1:])


def test_too_little_to_train_on(tmp_path):
    with pytest.raises(UserError, match="has one labelled image"):
        visdrone(tmp_path, train=1).for_training()


def test_val_is_not_trained_on_because_train_lost_its_labels(tmp_path):
    visdrone(tmp_path, train=2, val=2)
    shutil.rmtree(tmp_path / "train" / "annotations")
    with pytest.raises(UserError, match="no image of the train split has annotations"):
        open_dataset(tmp_path).for_training()


def test_subset(tmp_path):
    scenes = make_scenes(5)
    split = yolo(tmp_path, scenes).split()
    for indices in ([], [1], [4, 1, 0, 4, -2]):
        assert_holds(split.subset(indices), [scenes[index] for index in indices])
    assert_holds(split.subset([True, False, False, True, False]), [scenes[0], scenes[3]])


def test_with_classes(tmp_path):
    scenes = make_scenes(4)
    split = yolo(tmp_path, scenes).split()
    turned = split.with_classes(["BUS", "car", "Van"])
    assert (turned.classes, turned.category_ids) == (("BUS", "car", "Van"), (2, 0, 1))
    assert_holds(turned, scenes)
    assert split.with_classes(["ship", "van", "bus", "car"], allow_extra=True).category_ids == (3, 1, 2, 0)
    with pytest.raises(UserError, match=r"Unknown to the data: buss\. .*missing from the list: bus\."):
        split.with_classes(["car", "van", "buss"])


def test_rows_without_a_class_stay_so(tmp_path):
    split = open_dataset(write(tmp_path / "a.txt", "1,1,5,5,0,0,0,0\n1,1,5,5,1,1,0,0")).split()
    assert split.with_classes(split.classes[::-1]).labels.tolist() == [NO_CLASS, 9]
