import json
import math
from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from helpers.scoring_cases import make_detections, make_point_detections, make_points, make_split
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS, Kind
from sora_det.evaluation.mistakes import find_mistakes
from sora_det.evaluation.protocols import score
from sora_det.visualization.report import write_report

ALL = (0, 0, 0)


def by_trying_all(objects, points, radius):
    """The distances of the best of all one-to-one pairings."""
    few, many = sorted((objects, points), key=len)
    pairings = ([math.dist(a, b) for a, b in zip(few, order, strict=True)] for order in permutations(many, len(few)))
    return max(([d for d in each if d <= radius] for each in pairings), key=lambda each: (len(each), -sum(each)))


def by_one_matrix(objects, points, radius):
    distances = cdist(np.reshape(objects, (-1, 2)), np.reshape(points, (-1, 2)))
    chosen = distances[linear_sum_assignment(np.where(distances <= radius, distances, 1e6))]
    return chosen[chosen <= radius].tolist()


@pytest.mark.parametrize(("reference", "most", "side"), [(by_trying_all, 6, 25), (by_one_matrix, 200, 110)])
@pytest.mark.parametrize("seed", range(12))
def test_scores_equal_a_plain_pairing_at_any_threshold(reference, most, side, seed):
    rng = np.random.default_rng(seed)
    gsds, threshold = rng.uniform(0.4, 0.8, 4), rng.uniform(0, 0.5)
    objects = [
        [(*rng.uniform(0, side, 2), rng.integers(2)) for _ in range(rng.integers(n == 0, most))] for n in range(4)
    ]
    points = [
        [(*rng.uniform(0, side, 2), rng.integers(2), rng.random()) for _ in range(rng.integers(most))] for _ in range(4)
    ]
    scores = score(make_points(objects, gsds), make_point_detections(points), radius=6, thresholds=[threshold] * 3)

    points = [[row for row in image if row[3] > threshold] for image in points]
    distances = [
        distance
        for gsd, *sets in zip(gsds, objects, points, strict=True)
        for label in (0, 1)
        for distance in reference(*([gsd * np.array(r[:2]) for r in rows if r[2] == label] for rows in sets), 6)
    ]
    true, detected = sum(map(len, objects)), sum(map(len, points))
    expected = {
        "P": 100 * len(distances) / max(detected, 1),
        "R": 100 * len(distances) / true,
        "F1": 200 * len(distances) / (true + detected),
        "RMSE": math.sqrt(np.mean(np.square(distances))) if distances else math.nan,
    }
    assert scores.summary == pytest.approx(expected, nan_ok=True)
    assert scores.fitness == scores.summary["F1"]


def test_the_best_detection_gives_way_so_that_both_are_paired():
    split = make_points([[(10, 10, 0), (20, 10, 0)]], gsd=0.6)
    scores = score(split, make_point_detections([[(10, 10, 0, 0.9), (4, 10, 0, 0.8)]]), radius=6, thresholds=ALL)
    assert scores.summary == pytest.approx({"P": 100, "R": 100, "F1": 100, "RMSE": math.sqrt((6**2 + 3.6**2) / 2)})


@pytest.mark.parametrize(
    ("spacing", "gsd", "radius"), [(12, 0.6, "6 m"), (40, 0.1, "2 m"), (500, 0.02, "0.6 m"), (40, None, "20 px")]
)
def test_the_default_radius_follows_the_spacing(spacing, gsd, radius):
    split = make_points([[(spacing * n, 0, 0) for n in range(5)]], gsd, shape=(10, 3000))
    assert str(score(split, make_point_detections([[]])).radius) == radius


def test_a_radius_without_a_gsd_is_said_to_be_in_pixels():
    split = make_points([[(10, 10, 0)], []], gsd=[0.5, np.nan])
    scores = score(split, make_point_detections([[(17, 10, 0, 1)], []]), radius=6)
    assert "the radius is 6 px" in scores.notes[0]
    assert json.loads(json.dumps(scores.to_json(), allow_nan=False))["RMSE"] is None


def test_boxes_are_scored_by_their_centres_outside_ignored_regions():
    split = make_split([[(0, 0, 40, 40, 0), (100, 0, 50, 50, NO_CLASS, Kind.REGION)]])
    detections = make_detections([[(22, 23, 2, 2, 0, 0.9), (120, 20, 4, 4, 0, 0.9)]])
    assert score(split, detections, "points").summary == {"P": 100, "R": 100, "F1": 100, "RMSE": 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"protocol": "coco"}, "labels are points"), ({"radius": 0}, "above 0"), ({"radius": math.nan}, "above 0")],
)
def test_settings_that_cannot_apply_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        score(make_points([[(1, 1, 0)]]), make_point_detections([[]]), **options)
    with pytest.raises(UserError, match="has no radius"):
        score(make_split([[(1, 1, 5, 5, 0)]]), make_detections([[]]), radius=3)


def test_a_radius_that_reaches_everything_is_refused():
    rows = [(n % 50, n // 50, 0) for n in range(1500)]
    with pytest.raises(UserError, match="smaller --radius"):
        score(make_points([rows]), make_point_detections([[(*row, 1) for row in rows]]), radius=100)


def test_the_report_sorts_and_draws_points(tmp_path):
    split = make_points([[(20, 20, 0), (80, 20, 0), (140, 20, 1)]], gsd=0.5)
    detections = make_point_detections([[(21, 20, 0, 0.9), (140, 22, 0, 0.9), (20, 150, 0, 0.9), (80, 20, 0, 0.1)]])
    scores = score(split, detections, radius=4, thresholds=(0.5,) * 3)
    confusion = find_mistakes(split, detections, scores).confusion()
    assert confusion == {(0, 0): 1, (1, 0): 1, (NO_CLASS, 0): 1, (0, NO_CLASS): 1}
    history = [{"epoch": 1, **scores.summary}]
    page = write_report(
        tmp_path / "report.html", title="t", split=split, detections=detections, scores=scores, history=history
    ).read_text()
    assert '<rect x="76.0" y="16.0" width="8.0" height="8.0" rx="8.0">' in page
    assert "within 4 m" in page and "IoU" not in page and "Validation" in page
