from functools import partial
from itertools import product

import numpy as np
import pytest
import rasterio
from rasterio.transform import Affine

from helpers.painted import ShapeFinder, assert_boxes, paint
from sora_det import Detections, Detector, UserError
from sora_det.inference.ensemble import relative_zoom
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.inference.trial import Trial
from sora_det.weights.spec import ModelSpec, Preprocessing, Scale

FRAMES = Preprocessing(960, scale=Scale(True, 0.7, 0.1, (20,)))
CHIPS = Preprocessing(416, scale=Scale(False, 2.0, 0.3, (20,)))


def no_trial(as_frame):
    raise AssertionError("an ordinary source paid for a trial")


@pytest.mark.parametrize(
    ("trained", "source", "zoom", "reason"),
    [
        *(
            (FRAMES, SourceFacts(shape), 960 / max(shape), "a frame")
            for shape in [(765, 1360), (1920, 1080), (480, 640)]
        ),
        (FRAMES, SourceFacts((2250, 4000), 0.017), 0.17, "1.7 cm per pixel (as given)"),
        (FRAMES, SourceFacts((2250, 4000), 0.017, from_camera=True), 0.24, "within their range"),
        (FRAMES, SourceFacts((2250, 4000), 0.08, from_camera=True), 0.5, "8 cm"),
        (FRAMES, SourceFacts((2250, 4000), 0.0002, from_camera=True), 0.08, "take-off"),
        (FRAMES, SourceFacts((765, 1360), 0.15), 1, "trained at 10 cm"),
        (FRAMES, SourceFacts((9000, 9000), 0.24), 1.5, "24 cm"),
        (FRAMES, SourceFacts((9000, 9000), 0.6), 2, "will be missed"),
        *((CHIPS, SourceFacts((side, side), 0.6), 2, "60 cm") for side in (100, 600, 620, 40_000)),
        (CHIPS, SourceFacts((500, 500), 0.15), 0.5, "15 cm"),
        (CHIPS, SourceFacts((208, 208)), 2, "resolution of the training images"),
        (Preprocessing(1024, scale=Scale(True, 1024 / 3840)), SourceFacts((2160, 3840)), 1024 / 3840, "a frame"),
    ],
)
def test_what_is_known_of_a_source_gives_its_zoom(trained, source, zoom, reason):
    scale, windows = ScaleRule(trained).plan(source, no_trial)
    assert (scale.zoom, scale.gsd) == (pytest.approx(zoom), source.gsd) and reason in scale.reason
    assert all(window.scale == pytest.approx(zoom, rel=0.005) and not window.overview for window in windows)
    assert ScaleRule(trained, trained.size // 2).plan(source, no_trial).scale.zoom == pytest.approx(zoom / 2)


def test_a_gsd_at_which_no_object_would_show_does_not_enlarge_a_hundredfold():
    scale = ScaleRule(FRAMES).plan(SourceFacts((10_980, 10_980), 10, georeferenced=True), lambda _: None).scale
    assert scale.zoom == 0.7 and "too coarse" in scale.reason


def test_without_object_sizes_a_photo_is_seen_whole_and_a_raster_in_tiles():
    rule = ScaleRule(Preprocessing(640, scale=Scale(True, 1)))
    assert rule.plan(SourceFacts((3000, 4000))).scale.zoom == 0.16
    assert rule.plan(SourceFacts((3000, 4000), 0.05, georeferenced=True)).scale.zoom == 1


def trained_on_frames(**options):
    """Knows objects of 8 to 80 px, and saw those of 32 px in frames of 640 px at half their size."""
    return ShapeFinder(320, sides=(8, 80), scale=Scale(True, 0.5, 0.1, (16,)), **options)


def lattice(shape, side, pitch):
    corners = np.array(list(product(*(range(pitch // 4, length - side, pitch) for length in shape[::-1]))))
    return np.hstack([corners, corners + side])


@pytest.mark.parametrize(
    ("shape", "side", "zoom"),
    [
        ((1080, 1920), 96, 1 / 6),  # an enlarged frame
        ((1080, 1920), 32, 0.5),  # nine frames side by side
        ((1200, 1300), 128, 0.25),
        ((600, 650), 20, 1),
        ((200, 210), 12, 1),
    ],
)
def test_a_trial_infers_the_zoom_that_finds_every_object(shape, side, zoom):
    boxes = lattice(shape, side, max(side, 64) * 3 if shape[0] > 200 else 40)
    found = Detector(trained_on_frames())(paint(shape, boxes))
    assert found.scale.zoom == pytest.approx(zoom) and "inferred" in found.scale.reason
    assert_boxes(found, boxes, within=1.5 / zoom)


def test_a_photo_that_may_be_a_frame_or_a_mosaic_is_seen_as_both():
    finder, boxes = trained_on_frames(), lattice((1080, 1920), 66, 400)
    found = Detector(finder)(paint((1080, 1920), boxes))
    assert finder.passes.count((1, (180, 320))) == 2 and "also seen whole" in found.scale.reason
    assert_boxes(found, boxes, within=6)


def test_a_few_large_objects_do_not_outvote_many_small_ones():
    boxes = np.vstack([lattice((800, 1920), 32, 160), [[100 + 500 * i, 880, 260 + 500 * i, 1040] for i in range(4)]])
    assert Detector(trained_on_frames())(paint((1080, 1920), boxes)).scale.zoom == 0.5


def test_a_trial_costs_no_more_for_a_larger_source_and_one_object_does_not_sway_it():
    def find_nothing(windows, window):
        windows.append(window)
        return Detections.empty(("a",))

    small, large = [], []
    for side, windows in ((10_000, small), (1_000_000, large)):
        assert Trial(FRAMES.scale, (side, side), partial(find_nothing, windows)).infer(None) is None
    assert [window.shape for window in small] == [window.shape for window in large] == [(288, 288)] * 12
    found = Detector(trained_on_frames())(paint((700, 720), [200, 200, 350, 350]))
    assert found.scale.zoom == 0.5 and "too little" in found.scale.reason


def test_frames_of_a_video_share_one_trial_and_an_ordinary_frame_has_none():
    finder = trained_on_frames()
    Detector(finder)(paint((360, 640), [40, 40, 72, 72]))
    assert finder.passes == [(1, (180, 320))]
    finder.passes.clear()
    frame = paint((720, 1280), lattice((720, 1280), 96, 400))
    assert [len(found) for found in Detector(finder, batch=1).stream([frame] * 5, video=True)] == [6] * 5
    assert len(finder.passes) == 2 + 5


@pytest.mark.parametrize("gsd", [None, 0.6])
def test_the_count_per_area_is_the_same_from_one_chip_to_400(gsd):
    chip = paint((88, 88), [[4, 4, 16, 16], [40, 30, 54, 42], [70, 72, 86, 86]])
    detector = Detector(ShapeFinder(96, sides=(8, 20), scale=Scale(False, 1, 0.6, (13,))), gsd=gsd)
    for across in (1, 3, 7, 20):
        assert len(detector(np.tile(chip, (across, across, 1)))) == 3 * across**2


def test_a_rasters_georeference_gives_its_scale_unless_the_user_corrects_it(tmp_path):
    box, path = [100, 120, 228, 248], tmp_path / "fine.tif"
    profile = {"crs": "EPSG:32633", "transform": Affine(0.025, 0, 500_000, 0, -0.025, 5_400_000), "dtype": "uint8"}
    with rasterio.open(path, "w", "GTiff", 400, 400, 3, **profile) as file:
        file.write(paint((400, 400), box).transpose(2, 0, 1))
    detector = Detector(trained_on_frames())
    found = detector(path)
    assert_boxes(found, box, within=4)
    assert found.scale[:2] == pytest.approx((0.25, 0.025), rel=0.002) and "georeference" in found.scale.reason
    assert detector(path, gsd=0.05).scale[:2] == (0.5, 0.05)
    assert [band.found.scale for band in detector.scan(path)] == [found.scale]
    with pytest.raises(UserError, match="gsd"):
        detector(path, gsd=0)


def test_each_member_of_an_ensemble_sees_objects_at_its_own_scale():
    def spec(size, *scale):
        return ModelSpec({}, ("a",), Preprocessing(size, scale=Scale(*scale)))

    assert relative_zoom(spec(256, False, 1, 0.6), spec(512, False, 1, 0.15)) == 0.25
    assert relative_zoom(spec(256, False, 2), spec(512, False, 1)) == 2
    assert relative_zoom(spec(640, True, 0.5), spec(1280, True, 0.3)) == 0.5
