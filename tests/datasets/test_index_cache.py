"""The index and the image checks are remembered, and never out of date."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from helpers.dataset_cases import assert_holds, make_scenes, write, write_coco, write_visdrone, write_voc, write_yolo
from sora_det.common.errors import UserError
from sora_det.datasets import image_checks, index_cache
from sora_det.datasets.dataset import check_images, open_dataset
from sora_det.datasets.readers import coco, visdrone, voc, yolo

FORMATS = {
    "visdrone": (write_visdrone, "annotations", visdrone, "_read_files"),
    "yolo": (write_yolo, "labels", yolo, "_read_files"),
    "voc": (write_voc, "annotations", voc, "_read_files"),
    "coco": (write_coco, "boxes.json", coco, "_read_file"),
}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("index")
    monkeypatch.setenv("SORA_DET_CACHE", str(folder))
    return folder


def save(root, format, scenes):
    writer, annotations = FORMATS[format][:2]
    writer(scenes, root / "images", root / annotations)
    write(root / "classes.txt", "car\nvan\nbus")
    time.sleep(0.04)  # younger files are not cached


@pytest.mark.parametrize("format", FORMATS)
def test_the_second_time_reads_no_annotation_or_image(tmp_path, monkeypatch, format):
    scenes = make_scenes(4)
    save(tmp_path, format, scenes)
    before = sorted(tmp_path.rglob("*"))
    check_images(open_dataset(tmp_path).split())
    for module, name in (FORMATS[format][2:], (image_checks, "image_shape"), (image_checks, "verify_image")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("read again"))
    split = open_dataset(tmp_path).split()
    check_images(split)
    assert_holds(split, scenes)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("format", FORMATS)
def test_changed_and_added_files_are_seen(tmp_path, format):
    for count, seed in ((3, 0), (3, 1), (5, 1)):
        scenes = make_scenes(count, seed=seed)
        save(tmp_path, format, scenes)
        assert_holds(open_dataset(tmp_path).split(), scenes)


def test_an_edit_that_keeps_length_and_time_is_seen(tmp_path):
    path = tmp_path / "a.txt"
    for category in (1, 2, 3, 4):
        write(path, f"1,1,5,5,1,{category},0,0")
        os.utime(path, (1e9, 1e9))
        time.sleep(0.04 * (category % 2))
        assert open_dataset(path).split().labels.tolist() == [category - 1]


def test_a_file_that_was_just_written_is_not_cached(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index_cache, "_FINE_TICK_NS", 10**12)
    save(tmp_path, "visdrone", make_scenes(2))
    check_images(open_dataset(tmp_path).split())
    assert not list(cache.rglob("*.npz"))


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, cache, monkeypatch):
    scenes = make_scenes(3)
    save(tmp_path, "yolo", scenes)
    for damage in (lambda data: data[:-40], lambda data: b"", lambda data: data[:200] + b"xx" + data[202:]):
        assert_holds(open_dataset(tmp_path).split(), scenes)
        entries = list(cache.rglob("*.npz"))
        assert entries
        for entry in entries:
            entry.write_bytes(damage(entry.read_bytes()))
    assert_holds(open_dataset(tmp_path).split(), scenes)
    monkeypatch.setenv("SORA_DET_CACHE", str(tmp_path / "classes.txt"))
    assert_holds(open_dataset(tmp_path).split(), scenes)


@pytest.mark.parametrize(("limit", "value"), [("KEPT_DAYS", 2.5), ("KEPT_ENTRIES", 3), ("KEPT_BYTES", 35_000)])
def test_the_entries_that_have_gone_unused_the_longest_are_removed(cache, monkeypatch, limit, value):
    def use(kind):
        index_cache.cached_columns(kind, [__file__], lambda: {"rows": np.zeros(10_000, np.uint8)})

    for days, kind in enumerate("abcd", 2):
        use(kind)
        os.utime(next(cache.rglob(f"{kind}-*")), (time.time() - days * 86400,) * 2)
    monkeypatch.setattr(index_cache, limit, value)
    use("d")
    use("e")
    assert sorted(path.name[0] for path in cache.rglob("*.npz")) == ["a", "d", "e"]


def test_many_readers_at_once(tmp_path):
    scenes = make_scenes(6)
    save(tmp_path, "yolo", scenes)
    with ThreadPoolExecutor(6) as pool:
        for split in pool.map(lambda _: open_dataset(tmp_path).split(), range(18)):
            assert_holds(split, scenes)


def test_check_images_names_every_fault_at_once_even_after_passing(tmp_path):
    scenes = make_scenes(6)
    save(tmp_path, "coco", scenes)
    split = open_dataset(tmp_path).split()
    check_images(split.subset([1, 2]))
    check_images(split)
    paths = sorted((tmp_path / "images").iterdir())
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:-300])
    paths[2].write_text("<html>")
    Image.new("RGB", (8, 6)).save(paths[3])
    Image.new("RGB", scenes[4].size[::-1]).save(paths[4])
    time.sleep(0.04)
    faults = ["is missing", "is cut short", "is not a JPEG", "is 8 x 6 px, but", "EXIF rotation"]
    for _ in range(2):
        with pytest.raises(UserError, match="5 images of") as raised:
            check_images(split)
        for line, path, fault in zip(str(raised.value).splitlines()[1:], paths[:5], faults, strict=True):
            assert str(path) in line and fault in line
