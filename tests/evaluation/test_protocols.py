import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from helpers import scoring_references as references
from helpers.scoring_cases import CLASSES, make_detections, make_split, random_case
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import NO_CLASS, Kind
from sora_det.evaluation.protocols import default_protocol, detection_cap, score
from sora_det.evaluation.rules import RULES
from sora_det.geometry.detections import Detections

SEEDS = range(60)
every_protocol = pytest.mark.parametrize("protocol", RULES)


def grid(count, label=0, columns=200):
    return [(20 * (n % columns), 20 * (n // columns), 12, 12, label) for n in range(count)]


def exactly(ground_truth):
    return make_detections([[(*row[:5], 0.9) for row in rows] for rows in ground_truth])


def percent(values):
    values = values[values > -1]
    return pytest.approx(100 * values.mean(), abs=1e-9) if values.size else None


@pytest.mark.parametrize("seed", SEEDS)
def test_coco_equals_pycocotools(seed):
    ground_truth, found = random_case(seed, [Kind.CROWD])
    rng = np.random.default_rng(seed)
    cap, ids, split = [3, 100][seed % 2], rng.permutation(len(ground_truth)).tolist(), make_split(ground_truth)
    split = replace(split, image_ids=ids, areas=split.areas * rng.choice([1, 1, 0.6], len(split.areas)))
    scores = score(split, make_detections(found), "coco", cap)
    expected = references.pycocotools_eval(ground_truth, found, cap, ids, split.areas)
    precision, recall = expected["precision"][..., -1], expected["recall"][:, :, 0]
    for area, row in enumerate([scores.summary, *scores.per_size.values()]):
        assert [row["AP"], row["AP50"], row["AP75"]] == [percent(precision[t, ..., area]) for t in (np.s_[:], 0, 5)]
    for index, limit in enumerate(sorted({1, min(10, cap), cap})):
        assert scores.summary[f"AR{limit}"] == percent(recall[..., index])
    for label, name in enumerate(CLASSES):
        assert scores.per_class[name]["AP"] == percent(precision[:, :, label, 0])
        assert scores.curves.get(name, -np.ones(101)) == pytest.approx(precision[0, :, label, 0])


@pytest.mark.parametrize("seed", SEEDS)
def test_visdrone_equals_the_plain_loop(seed):
    ground_truth, found = random_case(seed, [Kind.REGION, Kind.FLAGGED])
    cap, shape = [12, 500][seed % 2], [(200, 240), (60, 40), (9, 11)][seed % 3]
    found[0].insert(0, (1, 1, 5, 5, 3, 0.1))  # a class that is not scored still uses up a place
    scores = score(make_split(ground_truth, shape=shape), make_detections(found, (*CLASSES, "others")), "visdrone", cap)
    assert scores.summary == pytest.approx(references.visdrone(ground_truth, found, shape, cap), abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_voc_equals_the_plain_loop(seed):
    ground_truth, found = random_case(seed, [Kind.DIFFICULT])
    scores = score(make_split(ground_truth), make_detections(found), "voc")
    assert scores.summary == pytest.approx(references.voc(ground_truth, found), abs=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_ultralytics_equals_the_plain_loop(seed):
    ground_truth, found = random_case(seed, [Kind.REGION, Kind.FLAGGED, Kind.CROWD], tied_scores=seed % 3 == 0)
    cap = [12, 300][seed % 2]
    scores = score(make_split(ground_truth), make_detections(found), "ultralytics", cap)
    assert scores.summary == pytest.approx(references.ultralytics(ground_truth, found, cap), abs=1e-9)


@pytest.mark.parametrize(("protocol", "ap"), [("ultralytics", 75), ("coco", 50.495), ("visdrone", 50), ("voc", 50)])
def test_one_of_two_objects_found(protocol, ap):
    summary = score(make_split([grid(2)]), exactly([grid(1)]), protocol).summary
    assert [summary["AP"], summary["AP50"]] == pytest.approx([ap, ap], abs=1e-3)


@every_protocol
def test_a_crowd_found_exactly_is_perfect(protocol):
    scores = score(make_split([grid(400)]), exactly([grid(400)]), protocol, 500)
    assert scores.summary["AP"] == pytest.approx(99.5 if protocol == "ultralytics" else 100)
    assert not scores.notes


@every_protocol
def test_no_detections_score_zero(protocol):
    scores = score(make_split([grid(3), []]), [Detections.empty(CLASSES)] * 2, protocol)
    assert set(scores.summary.values()) == {0}
    assert scores.per_class["bus"]["AP"] is None


@every_protocol
def test_sizes_are_scored_apart(protocol):
    ground_truth = [[(0, 0, 10, 10, 0), (20, 0, 10, 10, 0), (0, 50, 50, 50, 0)]]
    found = [[(100, 100, 9, 9, 0, 0.9), (0, 50, 50, 50, 0, 0.8)]]
    sizes = score(make_split(ground_truth), make_detections(found), protocol).per_size
    assert {name: (row["objects"], row["AP"]) for name, row in sizes.items()} == {
        "small": (2, 0),
        "medium": (1, pytest.approx(100, abs=0.51)),
        "large": (0, None),
    }


@pytest.mark.parametrize(("protocol", "ap"), [("visdrone", 100), ("coco", 50), ("voc", 50)])
def test_only_visdrone_excuses_detections_in_ignored_regions(protocol, ap):
    split = make_split([[(0, 0, 10, 10, 0), (50, 50, 80, 80, NO_CLASS, Kind.REGION)]], format="visdrone")
    found = make_detections([[(60, 60, 10, 10, 0, 0.9), (0, 0, 10, 10, 0, 0.8)]])
    assert score(split, found, protocol).summary["AP"] == pytest.approx(ap)


def test_visdrone_breaks_ties_by_file_name():
    ground_truth, found = [grid(1), []], exactly([grid(1), grid(1)])
    assert score(make_split(ground_truth, paths=["a.jpg", "b.jpg"]), found, "visdrone").summary["AP"] == pytest.approx(
        100
    )
    assert score(make_split(ground_truth, paths=["b.jpg", "a.jpg"]), found, "visdrone").summary["AP"] == pytest.approx(
        50
    )


def test_classes_are_matched_by_name(caplog):
    ground_truth, found = random_case(1)
    moved = [[(*row[:4], 3 - row[4], row[5]) for row in rows] + [(0, 0, 9, 9, 0, 1)] for rows in found]
    scores = score(make_split(ground_truth), make_detections(moved, ("kite", "BOAT", "Bus", "car")))
    assert scores.to_json() == score(make_split(ground_truth), make_detections(found)).to_json()
    assert f"'kite' ({len(ground_truth)})" in caplog.text


def test_no_class_in_common_lists_both():
    with pytest.raises(UserError, match=r"kite.*car, bus, boat"):
        score(make_split([grid(1)]), [Detections.empty(("kite",))])


@pytest.mark.parametrize(
    ("split", "protocol", "message"),
    [
        (make_split([[]], labelled=False), None, "no labels"),
        (make_split([[]]), None, "no objects"),
        (make_split([grid(1)]), "kitti", "visdrone, coco"),
    ],
)
def test_what_cannot_be_scored_is_refused(split, protocol, message):
    with pytest.raises(UserError, match=message):
        score(split, exactly([grid(1)]), protocol)


@every_protocol
def test_detections_that_are_not_numbers_are_left_out(protocol):
    split, good = make_split([grid(2)]), (0, 0, 12, 12, 0, 0.5)
    broken = make_detections([[(np.nan, 0, 12, 12, 0, 0.9), (20, 0, 12, 12, 0, np.nan), good]])
    assert score(split, broken, protocol).summary == score(split, make_detections([[good]]), protocol).summary


@pytest.mark.parametrize(
    ("format", "objects", "protocol", "kept", "coco_cap"),
    [
        ("visdrone", 900, "visdrone", 500, 500),
        ("seadronessee", 150, "coco", 100, 100),
        ("dior", 600, "voc", 1000, 1000),
        ("voc", 5, "voc", 300, 100),
        ("coco", 100, "coco", 100, 100),
        ("yolo", 101, "coco", 300, 300),
        ("coco", 2001, "coco", 3000, 3000),
    ],
)
def test_defaults(format, objects, protocol, kept, coco_cap):
    split = make_split([grid(objects)], format=format)
    assert (default_protocol(split), detection_cap(split), detection_cap(split, "coco")) == (protocol, kept, coco_cap)


def test_images_over_the_cap_are_reported(caplog):
    ground_truth = [grid(150), grid(3)]
    scores = score(make_split(ground_truth, format="seadronessee"), exactly(ground_truth))
    assert scores.summary["AR100"] == pytest.approx(100 * 103 / 153)
    assert "1 image holds more objects of one class than the cap of 100" in caplog.text


def test_table_and_json_name_the_protocol_and_cap():
    scores = score(make_split([grid(2)], format="visdrone"), exactly([grid(1)]))
    heading, _, _, total, *_ = scores.table().splitlines()
    assert "visdrone" in heading and "500" in heading
    assert total.split() == ["all", "2", *["50.00"] * 7]
    loaded = json.loads(json.dumps(scores.to_json(), allow_nan=False))
    assert (loaded["protocol"], loaded["max_detections"], loaded["AR500"]) == ("visdrone", 500, 50)


@every_protocol
def test_memory_follows_the_boxes_in_one_huge_image(protocol):
    ground_truth = [grid(30_000)]
    split, found = make_split(ground_truth, shape=(4000, 4000)), exactly(ground_truth)
    tracemalloc.start()
    scores = score(split, found, protocol, 30_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.summary["AP"] > 99
    assert peak < 60e6  # a matrix of all overlaps would take 7 GB


def test_piles_of_boxes_are_refused():
    ground_truth = [grid(1) * 5000]
    with pytest.raises(UserError, match="on top of each other"):
        score(make_split(ground_truth), exactly(ground_truth))


def test_a_long_chain_of_overlapping_boxes():
    """Each detection prefers the object that the one before it takes, so none can be settled ahead of its turn."""
    ground_truth = [[(2 * n, 0, 12, 12, 0, Kind.OBJECT) for n in range(120)] + [(99, 0, 20, 12, 0, Kind.FLAGGED)]]
    found = [[(1.5 * n, 0, 12, 12, 0, 1 - n / 200) for n in range(160)]]
    scores = score(make_split(ground_truth), make_detections(found), "visdrone")
    assert scores.summary == pytest.approx(references.visdrone(ground_truth, found, (200, 240)), abs=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_hundreds_of_ignored_regions(seed):
    rng, shape = np.random.default_rng(seed), (1500, 200)
    boxes = np.hstack([rng.integers(0, shape[::-1], (800, 2)), rng.integers(1, 40, (800, 2))]).tolist()
    ground_truth = [
        [(*box, 0, Kind.OBJECT) if n < 200 else (*box, NO_CLASS, Kind.REGION) for n, box in enumerate(boxes)]
    ]
    found = [[(*box, 0, rng.random()) for box in boxes[:50]]]
    scores = score(make_split(ground_truth, shape=shape), make_detections(found), "visdrone")
    assert scores.summary == pytest.approx(references.visdrone(ground_truth, found, shape), abs=1e-9)
