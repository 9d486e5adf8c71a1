import tracemalloc
from itertools import product

import cv2
import msgspec
import numpy as np
import pytest

from helpers.painted import ShapeFinder, assert_boxes, assert_same, colour, paint
from sora_det import Detections, Detector, UserError
from sora_det.inference import detector as detector_module
from sora_det.inference import inputs as pixels
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.inference.tiling.grid import MAX_TILE, plan_windows
from sora_det.inference.tiling.merging import Merger
from sora_det.weights.spec import Preprocessing

# Tiles of 256 px start at 0 and 192 in this scene, and overlap from 192 to 256.
SCENE = (448, 448)


def tiled(blind_overview=False, exclusive=True, **finder):
    """With `blind_overview`, only the tiles find anything, so that large objects must be stitched."""

    class Finder(ShapeFinder):
        def candidates(self, images, shape, min_score, limit):
            blind = blind_overview and shape != images[0].shape[:2]
            return [each[: 0 if blind else None] for each in super().candidates(images, shape, min_score, limit)]

    return Detector(Finder(**finder), tile=256, conf=0.1, exclusive=exclusive)


@pytest.mark.parametrize("seed", range(4))
def test_tiles_of_one_shape_cover_the_image_and_overlap(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        shape = tuple(int(side) for side in np.exp(random.uniform(0, 9.5, 2)))
        tile = [int(random.integers(256, 2000)), "auto"][random.integers(2)]
        windows = plan_windows(shape, 640, tile, [None, 640][random.integers(2)])
        assert [w.top for w in windows] == sorted(w.top for w in windows)
        for overview in {w.overview for w in windows}:
            level = [w for w in windows if w.overview == overview]
            assert len({(w.height, w.width, w.shape) for w in level}) == 1
            tops, lefts = sorted({w.top for w in level}), sorted({w.left for w in level})
            assert {w[:2] for w in level} == set(product(tops, lefts))
            for starts, extent, length in zip((tops, lefts), level[0][2:4], shape, strict=True):
                assert starts[0] == 0 and starts[-1] + extent == length
                assert ((extent - np.diff(starts)) * level[0].scale >= 60).all()


@pytest.mark.parametrize(
    ("shape", "size", "tiles"),
    [
        ((1080, 1920), 640, 0),
        ((1500, 2000), 640, 0),
        ((2160, 3840), 640, 6),
        ((2000, 3000), 1536, 0),
        ((1500, 1600), 416, 2),
    ],
)
def test_tiling_starts_where_shrinking_would_lose_objects(shape, size, tiles):
    windows = ScaleRule(Preprocessing(size)).plan(SourceFacts(shape)).windows
    assert (len(windows) > 1) == bool(tiles)
    if tiles:
        assert len(windows) == tiles + 1
        assert sum(w.height * w.width for w in windows if not w.overview) < 1.1 * shape[0] * shape[1]
        assert all(w.scale == 1 and max(w.shape) <= MAX_TILE for w in windows if not w.overview)


def test_a_smaller_size_does_not_bring_on_tiles():
    finder = ShapeFinder(640)
    Detector(finder, size=320)(paint((1080, 1920), []))
    assert finder.passes == [(1, (180, 320))]


def test_automatic_tiles_show_objects_no_larger_than_training_did():
    finder = ShapeFinder(sides=(3, 40))
    finder.spec = msgspec.structs.replace(finder.spec, preprocessing=Preprocessing(480, source_size=1920))
    boxes = [[400, 200, 480, 280], [1200, 800, 1320, 840]]
    assert_boxes(Detector(finder)(paint((1080, 1920), boxes)), boxes)
    assert finder.passes == [(1, (270, 480))]
    windows = ScaleRule(finder.spec.preprocessing).plan(SourceFacts((9000, 12000))).windows
    assert len(windows) > 2 and all(w.scale == pytest.approx(1 / 4, abs=0.001) for w in windows if not w.overview)


def test_small_objects_in_a_large_photo_need_no_options():
    boxes = [[100 + 370 * i, 50 + 210 * i, 106 + 370 * i, 56 + 210 * i] for i in range(10)]
    photo = paint((2250, 4000), boxes)
    assert_boxes(Detector(ShapeFinder(640))(photo), boxes)
    assert len(Detector(ShapeFinder(640), tile="off")(photo)) == 0


@pytest.mark.parametrize("blind_overview", [False, True])
@pytest.mark.parametrize("side", [8, 40, 60, 64, 70, 150])
@pytest.mark.parametrize("path", ["across", "down", "corner"])
def test_an_object_swept_over_a_seam_gives_one_whole_box(path, side, blind_overview):
    detector = tiled(blind_overview, noise=1.0)
    edges = {edge + step - back for edge in (192, 256) for back in (0, side) for step in (-4, -2, -1, 0, 1, 2, 4)}
    for place in sorted(edges | set(range(186 - side, 262, 9))):
        left, top = {"across": (place, 20), "down": (20, place), "corner": (place, place)}[path]
        box = [left, top, left + side, top + side]
        assert_boxes(detector(paint(SCENE, box)), box, within=1 if blind_overview and side < 60 else 5)


def test_an_object_larger_than_a_tile_is_stitched_from_all_its_pieces():
    box = [30, 50, 800, 610]
    assert_boxes(tiled(blind_overview=True)(paint((640, 832), box)), box)


@pytest.mark.parametrize("angle", [0, 20, 45, 70, 135])
def test_a_slanting_object_gives_one_whole_box(angle):
    detector = tiled(blind_overview=True)
    for centre in product(range(130, 330, 28), repeat=2):
        image = cv2.ellipse(paint(SCENE, []), centre, (90, 25), angle, 0, 360, colour(1), -1)
        left, top, width, height = cv2.boundingRect(image[..., 0].copy())
        assert_boxes(detector(image), [left, top, left + width, top + height], within=3)


@pytest.mark.parametrize("blind_overview", [False, True])
def test_touching_and_nested_neighbours_stay_apart(blind_overview):
    detector = tiled(blind_overview, exclusive=False)
    group = np.array([[0, 0, 100, 40], [0, 40, 100, 80], [100, 0, 116, 16], [116, 0, 132, 16], [40, 12, 56, 28]])
    for shift in range(50, 270, 7):
        assert_boxes(detector(paint(SCENE, group + shift)), group + shift, within=4)


def crowd(seed, shape, pitch=48):
    """Objects of many sizes on a jittered grid."""
    random = np.random.default_rng(seed)
    corners = np.array(list(product(range(0, shape[1] - pitch, pitch), range(0, shape[0] - pitch, pitch))))
    sides = random.integers(6, pitch - 2, corners.shape)
    corners = corners + random.integers(0, pitch - 1 - sides)
    return np.hstack([corners, corners + sides])


@pytest.mark.parametrize("seed", range(3))
def test_every_object_of_a_crowd_is_found_once(seed):
    boxes = crowd(seed, (700, 900), pitch=(48, 90, 130)[seed])
    assert_boxes(tiled()(paint((700, 900), boxes)), boxes, within=4)


def test_only_scoring_has_a_cap_unasked_and_it_grows_with_the_area():
    boxes = crowd(0, (300, 450))
    image = paint((300, 450), boxes)
    assert len(Detector(ShapeFinder(450, max_detections=12))(image)) == len(boxes)
    assert len(Detector.for_scoring(ShapeFinder(450, max_detections=12))(image)) == 12
    assert len(Detector.for_scoring(ShapeFinder(max_detections=12), tile=256, conf=0.25)(image)) == len(boxes)
    assert len(Detector(ShapeFinder(max_detections=12), tile=256, max_detections=30)(image)) == 30


def test_a_given_size_resizes_the_tiles():
    finder = ShapeFinder()
    box = [190, 100, 230, 140]
    assert_boxes(Detector(finder, tile=256, size=512)(paint(SCENE, box)), box, within=1)
    assert {shape for _, shape in finder.passes} == {(512, 512)}


class Reader:
    def __init__(self, image):
        self.image, self.shape, self.reads = image, image.shape[:2], []

    def read(self, top, left, height, width):
        self.reads.append((top, left, height, width))
        window = self.image[top : top + height, left : left + width]
        return window if window.any() else None


def test_a_scan_resumed_at_any_band_gives_the_same_boxes(monkeypatch):
    monkeypatch.setattr(detector_module, "_RESUME_ROWS", 300)
    boxes = crowd(1, (2000, 400), pitch=130)
    reader, detector = Reader(paint((2000, 400), boxes)), tiled(noise=1.0)
    bands = list(detector.scan(reader))
    assert [band.done for band in bands] == list(range(1, bands[0].total + 1))
    assert sum(len(band.found) > 0 for band in bands) > 5
    assert sorted(np.concatenate([band.found.boxes for band in bands]).tolist()) == sorted(
        detector(reader).boxes.tolist()
    )
    for start in range(1, len(bands) + 1):
        reader.reads.clear()
        for resumed, unbroken in zip(detector.scan(reader, start), bands[start:], strict=True):
            assert resumed[1:] == unbroken[1:]
            assert_same(resumed.found, unbroken.found)
        assert start < 6 or (0, 0, 256, 256) not in reader.reads
    with pytest.raises(UserError, match="steps"):
        next(detector.scan(reader, len(bands) + 1))


def test_nodata_is_not_run():
    finder, box = ShapeFinder(), [20, 20, 60, 60]
    assert_boxes(Detector(finder, tile=256)(Reader(paint((900, 900), box))), box, within=2)
    assert sum(count for count, _ in finder.passes) == 2
    assert len(Detector(finder)(Reader(paint((50, 50), [])))) == 0


def test_a_huge_window_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_READ_PIXELS", 300 * 300)
    monkeypatch.setattr("sora_det.media.reader._PIECE", 200)
    monkeypatch.setattr("sora_det.media.reader.MAX_READ_PIXELS", 300 * 300)
    box = [150, 130, 700, 480]
    reader = Reader(paint((703, 1001), box))
    assert_boxes(Detector(ShapeFinder(320), tile="off")(reader), box, within=4)
    assert max(max(read[2:]) for read in reader.reads) <= 201


def test_merging_holds_a_band_and_not_the_image():
    found = ShapeFinder().candidates([paint((256, 256), crowd(0, (256, 256), 24))], (256, 256), 0, 500)[0]

    def peak(height):
        windows = [window for window in plan_windows((height, 1000), 128, 256) if not window.overview]
        merger = Merger(windows, found.classes)
        tracemalloc.start()
        for window in windows:
            if window.left == 0:
                merger.finish(window.top)
            merger.add(window, found)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(8000) < 1.3 * peak(1000)


def merged(*views):
    """Hand-made detections of `SCENE`: for its first two tiles and then its overview, rows of box, score and label."""
    windows = plan_windows(SCENE, 224, 256)
    merger = Merger(windows, ("a", "b"))
    for window, rows in zip(windows, views, strict=False):
        rows = np.array(rows, np.float32).reshape(-1, 6)
        boxes = rows[:, :4] - [window.left, window.top] * 2
        merger.add(window, Detections(boxes, rows[:, 4], rows[:, 5].astype(np.int64), ("a", "b")))
    return merger.finish()


def test_a_piece_gives_way_to_the_whole_even_if_it_scores_higher_or_as_another_class():
    whole = [230, 20, 300, 50]
    for label in (0, 1):
        found = merged([[230, 20, 256, 50, 0.95, label]], [[*whole, 0.6, 0]], [[*whole, 0.6, 0]])
        assert (found.boxes.tolist(), found.names) == ([whole], ["a"])
        assert found.scores == pytest.approx([0.6])


def test_the_overview_has_no_say_on_what_it_cannot_see_and_most_on_large_objects():
    found = merged([[10, 10, 18, 18, 0.9, 0], [40, 40, 140, 140, 0.9, 0]], [], [[300, 40, 400, 140, 0.9, 0]])
    assert found.boxes[:, 0].tolist() == [10, 300, 40]
    assert found.scores == pytest.approx([0.9, 0.9 * 0.67 ** (2 / 3), 0.9 * 0.33 ** (2 / 3)])


def test_a_box_that_mostly_covers_a_better_one_is_faded_and_kept():
    found = merged([[10, 10, 18, 18, 0.9, 0], [12, 10, 20, 18, 0.8, 0], [12, 10, 20, 18, 0.7, 1]])
    assert found.scores == pytest.approx([0.9, 0.7, 0.8 * (1 - 0.6)])
