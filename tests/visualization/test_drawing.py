import numpy as np
import pytest

from sora_det import Detections
from sora_det.visualization.drawing import class_colour, draw_detections
from sora_det.visualization.lettering import line_mask


def crowd(random, count, shape, classes=("car", "bus", "行人", "a\nb" * 50, "")):
    corners = random.uniform(0, 1, (count, 2)) * (np.array(shape[::-1]) - 10)
    boxes = np.hstack([corners, corners + random.uniform(4, 50, (count, 2))])
    return Detections(boxes, random.random(count), random.integers(len(classes), size=count), classes)


def test_a_lone_box_has_a_thin_outline_a_label_and_a_legend():
    image = np.full((400, 600, 3), 90, np.uint8)
    found = Detections(np.float32([[300, 200, 360, 240]]), np.float32([0.5]), np.array([1]), ("car", "bus"))
    drawn = draw_detections(image, found)
    assert (image == 90).all()
    assert (drawn[200:241, [300, 360]] == class_colour(1)).all() and (drawn[201:240, 301:360] == 90).all()
    assert (drawn[188:200, 300:340] != 90).any() and (drawn[:20, :20] == class_colour(1)).all(axis=2).any()
    assert (draw_detections(image, found, np.array([7])) != drawn).any()


@pytest.mark.parametrize("seed", range(3))
def test_labels_hide_none_of_500_objects(seed):
    found = crowd(np.random.default_rng(seed), 500, (765, 1360), ("car",))
    drawn = draw_detections(np.full((765, 1360, 3), 90, np.uint8), found)
    inside, outline = np.zeros((2, 765, 1360), bool)
    for left, top, right, bottom in np.rint(found.boxes.clip(0, [1359, 764] * 2)).astype(int):
        inside[top + 2 : bottom - 2, left + 2 : right - 2] = True
        outline[top : bottom + 1, [left, right]] = outline[[top, bottom], left : right + 1] = True
    changed = (drawn != 90).any(axis=2) & ~outline
    changed[:25, :100] = changed[:25, -100:] = changed[-25:, :100] = changed[-25:, -100:] = False  # the legend
    assert changed.any() and not (changed & inside).any()


@pytest.mark.parametrize("shape", [(1, 1), (11, 300), (300, 11), (64, 64), (200, 2500)])
@pytest.mark.parametrize("count", [0, 1, 40])
def test_any_picture_and_names(shape, count):
    image = np.zeros((*shape, 3), np.uint8)[::-1]
    drawn = draw_detections(image, crowd(np.random.default_rng(0), count, np.maximum(shape, 10)))
    assert drawn.shape == image.shape and drawn.any() == (count > 0) and not image.any()


def test_classes_have_their_own_colours():
    assert len({class_colour(label) for label in range(100)}) == 100


def test_letters_of_other_scripts_are_not_placeholders():
    for one, other in ("жф", "λω", "شك", ("行1", "行2")):
        assert not np.array_equal(line_mask([one], 20), line_mask([other], 20))
