"""Oriented boxes and quadrilaterals against shapely."""

import numpy as np
import pytest
import shapely
from shapely import affinity

from sora_det.geometry import oriented, polygons
from sora_det.geometry.detections import Detections, concatenate
from sora_det.geometry.kinds import GEOMETRIES

KIND = GEOMETRIES["oriented"]


def random_boxes(rng, count, spread=40.0, sides=(4, 60)):
    return np.column_stack(
        [rng.uniform(0, spread, (count, 2)), rng.uniform(*sides, (count, 2)), rng.uniform(-7, 7, count)]
    )


def shapes(rows):
    return shapely.polygons(oriented.corners(rows))


def shapely_iou(a, b):
    """On a fine grid, since shapely's floating overlay can fail where edges coincide."""
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-11))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def redescribed(rows, rng):
    turns = rng.integers(-4, 5, len(rows))
    sides = np.where(turns[:, None] % 2, rows[:, [3, 2]], rows[:, 2:4])
    return np.column_stack([rows[:, :2], sides, rows[:, 4] + turns * np.pi / 2])


def box_pairs(case, rng, count=300):
    a, b = random_boxes(rng, count), random_boxes(rng, count)
    along = np.column_stack([np.cos(a[:, 4]), np.sin(a[:, 4])])
    if case == "slivers":
        a[:, 2:4] = np.column_stack([rng.uniform(100, 900, count), 10 ** rng.uniform(-3, 0, count)])
        b = a + rng.normal(0, 0.3, (count, 5)) * a[:, 3:4] * [1, 1, 50, 0.3, 0.002]
    elif case == "squares":
        a[:, 3] = a[:, 2]
        b = a + np.outer(rng.integers(0, 8, count), [0, 0, 0, 0, np.pi / 4])
    elif case == "identical":
        b = redescribed(a, rng)
    elif case == "nested":
        b = a * [1, 1, 0.5, 1, 1]
    elif case == "touching":
        b[:, 4] = a[:, 4]
        b[:, :2] = a[:, :2] + along * (a[:, 2:3] + b[:, 2:3]) / 2
    elif case == "on a grid":
        a, b = (np.column_stack([x[:, :4] // 8 + 1, rng.integers(-4, 5, count) * np.pi / 2]) for x in (a, b))
    elif case == "nearly parallel":
        b = a + np.outer(10 ** rng.uniform(-16, -5, count), [1, 0, 0, 0, 1])
    return a, b


@pytest.mark.parametrize("offset", [0, 300_000])
@pytest.mark.parametrize(
    "case", ["any", "slivers", "squares", "identical", "nested", "touching", "on a grid", "nearly parallel"]
)
def test_overlaps_agree_with_shapely(case, offset):
    a, b = box_pairs(case, np.random.default_rng(0))
    expected = shapely_iou(shapes(a), shapes(b))
    a, b = KIND.shift(a, offset, offset), KIND.shift(b, offset, offset)
    for found in (KIND.overlap(a, b), KIND.overlap(b, a), polygons.iou(KIND.corners(a), KIND.corners(b))):
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("whole_pixels", [False, True])
def test_any_quadrilaterals_agree_with_shapely(whole_pixels):
    points = np.random.default_rng(1).uniform(0, 7, (3000, 4, 2))
    points = points.round() if whole_pixels else points
    points = points[shapely.is_valid(shapely.polygons(points))][:800]
    outlines = shapely.polygons(points)
    assert (shapely.area(shapely.convex_hull(outlines)) > shapely.area(outlines) + 0.1).sum() > 100
    assert 200 < shapely.is_ccw(shapely.get_exterior_ring(outlines)).sum() < 600
    found = polygons.iou(points[:400] + 1e6, points[400:] + 1e6)
    np.testing.assert_allclose(found, shapely_iou(outlines[:400], outlines[400:]), atol=1e-6, rtol=0)


def test_overlaps_broadcast_and_are_exactly_zero_apart_or_empty():
    rows = random_boxes(np.random.default_rng(2), 60, spread=200)
    apart = shapely.disjoint(shapes(rows)[:, None], shapes(rows))
    assert np.array_equal(KIND.overlap(rows[:, None], rows) == 0, apart)
    assert np.array_equal(polygons.iou(KIND.corners(rows)[:, None], KIND.corners(rows)) == 0, apart)
    assert not KIND.overlap(rows * [1, 1, 0, 1, 1], rows).any()
    assert KIND.overlap(rows[:0, None], rows).shape == (0, 60)


def test_the_angle_runs_clockwise_on_the_image():
    row = np.array([[10.0, 20, 8, 2, np.pi / 6]])
    expected = affinity.rotate(shapely.Polygon([(6, 19), (14, 19), (14, 21), (6, 21)]), 30)
    np.testing.assert_allclose(KIND.corners(row)[0], expected.exterior.coords[:4])
    np.testing.assert_allclose(KIND.bounds(row)[0], expected.bounds)
    upright = np.array([[6.0, 19, 14, 21]])
    np.testing.assert_allclose(KIND.corners(oriented.from_xyxy(upright)), GEOMETRIES["box"].corners(upright))


def test_least_rectangles():
    rng = np.random.default_rng(3)
    rows = random_boxes(rng, 200)
    shuffled = oriented.corners(rows)[:, [2, 0, 1, 3]]
    np.testing.assert_allclose(oriented.from_polygons(shuffled), oriented.canonical(redescribed(rows, rng)), atol=1e-9)
    points = rng.uniform(0, 50, (200, 4, 2))
    least = shapely.area(shapely.oriented_envelope(shapely.multipoints(points)))
    np.testing.assert_allclose(oriented.area(oriented.from_polygons(points)), least)


@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.5, 0.7, 0.9])
def test_pairs_and_nms_equal_the_plain_loop(threshold):
    rng = np.random.default_rng(4)
    rows = random_boxes(rng, 40, spread=150)[rng.integers(0, 40, 700)]
    rows = redescribed(rows + rng.normal(0, 1, rows.shape) * [2, 2, 1, 1, 0.08], rng).astype(np.float32)
    rows[5, 2:4], rows[6, 2], rows[8] = 400, 0, rows[7]
    labels = rng.integers(0, 2, len(rows))
    clash = np.triu((KIND.overlap(rows[:, None], rows) > threshold) & (labels[:, None] == labels), 1)
    assert sorted(zip(*KIND.pairs(rows, labels, threshold), strict=True)) == list(zip(*clash.nonzero(), strict=True))
    kept = []
    for index in range(len(rows)):
        if not clash[kept, index].any():
            kept.append(index)
    assert KIND.nms(rows, labels, threshold).tolist() == kept
    assert KIND.nms(rows, labels, threshold, 9).tolist() == kept[:9]


@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.6, 0.85])
def test_nms_of_a_pile_keeps_just_what_no_better_kept_box_overlaps(threshold):
    rng = np.random.default_rng(8)
    rows = [5e4, 5e4, 200, 30, 1] + rng.normal(0, 1, (2500, 5)) * [4, 4, 20, 3, 0.05] * (1.5 - threshold)
    kept = KIND.nms(rows, np.zeros(len(rows), int), threshold)
    threats = (KIND.overlap(rows[kept, None], rows) > threshold) & (kept[:, None] < np.arange(len(rows)))
    assert np.array_equal(np.flatnonzero(~threats.any(0)), kept)


def test_nms_is_exact_at_the_threshold():
    shifts = np.outer(100 / 3 + np.array([-1e-7, 1e-7]), [np.cos(1), np.sin(1), 0, 0, 0])
    rows = np.array([[1e5, 0, 100, 10, 1]])
    assert [len(KIND.nms(np.vstack([rows, rows + shift]), np.zeros(2, int), 0.5)) for shift in shifts] == [1, 2]


def test_a_crop_holds_the_visible_part_and_no_more():
    rows = KIND.shift(random_boxes(np.random.default_rng(5), 300, spread=90), -30, -30)
    rows[:40, 4] = 0
    visible = shapely.intersection(shapes(rows), shapely.box(0, 0, 30, 20))
    clipped = KIND.crop(rows, np.array([0, 0, 30, 20]))
    turned = [affinity.rotate(part, -row[4], use_radians=True) for part, row in zip(visible, rows, strict=True)]
    np.testing.assert_allclose(oriented.area(clipped), shapely.area(shapely.envelope(turned)), atol=1e-6)
    seen = ~shapely.is_empty(visible)
    assert 100 < seen.sum() < 280
    assert shapely.contains(shapely.buffer(shapes(clipped[seen]), 1e-6), visible[seen]).all()


def test_scale_and_mirror_follow_the_corners():
    rows = random_boxes(np.random.default_rng(6), 100)
    outline = oriented.corners(rows)
    for found, expected, least in (
        (KIND.mirror(rows, 70), [70, 0] + outline * [-1, 1], 1 - 1e-6),
        (KIND.scale(rows, 3, 3), outline * 3, 1 - 1e-6),
        (KIND.scale(rows, 2, 2.2), outline * [2, 2.2], 0.95),
    ):
        assert shapely_iou(shapes(found), shapely.polygons(expected)).min() > least
    np.testing.assert_allclose(KIND.bounds(KIND.scale(np.array([[4.0, 3, 4, 2, 0]]), 1, 5)), [[2, 10, 6, 20]])


def test_the_mean_does_not_depend_on_descriptions():
    rng = np.random.default_rng(7)
    truth = random_boxes(rng, 50)
    truth[:10, 3], truth[10:20, 4], truth[20:30, 4] = truth[:10, 2], np.pi / 2, np.pi / 4
    noise = rng.normal(0, 1, truth.shape) * [1, 1, 1, 1, 0.1]
    rows = redescribed(np.concatenate([truth + noise, truth - noise / 3]), rng)
    mean = KIND.mean(rows, np.repeat([1.0, 3.0], 50), np.tile(np.arange(50), 2), 50)
    assert KIND.overlap(mean, truth).min() > 1 - 1e-9


def test_empty_is_ordinary():
    empty = concatenate([Detections.empty(("ship",), "oriented")], ("ship",))
    assert (empty.boxes.shape, empty.bounds.shape, empty.polygons.shape) == ((0, 5), (0, 4), (0, 4, 2))
    assert KIND.clip(KIND.scale(KIND.mirror(empty.boxes, 5), 2, 3), 4, 4).shape == (0, 5)
    assert len(KIND.nms(empty.boxes, empty.labels, 0.5)) == len(KIND.pairs(empty.boxes, empty.labels, 0.5)[0]) == 0
    assert oriented.from_polygons(empty.polygons).shape == (0, 5)
