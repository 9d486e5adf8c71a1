import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from helpers.oriented_cases import (
    dota_ap,
    oriented_detections,
    outlined_split,
    random_quadrilaterals,
    turned,
    write_task1,
)
from helpers.scoring_cases import CLASSES, make_detections, make_split
from sora_det.cli.main import main
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind
from sora_det.evaluation import task1
from sora_det.evaluation.mistakes import find_mistakes
from sora_det.evaluation.protocols import default_protocol, detection_cap, score
from sora_det.evaluation.record import write_record
from sora_det.evaluation.results import read_results, write_results
from sora_det.evaluation.runs import read_runs
from sora_det.evaluation.thresholds import choose_thresholds, counts_at
from sora_det.geometry.detections import rescale

SHIP = (100, 100, 90, 12, 45)
CROSSING = (100, 100, 90, 12, -45)  # with the same bounds
ROW = "0000 0.9 " + " ".join(map(str, turned(*SHIP).ravel()))


def one_ship(**fields):
    return outlined_split([[(turned(*SHIP), 0, Kind.OBJECT)]], **fields)


def test_equals_the_devkit_on_real_results(real_data, capsys):
    folder = real_data / "scoring/dota"
    main(["score", str(folder / "labelTxt"), *map(str, (folder / "results").iterdir()), "--json"])
    scores, expected = json.loads(capsys.readouterr().out), json.loads((folder / "expected.json").read_text())
    assert scores["protocol"] == "dota"
    assert scores["AP50"] == pytest.approx(expected["AP50"], abs=1e-4)
    assert {name: row["AP50"] for name, row in scores["per_class"].items()} == pytest.approx(
        expected["per_class"], abs=1e-4
    )
    assert 0 < scores["AP75"] < scores["AP"] < scores["AP50"]


@pytest.mark.parametrize("seed", range(6))
def test_equals_plain_loops_on_any_quadrilaterals(tmp_path, seed):
    objects, results = random_quadrilaterals(seed)
    split = outlined_split(objects)
    scores = score(split, read_results(write_task1(tmp_path, results), split))
    for label in (0, 1):
        aps = [dota_ap(objects, results, label, threshold / 100) for threshold in range(50, 100, 5)]
        row = scores.per_class[CLASSES[label]]
        assert (row["AP50"], row["AP75"], row["AP"]) == pytest.approx((aps[0], aps[5], np.mean(aps)))


def test_a_wedge_is_matched_though_its_centre_lies_outside_the_object(tmp_path):
    split = outlined_split([[([(0, 0), (40, 2), (40, 8), (0, 10)], 0, Kind.OBJECT)]])
    (tmp_path / "Task1_car.txt").write_text("0000 0.9 0 0 100 5 100 5 0 10")
    assert score(split, read_results(tmp_path, split)).summary["AP50"] == 100


def test_an_overlap_of_exactly_a_half_is_no_match():
    split = outlined_split([[(turned(50, 50, 40, 10, 30), 0, Kind.OBJECT)]])
    for length, expected in ((20, 0), (20.01, 100)):
        found = [oriented_detections([(50, 50, length, 10, 30, 0, 0.9)])]
        scores = score(split, found)
        assert scores.summary["AP50"] == expected
        assert len(find_mistakes(split, found, replace(scores, confidence=0)).correct) == expected / 100


def test_a_recall_of_three_tenths_misses_the_devkits_fourth_step():
    places = [(20 * n + 10, 50, 16, 6, 20) for n in range(10)]
    split = outlined_split([[(turned(*place), 0, Kind.OBJECT) for place in places]])
    found = oriented_detections([(*place, 0, 0.9) for place in places[:3]])
    assert score(split, [found]).summary["AP50"] == pytest.approx(300 / 11)


def test_other_outlines_are_scored_as_their_least_rectangles():
    corners = turned(*SHIP)
    hexagon = [*corners[:2], (corners[1] + corners[2]) / 2, *corners[2:], (100, 100)]
    split = outlined_split([[(hexagon, 0, Kind.OBJECT)]])
    assert score(split, [oriented_detections([(*SHIP, 0, 0.9)])]).summary["AP"] == 100


@pytest.mark.parametrize("order", [[0, 1, 3, 2], [0, 2, 1, 3], [3, 2, 1, 0]])
def test_corners_may_come_in_any_order(tmp_path, order):
    split = outlined_split([[(turned(*SHIP)[order], 0, Kind.OBJECT)]])
    write_task1(tmp_path, [[(turned(*SHIP)[order][::-1], 0, 0.9)]])
    assert score(split, read_results(tmp_path, split)).summary["AP"] == 100


def test_sizes_go_by_the_polygon_and_not_its_bounds():
    split = outlined_split([[(turned(100, 100, 90, 10, 45), 0, Kind.OBJECT)]])
    sizes = score(split, [oriented_detections([(100, 100, 90, 10, 45, 0, 0.9)])]).per_size
    assert [row["objects"] for row in sizes.values()] == [1, 0, 0]


def test_a_crossing_box_is_wrong_everywhere_but_under_upright_protocols():
    split, found = one_ship(), [oriented_detections([(*CROSSING, 0, 0.9), (*SHIP, 0, 0.3)])]
    scores = score(split, found)
    assert (scores.protocol, scores.summary["AP50"], scores.notes) == ("dota", 50, ())
    assert counts_at(split, found, [0.5] * 3).summary["P"] == 0
    assert choose_thresholds(split, found)[0] < 0.3
    mistakes = find_mistakes(split, found, replace(scores, confidence=0))
    assert (mistakes.correct.scores.tolist(), mistakes.false_alarms.scores.tolist()) == ([0.3], [0.9])
    upright = score(split, found, "coco")
    assert upright.summary["AP"] == pytest.approx(100)
    assert "upright bounds" in upright.notes[0]


def test_upright_labels_or_detections_are_never_mismatched_silently():
    bounds = (64, 64, 72, 72)
    upright_labels, found = make_split([[(*bounds, 0)]]), [oriented_detections([(*SHIP, 0, 0.9)])]
    scores = score(upright_labels, found)
    assert (scores.protocol, scores.summary["AP50"]) == ("coco", pytest.approx(100))
    assert "bounds" in scores.notes[0]
    assert counts_at(upright_labels, found, [0.5] * 3).summary["P"] == 100
    assert "labels are upright" in score(upright_labels, found, "dota").notes[0]
    assert "detections are upright" in score(one_ship(), make_detections([[(*bounds, 0, 0.9)]]), "dota").notes[0]


def test_a_submission_without_labels_has_room_for_a_whole_scene():
    split = make_split([[]], format="dota", shape=(4000, 4000), labelled=False)
    assert default_protocol(split, "oriented") == "dota"
    assert detection_cap(split, "dota") >= 10_000


def test_tables_say_when_a_protocol_scored_only_the_bounds(tmp_path):
    split, found = one_ship(), [oriented_detections([(*SHIP, 0, 0.9)])]
    write_record(tmp_path, "run", split, found, score(split, found))
    assert [read_runs([tmp_path], protocol)[0].options for protocol in (None, "ultralytics")] == [
        "",
        "bounds of oriented boxes",
    ]


def test_written_results_come_back_in_both_formats(tmp_path):
    classes = ("small vehicle", "a/b", "a b", "none")
    images = [[(turned(*SHIP), 0, Kind.OBJECT)]] * 2
    split = outlined_split(images, classes, image_ids=["a [1], b", "7"], paths=["a [1], b.png", "7.png"])
    rows = [(*SHIP, 0, 0.9), (30, 40, 20, 5, -70, 1, 0.8), (0, 0, 9, 3, 10, 2, 0.7)]
    found = [
        oriented_detections([*rows, (np.nan, 0, 9, 3, 10, 2, 0.7)], classes),
        oriented_detections(rows[:1], classes),
    ]
    predictions, submission = write_results(split, found, tmp_path)
    assert zipfile.ZipFile(submission).namelist() == [
        f"Task1_{word}.txt" for word in ("small-vehicle", "a%2Fb", "a%20b", "none")
    ]
    record = json.loads(predictions.read_text())[0]
    assert record["bbox"] == pytest.approx([63.938, 63.938, 72.125, 72.125])
    assert sorted(record["polygon"]) == pytest.approx(sorted(turned(*SHIP).ravel()), abs=1e-3)
    for path in (predictions, submission):
        for read, written in zip(read_results(path, split), (found[0][:3], found[1]), strict=True):
            read = read[np.argsort(-read.scores)]
            assert (read.geometry, read.names) == ("oriented", written.names)
            assert read.boxes == pytest.approx(written.boxes, abs=2e-3)


def test_results_that_are_moved_forget_their_quadrilaterals(tmp_path):
    (tmp_path / "Task1_car.txt").write_text(ROW)
    [found] = read_results(tmp_path, one_ship())
    assert rescale(found, (200, 200), (400, 400))[:1].polygons.mean() == pytest.approx(200)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{ROW}\r\n\r\n{ROW} \r\n",
        f"{ROW},\r{ROW}\r",
        f"  {ROW}\n{ROW}".replace(" ", "\t"),
        f"{ROW}\n{ROW}".replace("0000 ", "0000.jpg "),
    ],
)
@pytest.mark.parametrize("block", [7, 1 << 21])
def test_task1_files_as_people_save_them(tmp_path, monkeypatch, text, block):
    monkeypatch.setattr(task1, "_BLOCK", block)
    (tmp_path / "task1_CAR.TXT").write_bytes(text.encode())
    (tmp_path / "._Task1_car.txt").write_bytes(b"\0\xff")
    [found] = read_results(tmp_path, one_ship())
    assert found.names == ["car", "car"]
    assert found.polygons[1] == pytest.approx(turned(*SHIP))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ROW}\n\n{ROW}\n0000 0.9 1 2 3 4\n{ROW}".encode(), "Task1_car.txt, line 4: .* should be"),
        (ROW[5:].encode(), "line 1: .* should be"),
        (ROW.replace("0.9", "nan").encode(), "line 1: .* should be"),
        (ROW.replace(".", ",").encode(), "line 1: .* should be"),
        (ROW.encode("utf-16"), "not UTF-8"),
        (b"0" * (task1.MAX_LINE_BYTES + 1), "has a line of over"),
        (ROW.replace("0000", "P1__1__0___0", 1).encode(), "for no image of the split"),
        (b"0000 0.9 .1 .1 .2 .1 .2 .2 .1 .2\n" * 2, "within one pixel"),
    ],
    ids=range(8),
)
def test_faulty_task1_files_are_refused(tmp_path, text, message):
    (tmp_path / "Task1_car.txt").write_bytes(text)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("results/Task1_car.txt", text)
    for path in (tmp_path, tmp_path / "all.zip"):
        with pytest.raises(UserError, match=message):
            read_results(path, one_ship())


def test_two_files_for_a_class_are_refused_and_a_missing_one_is_reported(tmp_path, caplog):
    (tmp_path / "Task1_bus.txt").write_text(ROW)
    read_results(tmp_path, one_ship())
    assert "car: no Task1 file" in caplog.text
    read_results(write_task1(tmp_path / "older", []), one_ship())
    assert "files are empty" in caplog.text
    with pytest.raises(UserError, match="for one class"):
        read_results(tmp_path, one_ship())


def test_coco_polygons_may_be_pairs_and_need_no_bbox(tmp_path):
    def read(*shapes):
        records = [{"file_name": "0000.jpg", "category_name": " car ", "score": 0.9, **shape} for shape in shapes]
        (tmp_path / "results.json").write_text(json.dumps(records))
        return read_results(tmp_path / "results.json", one_ship())[0]

    found = read({"polygon": turned(*SHIP).tolist()}, {"bbox": [10, 20, 30, 8]})
    assert found.boxes == pytest.approx(np.array([[100, 100, 90, 12, np.pi / 4], [25, 24, 30, 8, 0]]))
    assert found.names == ["car", "car"]
    with pytest.raises(UserError, match="four corners"):
        read({"polygon": [1, 2, 3, 4, 5, 6]})
    with pytest.raises(UserError, match="neither `bbox` nor `polygon`"):
        read({})
