from dataclasses import replace

import numpy as np
import pytest

from helpers.gates import bright_cells
from helpers.painted import ShapeFinder, assert_boxes, assert_same, paint
from sora_det import Detector
from sora_det.geometry import oriented
from sora_det.geometry.boxes import area, clip, intersection
from sora_det.inference.skipping.patches import pack, plan_patches
from sora_det.inference.skipping.runtime import WIDE, SkippingRuntime
from sora_det.weights.spec import Scale

SHAPE = (750, 1000)


def opening(*cells):
    def gate(image):
        logits = np.full_like(bright_cells(image), -1)
        for cell in cells:
            logits[cell[0] : cell[0] + 1, cell[1]] = 1
        return logits

    return gate


def skipping(finder, gate=bright_cells, **options):
    return Detector(SkippingRuntime(finder, gate, 0), **options)


def scattered(rng, shape, count):
    """Boxes that do not touch, one of them in each corner."""
    cells = rng.permutation(np.argwhere(np.ones((shape[0] // 50 - 2, shape[1] // 50 - 2))))[:count, ::-1] + 1
    corners = cells * 50 + rng.integers(0, 20, (count, 2))
    inner = np.hstack([corners, corners + rng.integers(4, 28, (count, 2))])
    return np.vstack([inner, [0, 0, 9, 7], [shape[1] - 6, shape[0] - 8, shape[1], shape[0]]])


def pixels_run(finder):
    return sum(count * height * width for count, (height, width) in finder.passes)


class Turned(ShapeFinder):
    def _find(self, image):
        found = super()._find(image)
        return replace(found, boxes=oriented.from_xyxy(found.boxes).astype(np.float32))


class NeedsContext(ShapeFinder):
    """Is below its threshold unless the input is large around the object."""

    def _find(self, image):
        found = super()._find(image)
        return replace(found, scores=np.full_like(found.scores, 0.3 if min(image.shape[:2]) > 2 * WIDE else 0.2))


@pytest.mark.parametrize("seed", range(20))
def test_patches_hold_their_boxes_and_are_packed_apart_on_the_grid(seed):
    rng = np.random.default_rng(seed)
    shape, margin = tuple(rng.integers(2, 40, 2) * 32), rng.integers(0, 90)
    corners = rng.random((rng.integers(1, 40), 2)) * shape[::-1]
    boxes = np.hstack([corners, corners + rng.uniform(1, 80, corners.shape)])
    patches = plan_patches(boxes, margin, shape)
    wanted = clip(boxes + np.array([-1, -1, 1, 1]) * margin, *shape[::-1])
    np.testing.assert_allclose(intersection(wanted[:, None], patches).max(1), area(wanted))
    places, canvas = pack(patches)
    assert not (patches % 32).any() and not (places % 32).any() and (places == clip(places, *canvas[::-1])).all()
    np.testing.assert_array_equal(places[:, 2:] - places[:, :2], patches[:, 2:] - patches[:, :2])
    np.testing.assert_array_equal(intersection(places[:, None], places), np.diag(area(patches)))


@pytest.mark.parametrize("geometry", ["box", "point", "oriented"])
@pytest.mark.parametrize("seed", range(4))
def test_a_sparse_frame_gives_every_object_once_for_a_part_of_the_work(seed, geometry):
    boxes = scattered(np.random.default_rng(seed), SHAPE, 10)
    finder = (Turned if geometry == "oriented" else ShapeFinder)(1000, geometry=geometry)
    found = skipping(finder)(paint(SHAPE, boxes))
    assert found.geometry == geometry
    assert_boxes(replace(found, boxes=found.bounds), boxes)
    assert 1 - found.skipped <= pixels_run(finder) / (768 * 1024) < 0.2


@pytest.mark.parametrize("options", [{}, {"tta": True}])
def test_tiles_and_views_are_skipped_too(options):
    boxes, finder = scattered(np.random.default_rng(0), (1700, 1600), 12), ShapeFinder(800, scale=Scale(False, 1.0))
    found = skipping(finder, **options)(paint((1700, 1600), boxes))
    assert_boxes(found, boxes, within=3 if options else 0)
    assert 0.9 < found.skipped < 1


def test_empty_ground_costs_no_pass():
    finder = ShapeFinder(1000)
    found = skipping(finder)(paint(SHAPE, []))
    assert (len(found), found.skipped, finder.passes) == (0, 1, [])


@pytest.mark.parametrize("gate", [bright_cells, lambda image: bright_cells(image) * np.nan])
def test_a_crowd_or_a_broken_gate_gets_the_dense_pass_and_no_other(gate):
    shape = (256, 320)
    corners = np.argwhere(np.ones((4, 5)))[:, ::-1] * 64 + 24
    image, finder = paint(shape, np.hstack([corners, corners + 9])), ShapeFinder(320)
    found = skipping(finder, gate)(image)
    assert (found.skipped, finder.passes) == (0, [(1, shape)])
    assert_same(found, Detector(finder)(image))


@pytest.mark.parametrize("box", [(380, 390, 470, 420), (100, 380, 900, 420)])
def test_an_object_of_which_the_gate_saw_one_cell_is_found_whole(box):
    assert_boxes(skipping(ShapeFinder(1000), opening((50, 50)))(paint(SHAPE, [box])), [box])


def test_an_object_that_reaches_into_a_patch_is_found_whole():
    boxes = [(400, 400, 408, 408), (440, 400, 480, 420)]
    assert_boxes(skipping(ShapeFinder(1000), opening((50, 50)))(paint(SHAPE, boxes)), boxes)


def test_a_doubtful_object_is_seen_again_with_more_context():
    found = skipping(NeedsContext(1000))(paint(SHAPE, [(400, 400, 408, 408)]))
    assert found.scores.tolist() == [pytest.approx(0.3)] and found.skipped > 0.9


def test_closed_ground_is_not_searched():
    boxes = [(400, 400, 408, 408), (100, 100, 120, 120)]
    assert_boxes(skipping(ShapeFinder(1000), opening((50, 50)))(paint(SHAPE, boxes)), boxes[:1])
