"""Aligning and merging, on made-up tie points."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio
from msgspec import structs
from scipy.spatial.transform import Rotation

from helpers.flights import LOCAL, Flight, herds, to_metres
from sora_det.geometry.detections import Detections
from sora_det.media.camera import Camera, Position
from sora_det.media.placing import StandIns
from sora_det.media.poses import Poses
from sora_det.media.terrain import Terrain
from sora_det.survey.adjustment import adjust
from sora_det.survey.flight import View, survey_views
from sora_det.survey.links import Links, first_headings
from sora_det.survey.pairs import choose_pairs

CAMERA = Camera((3000, 4000), Position(46.8, -92), height=40, yaw=0, pitch=-90, focal_length=2000)


def level(points):
    return np.zeros(len(points))


def hills(points):
    return 5 * np.sin(points[:, 0] / 20) + points[:, 1] / 10


def fly(seed, elevation=level, change=lambda ties: ties, stand_ins=None, **options):
    rng = np.random.default_rng(seed)
    flight = Flight(**{"strips": 3, "per_strip": 6, "size": (4000, 3000)} | options).plan(rng)
    objects = herds(rng, 8, (30, 24))
    views, truth = flight.views(rng, np.column_stack([objects, elevation(objects) + 0.5]))
    survey = survey_views(
        views, stand_ins or StandIns(), lambda _: lambda _, pairs: change(flight.ties(rng, pairs, elevation))
    )
    return survey, truth, np.hypot(*(to_metres(survey.positions)[survey.owners] - objects[truth]).T)


def assert_each_object_once(survey, truth):
    assert len(survey.scores) == len(set(truth)) == len(set(zip(survey.owners, truth, strict=True)))


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"shared": True}), (6, {"elevation": hills}), (3, {"strips": 1, "reversed_strip": 0})],
)
def test_each_object_is_found_once_within_its_error(seed, options):
    survey, truth, distances = fly(seed, **options)
    assert_each_object_once(survey, truth)
    assert np.mean(distances < survey.errors[survey.owners]) > 0.9 and np.median(survey.errors) < 5
    assert sum(placed.heading_was_wrong for placed in survey.placed) == 6


def test_a_dem_and_exact_metadata_give_exact_positions(tmp_path):
    cells = np.mgrid[199:-200:-2, -199:200:2][::-1].reshape(2, -1).T
    grid = {"crs": LOCAL, "transform": rasterio.Affine(2, 0, -200, 0, -2, 200), "dtype": "float32"}
    with rasterio.open(tmp_path / "dem.tif", "w", "GTiff", 200, 200, 1, **grid) as file:
        file.write(200 + hills(cells).reshape(200, 200), 1)
    exact = {"gps_error": 0, "heading_error": 0, "height_error": 0}
    survey, truth, distances = fly(0, hills, stand_ins=StandIns(dem=tmp_path / "dem.tif"), **exact)
    assert_each_object_once(survey, truth)
    assert np.median(distances) < 0.2


@pytest.mark.parametrize("takeoff", [-20, 50])
def test_a_height_that_is_plainly_wrong(takeoff):
    survey, truth, distances = fly(6, stand_ins=StandIns(takeoff=takeoff), height_error=0.02)
    assert_each_object_once(survey, truth)
    assert np.median(distances) < 1.5


def test_false_ties_do_no_harm():
    def spoil(ties):
        for each in ties.values():
            each[:3, 1] += 150
        return ties | {(0, 17): ties[0, 1][:12], (2, 9): ties[2, 3][:12]}

    assert_each_object_once(*fly(4, change=spoil)[:2])


def test_headings_do_not_drift_over_a_long_flight():
    rng = np.random.default_rng(0)
    flight = Flight(strips=1, per_strip=300, size=(4000, 3000), reversed_strip=0).plan(rng)
    cameras = [each.camera for each in flight.views(rng, np.zeros((1, 2)))[0]]
    ties = flight.ties(rng, [(photo, photo + 1) for photo in range(299)], level)
    turn = Rotation.from_euler("z", 0.5, degrees=True).as_matrix()[:2, :2]  # a bias in every link
    ties = {pair: np.stack([each[:, 0], each[:, 1] @ turn], axis=1) for pair, each in ties.items()}
    poses = Poses.of(cameras, np.array(flight.recorded)[:, :3] * (1, 1, 0) + (0, 0, 30))
    turns = first_headings(cameras, poses, poses.centres[:, 2], Links.of(ties))[1]
    misses = np.array(flight.recorded)[:, 3] - np.degrees(turns) - np.array(flight.true)[:, 3]
    assert np.abs((misses + 180) % 360 - 180).max() < 15


def test_height_and_lens_do_not_shrink_together_in_a_large_flight():
    rng = np.random.default_rng(0)
    flight = Flight(strips=7, per_strip=12, size=(4000, 3000)).plan(rng)
    cameras = [each.camera for each in flight.views(rng, np.zeros((1, 2)))[0]]
    poses = Poses.of(cameras, np.array(flight.recorded)[:, :3])
    poses = adjust(cameras, poses, flight.ties(rng, choose_pairs(poses, Terrain()), level), Terrain()).poses
    assert poses.focal_lengths == pytest.approx(flight.focal, rel=0.01)
    assert poses.centres[:, 2] == pytest.approx(np.array(flight.true)[:, 2], abs=0.5)


def test_a_photo_without_ties_follows_its_reversed_strip_with_a_larger_error():
    survey, truth, distances = fly(5, change=lambda ties: {pair: each for pair, each in ties.items() if 8 not in pair})
    assert not survey.placed[8].aligned and survey.placed[8].heading_was_wrong
    assert len(survey.scores) == pytest.approx(len(set(truth)), rel=0.05)
    assert np.median(distances[survey.detection_views == 8]) < 5


def view(boxes=(), labels=None, scores=None, camera=CAMERA):
    boxes = np.array(boxes, float).reshape(-1, 4)
    labels, scores = labels or [0] * len(boxes), scores or [0.8] * len(boxes)
    return View(
        "a.jpg", None, camera.shape, camera, Detections(boxes, np.array(scores), np.array(labels, int), ("car", "van"))
    )


def hover(views):
    pixels = np.repeat(np.random.default_rng(0).uniform(0, 3000, (20, 1, 2)), 2, axis=1)
    return survey_views(views, StandIns(), lambda _: lambda _, pairs: dict.fromkeys(pairs, pixels))


def test_votes_misses_and_boxes_of_one_photo():
    car, beside, once = [1000, 1000, 1200, 1100], [1000, 1040, 1200, 1140], [3000, 2000, 3030, 2030]
    survey = hover(
        [view([car, beside], [0, 0], [0.9, 0.5]), view([car], [1], [0.6]), view([car, once], [1, 0], [0.5, 0.8])]
    )
    assert survey.owners.tolist() == [0, 2, 0, 0, 1] and survey.labels.tolist() == [1, 0, 0]
    assert survey.scores.tolist() == [0.9, 0.4, 0.25] and survey.misses.tolist() == [0, 2, 2]


def test_a_car_cut_by_the_edge_is_merged_but_a_person_beside_it_is_not():
    survey = hover([view([[20, 1000, 240, 1100]]), view([[0, 1000, 90, 1100]]), view([[110, 1030, 135, 1055]])])
    assert survey.owners.tolist() == [0, 0, 1]


def test_points_are_merged_although_they_have_no_size():
    survey = hover([view([[900, 900] * 2, [1100, 900] * 2]), view([[1120, 925] * 2, [880, 880] * 2])])
    assert survey.owners.tolist() == [0, 1, 1, 0]


def test_many_views_of_one_place():
    boxes = [np.add([1000, 1000, 1200, 1100], 15 * (n % 2)) + n / 100 for n in range(60)]
    assert hover([view([box]) for box in boxes]).sightings.tolist() == [60]


def test_far_sites_and_views_without_a_place():
    box, far = [[1990, 1490, 2010, 1510]], structs.replace(CAMERA, position=Position(-17, 179.99999))
    views = [
        view(box),
        view(box, camera=far),
        view(box, camera=structs.replace(CAMERA, position=Position(5, 5), yaw=None)),
    ]
    survey = hover([*views, replace(view(box), camera=None), view(box, camera=structs.replace(CAMERA, height=-2))])
    assert survey.positions[:2] == pytest.approx(np.array([[-92, 46.8], [179.99999, -17]]), abs=1e-7)
    assert np.isnan(survey.positions[2:]).all() and len(survey.scores) == 5
    for word, placed in zip(("--heading", "GPS", "--takeoff"), survey.placed[2:], strict=True):
        assert word in placed.problem


def test_pairs_link_dense_strips_and_stay_few():
    centres = np.array([(x, y, 40) for y in (0, 40, 80) for x in range(0, 600, 3)])
    pairs = np.array(choose_pairs(Poses.of([CAMERA] * len(centres), centres), Terrain()))
    assert len(pairs) < 6 * len(centres) and (np.ptp(pairs // 200, axis=1) == 1).sum() >= 400
