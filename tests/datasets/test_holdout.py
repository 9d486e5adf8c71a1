"""Validation and test images are not near-copies of training images, nor training images themselves."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers.dataset_cases import make_scenes, write, write_data
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.holdout import hold_out, hold_out_singly
from sora_det.datasets.identity import pack_images, was_trained_on


def split_of(paths, labels=None):
    """One object in each image."""
    count = len(paths)
    labels = np.zeros(count, np.int64) if labels is None else np.array(labels)
    rows = np.tile([1.0, 1, 5, 5], (count, 1)), labels, np.zeros(count, np.uint8), np.ones(count)
    shapes, paths = np.full((count, 2), 100), list(map(str, paths))
    return Split("all", "yolo", ("a", "b"), (0, 1), paths, paths, shapes, np.arange(count + 1), *rows)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("pattern", "groups"),
    [
        ("flight{group}/DJI_{n:04}.jpg", 3),
        ("site {group}/{n}.jpg", 9),
        ("{group:07}_{n:05}_d_{n:07}.jpg", 12),
        ("video{group}_frame{n}.jpg", 4),
        ("P{group:04}_{n}_412.jpg", 30),
        ("{letter}_jpg.rf.{n:032x}.jpg", 20),
    ],
)
def test_groups_that_names_show_are_held_out_whole(pattern, groups, seed):
    owners = np.repeat(np.arange(groups), 120 // groups)
    names = [pattern.format(group=group, n=n, letter=chr(97 + group)) for n, group in enumerate(owners)]
    held, _ = hold_out(split_of([f"/here/{name}" for name in names]), seed)
    assert 6 <= held.sum() <= 40 and not set(owners[held]) & set(owners[~held])
    assert (hold_out(split_of([f"/moved/away/{name}" for name in names]), seed)[0] == held).all()


def test_one_sequence_gives_one_run():
    held, _ = hold_out(split_of([f"/frame_{n}.png" for n in range(200)]), 0)
    assert held.sum() == 20 and np.ptp(np.flatnonzero(held)) == 19


@pytest.mark.parametrize("seed", range(8))
def test_a_class_is_not_held_out_with_its_only_flight(seed):
    paths = [f"/flight{n // 10}/{n}.jpg" for n in range(50)]
    assert not hold_out(split_of(paths, [1] * 10 + [0] * 40), seed)[0][:10].any()


def test_places_that_positions_show_are_held_out_whole(tmp_path):
    sites = np.random.default_rng(0).permutation(np.repeat(np.arange(5), 5))
    for number, site in enumerate(sites):
        exif = Image.Exif()
        exif.get_ifd(0x8825).update({1: "N", 2: (48.0, float(site), number / 10), 3: "E", 4: (11.0, 0.0, 0.0)})
        Image.new("L", (8, 8)).save(tmp_path / f"DJI_{number:04}.jpg", exif=exif)
    held, how = hold_out(split_of(sorted(tmp_path.iterdir())), 0)
    assert held.sum() == 5 and len(set(sites[held])) == 1 and "positions" in how


def test_one_large_image_is_cut_in_two(tmp_path):
    Image.new("L", (500, 100)).save(tmp_path / "map.png")
    rows = "".join(f"map.png,{x},10,{x + 24},20,tree\n" for x in range(0, 480, 16))
    train, val = open_dataset(
        write(tmp_path / "map.csv", f"image_path,xmin,ymin,xmax,ymax,label\n{rows}")
    ).for_training()
    assert (train.window(0), val.window(0)) == ((0, 0, 383, 100), (383, 0, 117, 100))
    assert (len(train.objects(0)[0]), val.objects(0)[0][0].tolist()) == (24, [1, 10, 25, 20])
    assert val.ignored(0).tolist() == [[0, 10, 9, 20]] and not was_trained_on(val, pack_images(train))


def test_a_test_split_is_not_validated_on_under_another_name(tmp_path):
    write_data("yolo", make_scenes(10, "t"), tmp_path / "a")
    write_data("yolo", make_scenes(3, "v"), tmp_path / "b")
    write(tmp_path / "data.yaml", "train: a/images\nval: b/images\ntest: b/images\nnames: [car, van, bus]")
    assert [{Path(path).name[0] for path in part.paths} for part in open_dataset(tmp_path).for_training()] == [
        {"t"}
    ] * 2


def test_copies_of_validation_images_do_not_train(tmp_path):
    scenes = make_scenes(6)
    write_data("voc", scenes[:4], tmp_path / "train")
    write_data("voc", scenes[3:], tmp_path / "val")
    assert open_dataset(tmp_path).for_training()[0].image_ids == ["a000", "a001", "a002"]


def test_training_images_are_not_scored_after_moving_renaming_and_adding(tmp_path):
    train, val = open_dataset(write_data("yolo", make_scenes(20), tmp_path / "old")).for_training()
    record = pack_images(train)
    root = Path(shutil.move(tmp_path / "old", tmp_path / "new"))
    for path in root.rglob(f"{train.image_ids[0]}.*"):
        path.rename(path.with_stem("renamed"))
    write_data("yolo", make_scenes(5, seed=1), root / "day2")  # other photos with the same names
    dataset = open_dataset(root)
    scored = dataset.for_scoring(None, val.identify(), [record])
    assert {Path(path).relative_to(root).as_posix() for path in scored.paths} == {
        *(f"images/{name}.jpg" for name in val.image_ids),
        *(f"day2/images/a00{n}.jpg" for n in range(5)),
    }
    assert len(dataset.for_scoring("all", val.identify(), [record])) == 25
    with pytest.raises(UserError, match=r"trained on all images.*--split all"):
        dataset.for_scoring(None, None, [pack_images(scored, record)])


def test_the_draw_of_earlier_weights_is_found_again(tmp_path):
    dataset = open_dataset(write_data("yolo", make_scenes(30), tmp_path))
    old = replace(dataset.split().subset(hold_out_singly(dataset.split(), 0)), name="val")
    assert dataset.split(None, old.identify()).paths == old.paths != dataset.for_training()[1].paths


def test_ground_that_training_ignored_was_not_trained_on(tmp_path):
    path = write(tmp_path / "map.tif", "pixels")
    whole = replace(split_of([path]), format="gis", boxes=np.array([[60.0, 0, 100, 50]]), kinds=np.uint8([Kind.REGION]))
    windows = np.array([[60, 0, 40, 50], [50, 0, 40, 50], [0, 60, 20, 20]])
    blocks = replace(split_of([path] * 3), windows=windows, shapes=windows[:, :1:-1])
    assert was_trained_on(blocks, pack_images(whole)).tolist() == [False, True, True]
    assert was_trained_on(whole, pack_images(blocks.subset([0]))).tolist() == [False]
    with pytest.raises(UserError, match="damaged"):
        was_trained_on(blocks, '{"images": "AAAA"}')
