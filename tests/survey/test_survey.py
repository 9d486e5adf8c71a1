"""The command, on rendered flights."""

import csv
import json
from fractions import Fraction

import numpy as np
import pytest
import shapely
from PIL import Image

from helpers.flights import FOCAL_35MM, Flight, distances_to_truth, herds, read_objects, texture, to_degrees, to_metres
from sora_det.cli.main import main
from sora_det.common.errors import UserError
from sora_det.geometry.boxes import area
from sora_det.media.placing import StandIns
from sora_det.media.video import VideoWriter
from sora_det.survey import pairs
from sora_det.workflows.survey import survey

GSD = 0.2
GROUND, WATER = texture(np.random.default_rng(0)), np.full((8, 8, 3), 90, np.uint8)
EXACT = {"gps_error": 0, "heading_error": 0, "height_error": 0, "reversed_strip": None, "missed": 0}


def write_flight(folder, ground=GROUND, objects=None, **options):
    """Returns the objects that were seen."""
    rng = np.random.default_rng(1)
    objects = herds(rng, 5, (24, 24)) if objects is None else np.array(objects, float)
    return objects[np.unique(Flight(**options).plan(rng).write(rng, folder, ground, GSD, objects))]


def run(tmp_path, **options):
    return survey(tmp_path / "in", results=tmp_path / "in" / "results.json", out=tmp_path / "out", **options)


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_flight_with_a_reversed_strip_that_is_stopped_and_goes_on(tmp_path, monkeypatch, capsys):
    truth, calls, find_features = write_flight(tmp_path / "in"), [], pairs.find_features

    def stopping(*arguments):
        calls.append(arguments[2])
        if arguments[2] == 8 and calls.count(8) == 1:
            raise KeyboardInterrupt
        return find_features(*arguments)

    monkeypatch.setattr(pairs, "find_features", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    results, out = tmp_path / "in" / "results.json", tmp_path / "out"
    assert main(["survey", str(tmp_path / "in"), "--results", str(results), "--out", str(out), "--json"]) == 0
    assert [calls.count(photo) for photo in range(8)] == [1] * 8

    summary = json.loads(capsys.readouterr().out)
    assert (summary["counts"], summary["aligned"], summary["uncovered_m2"]) == ({"sheep": len(truth)}, 12, 0)
    assert summary["wrong_headings"] == [f"DJI_{n:04}.JPG" for n in (4, 5, 6, 7)]
    positions, fields = read_objects(out / "objects.geojson")
    rows, distances = distances_to_truth(positions, truth)
    assert np.median(distances) < 1.6 and (distances < fields["error_m"][rows]).all()
    assert fields["sightings"].sum() == len(json.loads(results.read_text())) == len(table(out / "sightings.csv"))
    assert [int(row["id"]) for row in table(out / "objects.csv")] == fields["id"].tolist()
    assert all((out / name).stat().st_size for name in ("objects.gpkg", "objects.kml", "review.html"))

    monkeypatch.setattr(pairs, "find_ties", None)
    assert run(tmp_path).counts == summary["counts"] and not (out / "earlier").exists()


def test_oblique_photos_without_a_heading_or_a_pitch(tmp_path):
    options = {"strips": 2, "per_strip": 4, "pitch": -55, "omit": ("GimbalYawDegree", "GimbalPitchDegree")}
    truth = write_flight(tmp_path / "in", **options)
    assert run(tmp_path).problems[0] == "DJI_0000.JPG: records no gimbal pitch. Give --pitch."
    summary = run(tmp_path, stand_ins=StandIns(pitch=-55))
    assert summary.counts["sheep"] == pytest.approx(len(truth), rel=0.02) and summary.aligned == 8
    positions, fields = read_objects(tmp_path / "out" / "objects.geojson")
    rows, distances = distances_to_truth(positions, truth)
    assert np.mean(distances < fields["error_m"][rows]) > 0.9


def test_water_gaps_and_photos_that_cannot_be_used(tmp_path):
    folder = tmp_path / "in"
    truth = write_flight(folder, WATER, [(0, 30), (3, -25)], strips=2, per_strip=2, steps=(10, 60), **EXACT)
    Image.new("RGB", (50, 50)).save(folder / "plain.jpg")
    (folder / "broken.jpg").write_text("no photo")
    plain = {"file_name": "plain.jpg", "category_id": 7, "bbox": [1, 2, 3, 4], "score": 0.5}
    (folder / "results.json").write_text(json.dumps([*json.loads((folder / "results.json").read_text()), plain]))
    summary = run(tmp_path)
    assert (summary.counts, summary.unplaced, summary.placed, summary.aligned) == ({"sheep": 2}, {"class 7": 1}, 4, 0)
    assert "plain.jpg: records no GPS" in summary.problems[0] and "broken.jpg" in summary.errors[0]
    positions, fields = read_objects(tmp_path / "out" / "objects.geojson")
    assert distances_to_truth(positions, truth)[1].max() < 1 and fields["error_m"].min() > 5
    row = table(tmp_path / "out" / "sightings.csv")[-1]
    assert (row["file_name"], row["longitude"], float(row["width"])) == ("plain.jpg", "", 3)
    (gap,) = json.loads((tmp_path / "out" / "uncovered.geojson").read_text())["features"]
    # Each strip is 43.3 m wide and 42.4 m long.
    assert shapely.Polygon(to_metres(gap["geometry"]["coordinates"][0])).area == pytest.approx(16.7 * 42.4, rel=0.15)
    assert summary.covered_m2 == pytest.approx(2 * 43.3 * 42.4, rel=0.05)


def test_results_of_any_detector(tmp_path):
    write_flight(tmp_path / "in", WATER, [(0, 0)], strips=1, per_strip=1, **EXACT)

    def counts(*rows, **options):
        base = {"file_name": "C:\\card\\dji_0000.jpg", "category_name": "car", "bbox": [9, 9, 20, 20], "score": 0.5}
        (tmp_path / "in" / "results.json").write_text(json.dumps([base | row for row in rows]))
        return run(tmp_path, **options).counts

    faint = {"bbox": [90, 9, 20, 20], "score": 0.01, "category_name": "=van"}
    assert counts() == {} and counts({}, {"category_name": "van", "score": 0.4}, faint) == {"car": 1, "=van": 1}
    assert table(tmp_path / "out" / "objects.csv")[1]["class"] == "'=van"
    assert counts({}, faint, conf=0.1) == counts({}, faint, classes=["Car"]) == {"car": 1}
    for row, message in [
        ({"file_name": "other.jpg"}, "names none of the sources"),
        ({"bbox": [900, 9, 9, 9]}, "outside"),
    ]:
        with pytest.raises(UserError, match=message):
            counts(row)


def write_video(folder, gimbal, ground=GROUND, path=(*range(-24, 25, 4), *range(20, -21, -4)), rate=2):
    """Out along a strip and back, so that each object has two tracks. Returns the objects."""
    rng, flight, objects = np.random.default_rng(2), Flight(missed=0), np.array([(0.0, 5), (2, 5), (-3, -8)])
    folder.mkdir()
    results, cues = [], []
    with VideoWriter(folder / "flight.mp4", Fraction(rate), (240, 320)) as video:
        for number, east in enumerate(path):
            pose = np.array([east, 0, 30, 90, -90, 0])
            video.write(flight.render(rng, pose, ground, GSD), number / rate)
            longitude, latitude = to_degrees([pose[:2]])[0]
            text = (
                f"[focal_len: {FOCAL_35MM}.00] [latitude: {latitude:.6f}] [longitude: {longitude:.6f}] [rel_alt: 30.0]"
            )
            cues.append(f"{number + 1}\n00:00:{number / rate:06.3f} --> 00:00:59,000\n{text} {gimbal}\n\n")
            for seen, (left, top, right, bottom) in zip(*flight.sight(rng, pose, objects), strict=True):
                box = {"bbox": [left, top, right - left, bottom - top], "track_id": int(seen) + 3 * (number > 12)}
                results.append({"file_name": "flight.mp4", "frame": number, "category_name": "car", "score": 0.7} | box)
    (folder / "flight.SRT").write_text("".join(cues))
    (folder / "results.json").write_text(json.dumps(results))
    return objects


def test_video_with_enough_telemetry(tmp_path):
    truth = write_video(tmp_path / "in", "[gb_yaw: 90.0 gb_pitch: -90.0 gb_roll: 0.0]")
    summary = run(tmp_path)
    assert summary.counts == {"car": 3} and 6 < summary.aligned == summary.views < 16
    assert distances_to_truth(read_objects(tmp_path / "out" / "objects.geojson")[0], truth)[1].max() < 0.5


def test_video_without_gimbal_angles_gives_the_cameras_position(tmp_path):
    write_video(tmp_path / "in", "")
    summary = run(tmp_path)
    assert (summary.counts, summary.unplaced) == ({}, {"car": 6}) and "Give --pitch" in summary.problems[0]
    row = table(tmp_path / "out" / "sightings.csv")[0]
    assert row["longitude"] == "" and float(row["camera_latitude"]) == pytest.approx(46.8)


def test_detecting_in_photos_and_video(tmp_path, finder):
    ground = GROUND.copy()
    ground[420:432, 444:456], ground[470:482, 430:442] = (255, 0, 0), (0, 0, 255)
    write_flight(tmp_path / "photos", ground, strips=1, per_strip=3)
    for _ in range(2):
        assert survey(tmp_path / "photos", out=tmp_path / "out", size=320).confirmed == {"car": 1, "=boat": 1}
    assert finder.seen == 3

    pytest.importorskip("trackers")
    candidates = finder.candidates  # compression leaves specks of colour around the squares
    finder.candidates = lambda *given: [each[area(each.boxes) > 100] for each in candidates(*given)]
    for rate in (2, 6):  # too sparse to track, and not
        write_video(tmp_path / f"video{rate}", "", ground, range(-10, 11, 2), rate)
        summary = survey(tmp_path / f"video{rate}", out=tmp_path / "out", size=320, stand_ins=StandIns(pitch=-90))
        assert summary.confirmed == summary.counts == {"car": 1, "=boat": 1}
        positions = read_objects(tmp_path / "out" / "objects.geojson")[0]
        assert positions == pytest.approx(np.array([(0, 4.8), (-2.8, -5.2)]), abs=0.5)
