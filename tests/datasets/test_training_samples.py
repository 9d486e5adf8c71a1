import multiprocessing
import os
import pickle

import numpy as np
import pytest
from PIL import Image

from sora_det.common.memory import available_memory
from sora_det.datasets import image_cache
from sora_det.datasets.augment import Augmentation, Sample, compose, jitter_colours
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.scenes import write_scenes
from sora_det.datasets.training import Draw, TrainingSet
from sora_det.datasets.training_images import TrainingImages

WHOLE, HALF = np.ones(6), np.full(6, 0.5)


@pytest.fixture
def split(tmp_path):
    return open_dataset(write_scenes(tmp_path, train=6, val=1, size=128, length=20)).split("train")


def painted(rng):
    """Black, with its object red and its ignored region green."""
    height, width = rng.integers(60, 200, 2)
    image = np.zeros((height, width, 3), np.uint8)
    box = np.array([width // 8, height // 5, width // 2 - 4, height // 2])
    region = np.array([width // 2 + 4, height // 3, width - 6, height - 9])
    for channel, (x1, y1, x2, y2) in enumerate((box, region)):
        image[y1:y2, x1:x2, channel] = 255
    return Sample(image, box[None].astype(np.float32), np.array([2]), region[None].astype(np.float32))


def covered(boxes, margin):
    y, x = (
        np.mgrid[
            :128,
            :128,
        ]
        + 0.5
    )
    x1, y1, x2, y2 = (boxes + np.array([-margin, -margin, margin, margin])).T[..., None, None]
    return ((x > x1) & (x < x2) & (y > y1) & (y < y2)).any(0)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("seed", range(25))
def test_boxes_and_ignored_regions_follow_their_pixels(seed, count):
    rng = np.random.default_rng(seed)
    sample = compose([painted(rng) for _ in range(count)], Augmentation(size=128), rng)
    red, green = (sample.image[..., channel] > 127 for channel in (0, 1))
    assert red[covered(sample.boxes, -0.7)].all()
    assert green[covered(sample.ignored, -0.7)].all()
    assert not green[~covered(sample.ignored, 0.7)].any()
    # Red without a box is only what remains of an object that is over nine tenths outside.
    assert red[~covered(sample.boxes, 0.7)].sum() <= count * 0.1 * (1.5 * 128) ** 2 * 0.375 * 0.3
    assert (sample.labels == 2).all() and len(sample.labels) == len(sample.boxes)


@pytest.mark.parametrize("flip", [0, 1])
def test_without_zoom_or_shift_an_image_and_its_two_pixel_box_pass_unchanged(flip):
    rng = np.random.default_rng(0)
    image, box = rng.integers(256, size=(64, 64, 3), dtype=np.uint8), np.array([[10, 20, 12, 22]], np.float32)
    settings = Augmentation(size=64, scale=(1, 1), translate=0, flip=flip)
    sample = compose([Sample(image, box, np.array([0]), box[:0])], settings, rng)
    assert np.array_equal(sample.image, image[:, ::-1] if flip else image)
    assert sample.boxes.tolist() == [[52, 20, 54, 22] if flip else [10, 20, 12, 22]]


def test_colour_jitter_scales_brightness():
    image = np.full((2, 2, 3), (100, 50, 50), np.uint8)
    gain = 1 + 0.4 * np.random.default_rng(5).uniform(-1, 1, 3)[2]
    jitter_colours(image, (0, 0, 0.4), np.random.default_rng(5))
    np.testing.assert_allclose(image[0, 0], np.array([100, 50, 50]) * gain, atol=1.5)


@pytest.mark.parametrize(
    ("epoch", "epochs", "images"), [(139, 150, 8), (140, 150, 1), (149, 150, 1), (5, 8, 8), (6, 8, 1)]
)
def test_mosaic_and_mixup_close_by_the_epoch_alone(split, epoch, epochs, images, monkeypatch):
    samples, loaded = TrainingSet(split, Augmentation(size=64, mixup=1)), []
    load = samples._load
    monkeypatch.setattr(samples, "_load", lambda index, rng: loaded.append(index) or load(index, rng))
    samples[Draw(epoch, 3, epochs=epochs)]
    assert len(loaded) == images and 3 in loaded


def test_a_sample_depends_on_its_draw_and_not_on_the_cache(split):
    caches = [ImageCache(split, HALF, budget=budget) for budget in (0, 2 * 64 * 64 * 3 + 5, None)]
    assert [cache.held for cache in caches] == [0, 2, 6]
    sets = [
        TrainingSet(split, Augmentation(size=64), TrainingImages(split, 64, cache=lambda *_, c=cache: c))
        for cache in caches
    ]
    for draw in (Draw(0, 1), Draw(0, 1), Draw(4, 5, seed=7)):
        for samples in sets[1:]:
            np.testing.assert_equal(samples[draw], sets[0][draw])
    assert not np.array_equal(sets[0][Draw(0, 1)].image, sets[0][Draw(1, 1)].image)


@pytest.mark.parametrize("linux", [True, False])
def test_what_one_process_decodes_every_other_finds(split, monkeypatch, linux):
    if not linux:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    cache = ImageCache(split, WHOLE)
    worker = multiprocessing.get_context("spawn").Process(target=cache.__getitem__, args=(2,))
    worker.start()
    worker.join()
    monkeypatch.setattr(ImageCache, "_open", None)
    for reader in (cache, ImageCache(split, WHOLE, join=cache.address)):
        assert np.array_equal(reader[2], Image.open(split.paths[2]))
    assert len(pickle.dumps(cache)) < 128 * 128


def test_a_new_cache_sees_a_replaced_image(split):
    first = ImageCache(split, WHOLE)
    assert first[0].any()
    Image.new("RGB", (128, 128)).save(split.paths[0])
    assert not ImageCache(split, WHOLE)[0].any()


@pytest.mark.parametrize(
    ("membership", "folder", "names", "unlimited"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63,
        ),
    ],
)
def test_free_memory_respects_an_enclosing_container(tmp_path, membership, folder, names, unlimited):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/other\n{membership}\n")
    for group, limit in ((f"{folder}/step", unlimited), (folder, 1000)):
        (path := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        (path / names[0]).write_text(f"{limit}\n")
        (path / names[1]).write_text("700\n")
        (path / "memory.stat").write_text(f"anon 500\n{names[2]} 50\n")
    assert available_memory(tmp_path) == 350


def test_the_cache_fits_itself_to_free_memory(split, monkeypatch):
    monkeypatch.setattr(image_cache, "available_memory", lambda: 7 * 64 * 64 * 3)
    assert ImageCache(split, HALF).held == 3
