from dataclasses import replace

import numpy as np
import pytest

from helpers.scoring_cases import CLASSES, make_detections, make_split, random_case
from sora_det.datasets.annotations import NO_CLASS, Kind
from sora_det.evaluation.mistakes import find_mistakes
from sora_det.evaluation.protocols import score
from sora_det.evaluation.rules import RULES


def confusion_matrix(*arguments):
    counts, labels = find_mistakes(*arguments).confusion(), (0, 1, 2, NO_CLASS)
    return np.array([[counts[true, taken] for taken in labels] for true in labels])


@pytest.mark.parametrize("protocol", RULES)
@pytest.mark.parametrize("seed", range(10))
def test_every_box_is_counted_once(protocol, seed):
    ground_truth, found = random_case(seed)
    split, detections = make_split(ground_truth), make_detections(found)
    scores = replace(score(split, detections, protocol), confidence=0.3)
    matrix = confusion_matrix(split, detections, scores)
    assert matrix.sum(axis=1)[:3].tolist() == np.bincount(split.labels, minlength=3).tolist()
    confident = [row[4] for rows in found for row in rows if row[5] >= 0.3]
    assert matrix.sum(axis=0)[:3].tolist() == np.bincount(confident, minlength=3).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_the_diagonal_is_the_recall_of_the_scores(seed):
    ground_truth, found = random_case(seed, [Kind.DIFFICULT])
    split, detections = make_split(ground_truth), make_detections(found)
    scores = replace(score(split, detections, "coco"), confidence=0)
    matrix = confusion_matrix(split, detections, scores)
    for name, curve in scores.curves.items():
        label = CLASSES.index(name)
        reached = max(np.count_nonzero(curve) - 1, 0) / 100
        assert matrix[label, label] / matrix[label].sum() == pytest.approx(reached, abs=0.0101)


def test_what_the_protocol_excuses_is_no_mistake():
    split = make_split([[(0, 0, 9, 9, 0), (50, 50, 60, 60, NO_CLASS, Kind.REGION), (0, 99, 40, 40, 0, Kind.FLAGGED)]])
    found = make_detections([[(0, 0, 9, 9, 0, 0.5), (60, 60, 9, 9, 0, 0.9), (5, 105, 9, 9, 0, 0.9)]])
    counts = [find_mistakes(split, found, score(split, found, name)).per_image(1)[0] for name in ("visdrone", "coco")]
    assert counts == [0, 2]
