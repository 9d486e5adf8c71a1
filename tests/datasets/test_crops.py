from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from sora_det.datasets.crops import Cropping, CropSet
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.scale import Scale, choose_side, choose_zoom, measure_scale, rounded
from sora_det.datasets.training import Augmentation, Draw, TrainingSet
from sora_det.datasets.training_images import TrainingImages

RED, GREEN, BLUE = range(3)
CATEGORY = {RED: 1, BLUE: 2, GREEN: 0}  # VisDrone's pedestrian, people and ignored region


def painted_split(folder, images):
    """`images` are (height, width, [(channel, x, y, w, h), ...]); each box is painted in its channel on black."""
    root = folder / "VisDrone2019-DET-train"
    for name in ("images", "annotations"):
        (root / name).mkdir(parents=True)
    for number, (height, width, boxes) in enumerate(images):
        image, rows = np.zeros((height, width, 3), np.uint8), ""
        for channel, x, y, w, h in boxes:
            image[y : y + h, x : x + w, channel] = 255
            rows += f"{x},{y},{w},{h},{int(channel != GREEN)},{CATEGORY[channel]},0,0\n"
        Image.fromarray(image).save(root / "images" / f"{number}.png")
        (root / "annotations" / f"{number}.txt").write_text(rows)
    return open_dataset(folder).split("train")


def crops_of(split, count, **fields):
    settings = Cropping(**{"side": 128, "hsv": (0, 0, 0), **fields})
    crops = CropSet(split, settings, TrainingImages(split, 640, Scale(True, 1), settings.detail))
    return [crops[Draw(0, index)] for index in range(count)]


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Nine common objects, a rare one and a region, in much empty ground; and an image with nothing."""
    common = [(RED, 30 + 200 * (i % 3), 20 + 140 * (i // 3), 20, 12) for i in range(9)]
    images = [(360, 640, common), (640, 50, [(BLUE, 5, 600, 16, 24), (GREEN, 4, 540, 40, 40)]), (200, 300, [])]
    return painted_split(tmp_path_factory.mktemp("sparse"), images)


def inside(boxes, margin):
    y, x = np.mgrid[:128, :128] + 0.5
    x1, y1, x2, y2 = (boxes + np.array([-margin, -margin, margin, margin])).T[..., None, None]
    return ((x > x1) & (x < x2) & (y > y1) & (y < y2)).any(0)


@pytest.mark.parametrize(("mosaic", "turn"), [(0, False), (1, False), (1, True)])
def test_boxes_labels_and_regions_follow_their_pixels(sparse, mosaic, turn):
    seen = Counter()
    for crop in crops_of(sparse, 80, mosaic=mosaic, turn=turn, on_objects=0.8, rarity=1):
        for channel, boxes in (
            (RED, crop.boxes[crop.labels == 0]),
            (BLUE, crop.boxes[crop.labels == 1]),
            (GREEN, crop.ignored),
        ):
            lit = crop.image[..., channel] > 127
            assert lit[inside(boxes, -1)].all()
            assert lit[~inside(boxes, 1)].sum() <= (1 + 3 * mosaic) * 80  # slivers of objects that are cut off
            seen[channel] += len(boxes)
    assert min(seen.values()) > 10


def test_a_crop_placed_on_an_object_always_shows_it_and_others_seldom_do(sparse):
    assert all(len(crop.boxes) for crop in crops_of(sparse, 100, mosaic=0, on_objects=1))
    assert sum(len(crop.boxes) > 0 for crop in crops_of(sparse, 100, mosaic=0, on_objects=0)) < 60


@pytest.mark.parametrize(("rarity", "share"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_rarity_sets_how_often_a_rare_class_is_drawn(sparse, rarity, share):
    crops = crops_of(sparse, 400, mosaic=0, on_objects=1, rarity=rarity)
    assert np.mean([1 in crop.labels for crop in crops]) == pytest.approx(share, abs=0.06)


def test_objects_appear_at_the_scale_of_prediction_and_large_images_fill_the_crop(tmp_path):
    split = painted_split(tmp_path, [(720, 1280, [(RED, 0, 0, 40, 40), (RED, 600, 300, 40, 40)])])
    crops = crops_of(split, 40, mosaic=0, on_objects=1, zoom=(1, 1))
    assert max((crop.boxes[:, 2:] - crop.boxes[:, :2]).max() for crop in crops) == pytest.approx(20)
    assert not any(crop.image[..., GREEN].any() for crop in crops)  # padding is grey


def test_an_epoch_covers_the_images_once_unless_its_length_is_given(sparse):
    images = TrainingImages(sparse, 640, Scale(True, 1))
    assert len(CropSet(sparse, Cropping(per_epoch=7), images)) == 7
    pixels = 360 * 640 + 640 * 50 + 640 * 640 * 2 / 3
    assert len(CropSet(sparse, Cropping(128), images)) == np.ceil(pixels / 128**2)


@pytest.mark.parametrize(
    ("shape", "side", "size", "crop"),
    [
        ((300, 2000), 20, 992, 192),  # shrunk until objects are 10 px
        ((300, 640), 4, 960, 192),  # enlarged, but by no more than half
        ((800, 800), 250, 384, 256),  # large objects get roomy crops
        ((800, 800), 700, 384, 384),
        ((96, 96), 30, 96, 96),
    ],
)
def test_size_and_crops_follow_the_objects(tmp_path, shape, side, size, crop):
    split = painted_split(tmp_path, [(*shape, [(RED, 1, 1, side, side), (GREEN, 0, 0, 2, 2)])])
    assert rounded(choose_zoom(split) * max(shape)) == size
    assert choose_side(split, size, measure_scale(split, size), 192) == crop


def test_a_longer_run_sees_larger_objects_but_enlarges_no_camera_frame(tmp_path):
    split = painted_split(tmp_path, [(720, 1280, [(RED, 1, 1, 20, 20)])])
    zooms = [choose_zoom(split, budget=passes * 720 * 1280) for passes in (0, 1.5 * 0.8**2, 100)]
    assert zooms == pytest.approx([0.5, 0.8, 1])


@pytest.mark.parametrize("crops", [True, False])
def test_a_mosaic_keeps_its_small_objects_whatever_the_size(tmp_path, crops):
    split = painted_split(tmp_path, [(200, 16_000, [(RED, x, 90, 7, 7) for x in range(50, 16_000, 100)])])
    images = TrainingImages(split, 128)
    settings = {"hsv": (0, 0, 0), "mosaic": 0}
    samples = (
        CropSet(split, Cropping(128, zoom=(1, 1), **settings), images)
        if crops
        else TrainingSet(split, Augmentation(128, scale=(1, 1), **settings), images)
    )
    assert len(samples) > 300
    drawn = [samples[Draw(0, index)] for index in range(20)]
    assert np.median(np.concatenate([each.boxes[:, 2] - each.boxes[:, 0] for each in drawn])) == pytest.approx(10, 0.02)
    assert all((each.image[..., RED] > 127)[inside(each.boxes, -1.5)].all() for each in drawn)


def test_frames_are_resized_by_their_size_and_chips_by_their_pixels(tmp_path):
    for name, shapes, frames, sides in (
        ("frames", [(360, 640), (720, 1280), (720, 1280)], True, [20, 10, 10]),
        ("chips", [(640, 640), (1280, 1280), (1280, 1280)], False, [10, 10, 10]),
    ):
        split = painted_split(tmp_path / name, [(*shape, [(RED, 1, 1, 20, 20)]) for shape in shapes])
        images = TrainingImages(split, 640)
        assert (20 * images.zooms).tolist() == sides
        scale = images.scale
        assert (scale.frames, scale.zoom, scale.gsd) == (frames, 0.5, None) and scale.object_sides[:2] == (10, 0)


def test_a_crop_joins_only_images_that_were_labelled_for_the_same_classes(sparse):
    known = np.ones((3, len(sparse.classes)), bool)
    known[0, 1] = known[1, 0] = False
    crops = crops_of(replace(sparse, known=known), 60)
    assert {tuple(crop.known[:2].tolist()) for crop in crops} == {(True, False), (False, True), (True, True)}
    assert all(crop.known[crop.labels].all() for crop in crops)
