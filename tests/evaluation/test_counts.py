from dataclasses import replace

import numpy as np
import pytest

from helpers.scoring_cases import make_detections, make_split
from sora_det.datasets.annotations import NO_CLASS, Kind
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.intervals import COVERAGE, count_calibration, count_interval, fit_calibration
from sora_det.evaluation.names import PROTOCOLS
from sora_det.evaluation.outcomes import match
from sora_det.evaluation.protocols import score
from sora_det.evaluation.results import read_results
from sora_det.evaluation.thresholds import DEFAULT_THRESHOLD, choose_thresholds, count_tables, counts_at


def scene(*classes):
    """One image. A class is the scores of its objects' detections (0 for none), and those of its false alarms."""
    objects, detections = [], []
    for label, (right, wrong) in enumerate(classes):
        objects += [(20 * n, 40 * label, 10, 10, label) for n in range(len(right))]
        detections += [(20 * n, 40 * label, 10, 10, label, value) for n, value in enumerate(right) if value]
        detections += [(20 * n, 40 * label + 20, 10, 10, label, value) for n, value in enumerate(wrong)]
    return make_split([objects]), make_detections([detections])


def test_counts_by_hand():
    cars = [(0, 0, 10, 10, 0), (20, 0, 10, 10, 0), (40, 0, 10, 10, 0)]
    split = make_split([[*cars, (100, 100, 50, 50, NO_CLASS, Kind.REGION)], [(0, 0, 50, 50, 0, Kind.CROWD)]])
    detections = make_detections(
        [
            [(0, 0, 10, 10, 1, 0.9), (20, 0, 10, 10, 1, 0.5), (110, 110, 10, 10, 1, 0.9)],
            [(5, 5, 10, 10, 1, 0.9), (90, 0, 10, 10, 1, 0.6), (90, 50, 10, 10, 0, 0.3)],
        ],
        classes=("Bus", "CAR"),
    )
    counts = counts_at(split, detections, (0.2, 0.5))
    assert counts.per_class["car"] == pytest.approx(
        {"objects": 3, "detected": 2, "P": 50, "R": 100 / 3, "F1": 40}
        | {"count_error": -100 / 3, "MAE": 1.5, "threshold": 0.5}
    )
    assert (counts.per_class["bus"]["detected"], counts.per_class["boat"]["threshold"]) == (1, None)
    assert (counts.summary["count_error"], counts.summary["MAE"]) == (0, 2)


def test_a_class_that_an_image_was_not_labelled_for_is_no_false_alarm():
    split, detections = scene(([0.9], []), ([], [0.9]))
    split = replace(split, known=np.array([[True, False, True]]))
    assert counts_at(split, detections, (0, 0, 0)).summary["P"] == 100


def test_thresholds_count_unseen_images_rightly():
    rng = np.random.default_rng(0)
    chosen_on, unseen = (
        scene((rng.beta(5, 2, 1500), rng.beta(1, 3, 3000)), (rng.beta(2, 8, 1500), rng.beta(1, 20, 3000))) for _ in "ab"
    )
    fixed, chosen = (counts_at(*unseen, each).per_class for each in ((0.25,) * 3, choose_thresholds(*chosen_on)))
    for name in ("car", "bus"):
        assert abs(chosen[name]["count_error"]) < 8 < 50 < abs(fixed[name]["count_error"])


def test_a_threshold_lies_midway_in_a_gap_and_false_alarms_do_not_fill_up_a_count():
    assert choose_thresholds(*scene(([0.8] * 30, [0.2] * 30)))[0] == pytest.approx(0.5, abs=0.01)
    assert choose_thresholds(*scene(([0.8] * 20 + [0] * 10, [0.2] * 10)))[0] > 0.2


def test_a_class_with_few_objects_stays_near_the_common_threshold():
    rng = np.random.default_rng(0)
    common = rng.beta(5, 2, 500), rng.beta(1, 3, 1000)
    chosen = np.array([choose_thresholds(*scene(common, (rng.beta(5, 2, 2), rng.beta(1, 3, 4)))) for _ in range(20)])
    assert np.abs(chosen[:, 1:] - chosen[:, :1]).max() < 0.08


@pytest.mark.parametrize("classes", [[([0, 0], [0.9, 0.1])], [([0], [])], [([], [0.5])]])
def test_without_a_true_positive_the_default_stands(classes):
    assert choose_thresholds(*scene(*classes)) == (DEFAULT_THRESHOLD,) * 3


def simulate(rng, images, mean, recall, scene_spread):
    """Objects, detections and true positives of each image, whose recall and false alarms vary with the scene."""
    objects = rng.poisson(mean * rng.gamma(2, 0.5, images))
    odds = recall / (1 - recall) * rng.lognormal(0, scene_spread, images)
    hits = rng.binomial(objects, odds / (1 + odds))
    return (
        objects,
        hits + rng.poisson((1 - recall) * (objects + mean) / 2 * rng.lognormal(0, scene_spread, images)),
        hits,
    )


def coverage(calibration, objects, detected):
    intervals = np.array([count_interval(int(count), calibration) for count in detected])
    return np.mean((intervals[:, 0] <= objects) & (objects <= intervals[:, 1]))


@pytest.mark.parametrize("images", [3, 100])
@pytest.mark.parametrize(("mean", "recall", "spread"), [(15, 0.7, 0), (15, 0.95, 0.5), (200, 0.7, 0.5), (60, 0.4, 0.8)])
def test_intervals_cover_new_images_larger_ones_and_sums(images, mean, recall, spread):
    rng, shares = np.random.default_rng(0), []
    for _ in range(30):
        if calibration := fit_calibration(*simulate(rng, images, mean, recall, spread)):
            alike, larger = (simulate(rng, 100, mean * times, recall, spread)[:2] for times in (1, 20))
            sums = [each.reshape(-1, 20).sum(axis=1) for each in alike]
            shares.append([coverage(calibration, *each) for each in (alike, larger, sums)])
    assert (np.mean(shares, axis=0) >= COVERAGE - 0.03).all(), np.mean(shares, axis=0)


def test_a_good_detector_gets_a_narrow_interval_and_a_few_objects_give_none():
    low, high = count_interval(1000, fit_calibration(*simulate(np.random.default_rng(0), 100, 100, 0.95, 0)))
    assert 950 < low < 1000 < high < 1050
    calibration = count_calibration(*scene(([0.9] * 20, []), ([0.9] * 3, [])), (0.5,) * 3)
    assert calibration[1:] == (None, None) and count_interval(7, calibration[1]) is None
    assert {type(each) for each in calibration[0]} == {float}  # as the weights store them
    low, high = count_interval(1000, calibration[0])
    assert low < 950 < 1050 < high  # twenty objects without a mistake do not prove that there are none


def test_intervals_cover_other_flights_of_real_data(real_data):
    split = open_dataset(real_data / "VisDrone").split("val")
    detections = read_results(real_data / "scoring/visdrone/results", split)
    flights = np.unique([str(each).split("_")[0] for each in split.image_ids], return_inverse=True)[1]
    halves = [
        (split.subset(flights % 2 == n), [detections[i] for i in np.flatnonzero(flights % 2 == n)]) for n in (0, 1)
    ]
    for seen, unseen in (halves, halves[::-1]):
        thresholds = choose_thresholds(*seen)
        calibrations, outcomes = count_calibration(*seen, thresholds), match(*unseen)
        objects, detected, _ = count_tables(unseen[0], outcomes, thresholds)
        shares = [
            coverage(calibrations[place], objects[label], detected[label])
            for label, place in enumerate(outcomes.places)
            if calibrations[place]
        ]
        assert len(shares) >= 5 and np.mean(shares) >= COVERAGE


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ground_that_was_not_labelled_gives_no_false_alarm(protocol):
    split = make_split([[(0, 0, 10, 10, 0), (100, 0, 140, 200, NO_CLASS, Kind.REGION)]], format="gis")
    detections = make_detections([[(97, 20, 10, 10, 0, 0.9), (0, 0, 10, 10, 0, 0.8)]])
    assert score(split, detections, protocol).fitness > 99
    assert counts_at(split, detections, (0, 0, 0)).summary["detected"] == 1
