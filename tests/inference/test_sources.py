import os
import random

import pytest

from sora_det.inference.sources import find_sources
from sora_det.media.locations import public_name


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(*patterns):
    sources, problems = find_sources(patterns)
    assert not problems
    return [source.location for source in sources]


def test_files_folders_and_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "f/b.JPG", "f/a.webp", "f/deep/c.MP4", "f/notes.txt", "f/._b.JPG", "f/.git/d.png", "[1].png", "x")
    touch(tmp_path, "f/b.detections.jpg")
    (tmp_path / "f/deep/loop").symlink_to(tmp_path / "f")
    os.mkfifo(tmp_path / "f/pipe.jpg")
    assert found("f") == ["f/a.webp", "f/b.JPG", "f/deep/c.MP4"]
    assert found("f/*.*") == ["f/a.webp", "f/b.JPG"]
    (tmp_path / "link.png").symlink_to("[1].png")
    assert found("[1].png", "x", "link.png") == ["[1].png", "x", "link.png"]
    assert found("f/b.JPG", "f", tmp_path / "f/a.webp") == ["f/b.JPG", "f/a.webp", "f/deep/c.MP4"]


def test_what_names_nothing_is_reported(tmp_path):
    sources, problems = find_sources([tmp_path, tmp_path / "*.jpg"])
    assert not sources and "holds no photo" in problems[0] and "matches no file" in problems[1]


def test_pictures_that_cannot_be_read_are_not_left_out_in_silence(tmp_path, caplog):
    touch(tmp_path, "a.jpg", "a.DNG", "b.dng", "a.srt")
    assert len(found(tmp_path)) == 1 and caplog.messages == [
        "Left out 2 .dng file(s). Convert them to JPEG, TIFF or MP4."
    ]


def test_namesakes_are_told_apart_by_folder_and_suffix(tmp_path):
    touch(tmp_path, "one/a.jpg", "two/a.jpg", "one/b.jpg", "one/b.png", "one/c.jpg")
    names = {source.name: source.file_name for source in find_sources([tmp_path])[0]}
    assert names == {
        "one_a_jpg": "one/a.jpg",
        "two_a_jpg": "two/a.jpg",
        "b_jpg": "b.jpg",
        "b_png": "b.png",
        "c": "c.jpg",
    }


@pytest.mark.parametrize("seed", range(10))
def test_names_are_always_distinct_and_plain_stems_are_kept(tmp_path, seed):
    pick = random.Random(seed).choice
    stems = ["a", "A", "a_jpg", "x_a_jpg", "x_a_jpg_1", "y_a", "é" * 120, "1" + "é" * 120]
    touch(tmp_path, "only.jpg")
    touch(
        tmp_path, *(f"{pick(['', 'x/', 'X/', 'x_y/', 'x/y/'])}{pick(stems)}.{pick(['jpg', 'png'])}" for _ in range(20))
    )
    names = [source.name for source in find_sources([tmp_path])[0]]
    assert len({name.casefold() for name in names}) == len(names) == len(list(tmp_path.rglob("*.*")))
    assert "only" in names and max(len(name.encode()) for name in names) < 240


@pytest.mark.parametrize(
    "address",
    ["rtsp://me:secret@cam/live", "http://cam/live?key=secret", "rtsp://me:secret#1@cam/", "http://cam/?key=a@secret"],
)
def test_secrets_of_an_address_are_in_no_name(address):
    [source], _ = find_sources([address])
    assert "secret" not in source.name + source.file_name + public_name(address)
