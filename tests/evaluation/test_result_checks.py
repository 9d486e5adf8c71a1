"""Exact boxes, in files that number or write them in another way than the data does."""

import json

import pytest

from helpers.scoring_cases import make_split
from sora_det.common.errors import UserError
from sora_det.evaluation.protocols import score
from sora_det.evaluation.results import read_results

ROWS = [[(20 + 35 * n, 15 + 30 * n, 30, 10, n % 2)] for n in range(5)]
SHUFFLED = [3, 1, 2, 5, 4]


@pytest.fixture
def ap(tmp_path):
    def ap(stems=SHUFFLED, image_id=lambda n: n + 1, bbox=lambda *box: box, first_class=1, rows=ROWS):
        split = make_split(rows, paths=[f"{stem}.jpg" for stem in stems])
        results = [
            {"image_id": image_id(n), "category_id": label + first_class, "bbox": bbox(*box), "score": 0.9}
            for n, [(*box, label)] in enumerate(rows)
            if image_id(n) in range(1, 6)
        ]
        (tmp_path / "results.json").write_text(json.dumps(results))
        return score(split, read_results(tmp_path / "results.json", split)).summary["AP"]

    return ap


def test_the_boxes_decide_between_ids_and_stems(ap, caplog):
    assert ap() == pytest.approx(100) and not caplog.text
    assert ap(image_id=SHUFFLED.__getitem__) == pytest.approx(100) and "read as stems" in caplog.text
    assert ap(rows=ROWS[:1] * 5) == pytest.approx(100) and "the boxes do not tell" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stems": "abcde", "image_id": lambda n: n}, "numbers the images in its own way"),
        ({"stems": "edbca", "image_id": [5, 4, 2, 3, 1].__getitem__}, "numbers the images in its own way"),
        ({"first_class": 2}, "means 'bus' in the data lie on 'car'"),
        ({"bbox": lambda x, y, w, h: (x, y, x + w, y + h)}, "two corners"),
        ({"bbox": lambda x, y, w, h: (x + w / 2, y + h / 2, w, h)}, "its centre"),
    ],
)
def test_a_file_that_fits_only_when_read_otherwise_is_refused(ap, change, message):
    with pytest.raises(UserError, match=message):
        ap(**change)


def test_results_that_fit_nothing_are_scored_with_a_hint(ap, caplog):
    assert ap(stems="abcde", bbox=lambda *box: [each / 3 for each in box]) == 0
    assert "not in pixels of the original images" in caplog.text
