from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from helpers.painted import ShapeFinder, assert_boxes, assert_same, paint
from sora_det import Detections, Detector, UserError
from sora_det.geometry.resize import resize
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.tiling.grid import Window
from sora_det.inference.tiling.merging import Merger
from sora_det.weights.spec import Scale

CLASSES = ("car", "van", "people", "motor")
BLANK = np.zeros((128, 128, 3), np.uint8)


def detections(rows):
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64), CLASSES)


class Fixed(ShapeFinder):
    """Finds the same rows of box, score and label in every image."""

    def __init__(self, rows, **options):
        super().__init__(classes=CLASSES, **options)
        self.found = detections(rows)

    def candidates(self, images, shape, min_score, limit):
        return [self.found[self.found.scores > min_score][:limit] for _ in images]


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        ([11, 10, 51, 30, 0.5, 1], False),  # the car again, as a van
        ([10, 10, 34, 30, 0.5, 0], False),  # its front
        ([5, 8, 60, 36, 0.5, 0], False),  # it and its shadow
        ([8, 12, 22, 28, 0.5, 0], False),  # a part that juts out a little
        ([20, 12, 26, 28, 0.5, 2], True),  # a person before it
        ([10, 14, 50, 34, 0.5, 0], True),  # the next car of a row, seen aslant
    ],
)
def test_a_second_box_on_an_object_goes_and_a_neighbour_stays(second, kept):
    assert one_per_object(detections([second, [10, 10, 50, 30, 0.9, 0]])).scores.tolist() == pytest.approx(
        [0.9, 0.5][: 1 + kept]
    )


def test_a_rider_stands_apart_from_a_motorbike():
    assert one_per_object(detections([[10, 10, 22, 34, 0.7, 3], [11, 6, 21, 28, 0.6, 2]])).names == ["motor", "people"]


def jumble(seed, count=300):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, (60, 560), (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(8, 40, (count, 2))])
    return detections(np.column_stack([boxes, random.random(count), random.integers(2, size=count)]))


@pytest.mark.parametrize("seed", range(3))
def test_a_threshold_may_come_before_or_after_and_a_second_run_changes_nothing(seed):
    found = jumble(seed)
    kept = one_per_object(found)
    assert len(kept) < len(found)
    assert_same(one_per_object(kept), kept)
    assert_same(one_per_object(found[found.scores > 0.5]), kept[kept.scores > 0.5])


@pytest.mark.parametrize("seed", range(3))
def test_one_box_per_object_holds_across_the_bands_of_a_scan(seed):
    found, window = jumble(seed), Window(0, 0, 600, 100, (600, 100))
    merger = Merger([window], CLASSES, exclusive=True)
    merger.add(window, found)
    scores = np.concatenate([merger.finish(row).scores for row in (*range(50, 600, 50), np.inf)])
    assert sorted(scores) == pytest.approx(sorted(one_per_object(found).scores))


def test_stored_thresholds_are_the_default_and_a_call_may_replace_them_and_pick_classes():
    rows = [[0, 0, 9, 9, 0.5, 0], [1, 0, 9, 9, 0.45, 1], [20, 0, 29, 9, 0.4, 1], [40, 0, 49, 9, 0.15, 2]]
    detector = Detector(Fixed(rows, thresholds=(0.3, 0.42, 0.1, 0.25)))
    assert detector(BLANK).names == ["car", "people"]
    assert detector(BLANK, conf=0.2).names == ["car", "van"]
    assert detector(BLANK, conf=0.2, classes="Van").boxes[:, 0].tolist() == [20]
    assert detector(BLANK).names == ["car", "people"]
    assert Detector(Fixed(rows))(BLANK).names == ["car", "van"]
    assert Detector(Fixed(rows), classes=["van"], max_detections=1)(BLANK).names == ["van"]
    assert Detector.for_scoring(Fixed(rows))(BLANK).names == ["car", "van", "van", "people"]
    with pytest.raises(UserError, match=r"'boat' is not a class.*car, van"):
        detector(BLANK, classes=["car", "boat"])


def test_nothing_caps_a_dense_image():
    corners = np.array(list(product(range(0, 480, 4), repeat=2)))
    rows = np.column_stack([corners, corners + 3, np.full(len(corners), 0.5), np.zeros(len(corners))])
    assert len(Detector(Fixed(rows, size=480))(np.zeros((480, 480, 3), np.uint8))) == 14_400


def test_the_car_park_is_counted_in_full(real_data):
    """Without a cap, class-wise NMS alone leaves about 1,260 boxes of cars, some of them nested."""
    found = Detector()(real_data.parent / "cases/car-park/park.jpg")
    assert found.names.count("car") == pytest.approx(1260, rel=0.15)


def test_points_are_suppressed_by_distance_and_keep_their_place_at_the_edge():
    centres, scores = np.array([[1, 50], [60, 60], [63, 63], [67, 60], [130, 20]]), [0.9, 0.8, 0.7, 0.6, 0.5]
    rows = np.column_stack([centres - 8, centres + 8, scores, np.zeros(5)])
    found = Detector(Fixed(rows, geometry="point"))(BLANK)
    assert found.geometry == "point"
    assert found.points.tolist() == [[1, 50], [60, 60], [67, 60], [128, 20]]


class PointFinder(ShapeFinder):
    """Gives a box of 16 px about each bright pixel of the last band."""

    def candidates(self, images, shape, min_score, limit):
        assert {image.shape[2] for image in images} == {len(self.spec.preprocessing.bands)}
        return [self._points(resize(image, shape)[..., -1]) for image in images]

    def _points(self, band):
        centres = np.argwhere(band > 40)[:, ::-1] + 0.5
        rows = np.column_stack([centres - 8, centres + 8, band[band > 40] / 255, np.zeros(len(centres))])
        return replace(detections(rows[np.argsort(-rows[:, 4], kind="stable")]), classes=self.spec.classes)


@pytest.mark.parametrize("bands", [1, 6])
@pytest.mark.parametrize("tta", [False, True])
def test_close_points_in_any_bands_are_each_found_once_across_seams(bands, tta):
    centres = np.array([[x, y] for x in range(2, 1700, 7) for y in (3, 20 + x % 5)])
    image = np.zeros((32, 1700, bands), np.uint8)
    image[centres[:, 1], centres[:, 0], -1] = 255
    names = tuple(f"band {number + 1}" for number in range(bands))
    finder = PointFinder(geometry="point", bands=names, scale=Scale(False, 1))
    found = Detector(finder, tta=tta, conf=0.1)(image)
    assert_boxes(found, np.hstack([centres - 7.5, centres + 8.5]), within=3 if tta else 0)


def test_a_range_maps_values_to_black_and_white():
    box = [20, 10, 50, 30]
    image = paint((128, 128), box).astype(np.uint16) * 10 + 1000
    assert_boxes(Detector(ShapeFinder(), value_range=(1000, 3550))(image), box)
    assert len(Detector(ShapeFinder(), value_range=(0, 9000))(image)) == 0


def test_an_ensemble_of_unlike_inputs_is_refused():
    with pytest.raises(UserError, match="differ in bands"):
        Detector([ShapeFinder(), ShapeFinder(bands=("nir",))])


def test_supervision_takes_the_detections():
    supervision = pytest.importorskip("supervision")
    found = detections([[10, 10, 50, 30, 0.9, 1], [70, 70, 90, 90, 0.5, 0]])
    theirs = found.to_supervision()
    assert (theirs.area.tolist(), theirs["class_name"].tolist()) == ([800, 400], ["van", "car"])
    assert theirs[theirs.confidence > 0.6].class_id.tolist() == [1]
    assert supervision.BoxAnnotator().annotate(BLANK.copy(), theirs)[10, 30].any()
    assert len(found[:0].to_supervision()) == 0
