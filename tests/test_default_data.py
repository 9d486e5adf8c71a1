"""The labels that tools/default_data writes lie on what it draws."""

import runpy
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from sora_det.datasets.dataset import open_dataset

FOLDER = Path(__file__).parents[1] / "tools" / "default_data"
RED = (250, 0, 0)


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield runpy.run_path(str(FOLDER / "make.py"))
    for name in ("cutouts", "scenes"):
        del sys.modules[name]


def red_box(image):
    rows, columns = np.nonzero(image[..., 0].astype(int) - image[..., 1] > 100)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("seed", range(8))
def test_a_pasted_person_fills_its_box_at_any_angle(tool, seed):
    photo = np.full((120, 120, 3), 100, np.uint8)
    cv2.ellipse(photo, (60, 60), (8, 20), 0, 0, 360, RED, -1)
    person = tool["cut_out"](photo, np.array(red_box(photo), float), 0)
    image = np.full((768, 1344, 3), 100, np.float32)
    box = sys.modules["scenes"]._paste(image, np.zeros(image.shape[:2], bool), person, np.random.default_rng(seed))
    assert red_box(image) == pytest.approx(box, abs=1.2)


@pytest.mark.parametrize("seed", [0, 1, 11])
def test_a_turned_frame_keeps_its_box_on_the_object(tool, tmp_path, seed):
    for name in ("given", "made"):
        for part in ("images", "annotations"):
            (tmp_path / name / part).mkdir(parents=True)
    frame = np.full((200, 320, 3), 100, np.uint8)
    frame[30:50, 40:90] = RED
    stocky = [(np.array([x, 150.0, x + 10, 160]), 0) for x in range(100, 220, 30)]
    tool["write"](tmp_path / "given", "a", frame, [(np.array([40.0, 30, 90, 50]), 3), *stocky])
    given = open_dataset(tmp_path / "given")
    tool["add_frames"](given.split(given.split_names[0]), tmp_path / "made", np.random.default_rng(seed), turn=True)
    left, top, width, height, _, category, *_ = np.loadtxt(tmp_path / "made/annotations/turned_a.txt", delimiter=",")[0]
    turned = tool["read"](tmp_path / "made/images/turned_a.jpg")
    assert category == 4
    assert red_box(turned) == pytest.approx([left, top, left + width, top + height], abs=1)
