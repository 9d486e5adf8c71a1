"""Processes that share a raster or a survey, run here one after another."""

from unittest.mock import Mock

import numpy as np
import pytest

from helpers.flights import FOCAL_35MM, Flight, texture, to_degrees
from helpers.predict_cases import contents, records, save_photo, save_raster, save_video, scene
from sora_det.inference.sources import find_sources
from sora_det.media import rasters
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.survey import pairs
from sora_det.workflows.predict import predict
from sora_det.workflows.prediction import tiles
from sora_det.workflows.prediction.ranks import Share
from sora_det.workflows.survey import survey

OPTIONS = {"tile": 128, "formats": ["geojson"]}


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, count):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(count))

    return become


@pytest.fixture
def raster(tmp_path, monkeypatch):
    """Many of its squares lie on seams."""
    monkeypatch.setattr(tiles, "_MIN_PIXELS", 200**2)
    squares = [(y * 7 % 280, y, y % 2) for y in range(5, 600, 19)]
    return save_raster(tmp_path / "map.tif", scene(squares, (640, 300)))


@pytest.mark.parametrize(("small_pixels", "more"), [(0, {}), (10**6, {}), (0, {"max_detections": 9})])
def test_a_rasters_tiles_are_each_searched_once(raster, tmp_path, finder, monkeypatch, as_rank, small_pixels, more):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", small_pixels)
    sources = [raster, save_photo(tmp_path / "photo.png")]
    predict(sources, out=tmp_path / "alone", **OPTIONS, **more)
    total, shares = finder.seen, []
    for rank in (2, 0, 1):
        as_rank(rank, 3)
        finder.seen = 0
        assert bool(predict(sources, out=tmp_path / "out", **OPTIONS, **more).sources) == (rank == 1)
        shares.append(finder.seen)
    assert sum(shares) == total and max(shares) < total * 0.45
    assert contents(tmp_path / "out") == contents(tmp_path / "alone") and len(records(tmp_path / "out")) >= 10
    assert not list((tmp_path / "out").glob("*/*.tiles"))


def test_other_numbers_of_processes_go_on_from_bands_and_sound_tiles(raster, tmp_path, finder, monkeypatch, as_rank):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", 0)
    monkeypatch.setattr("sora_det.inference.detector._RESUME_ROWS", 64)
    predict(raster, out=tmp_path / "alone", **OPTIONS)
    total, out = finder.seen, tmp_path / "out"
    finder.seen, finder.stop_at = 0, total - 5
    with pytest.raises(KeyboardInterrupt):
        predict(raster, out=out, **OPTIONS)
    finder.seen, finder.stop_at = 0, None
    as_rank(0, 3)
    predict(raster, out=out, **OPTIONS)
    damaged = next(out.glob("*/*.tiles/*"))
    damaged.write_bytes(damaged.read_bytes()[:-30])
    for rank in range(2):
        as_rank(rank, 2)
        predict(raster, out=out, **OPTIONS)
    assert finder.seen < total * 0.75
    assert contents(tmp_path / "alone").items() <= contents(out).items()


def test_a_raster_that_breaks_off_fails_as_in_one_process(raster, tmp_path, finder, monkeypatch, as_rank):
    monkeypatch.setattr(rasters, "_SMALL_PIXELS", 0)
    sources = [raster, save_photo(tmp_path / "photo.png")]
    raster.write_bytes(raster.read_bytes()[:400_000])
    alone = predict(sources, out=tmp_path / "alone", tile=128)
    for rank in range(2):
        as_rank(rank, 2)
        shared = predict(sources, out=tmp_path / "out", tile=128)
    assert len(shared.errors) == 1 and (shared.errors, shared.counts) == (alone.errors, alone.counts)


def test_only_rasters_that_would_unbalance_the_job_are_split(raster, tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.tif").write_bytes(raster.read_bytes())
    sources, _ = find_sources([tmp_path])
    assert [len(tiles.rasters_to_split(sources, processes)) for processes in (1, 2, 4)] == [0, 0, 5]


def test_runs_cover_everything_once_and_evenly(tmp_path, as_rank):
    for length, count, runs in np.random.default_rng(0).integers((0, 1, 1), (60, 7, 5), (50, 3)).tolist():
        parts = []
        for rank in range(count):
            as_rank(rank, count)
            parts.append(Share(ResultsFolder(tmp_path), [], "").runs_of(range(length), runs))
        assert sorted(item for part in parts for item in part) == list(range(length))
        assert max(map(len, parts)) - min(map(len, parts)) <= runs


def test_a_survey_shares_detection_features_and_matching(tmp_path, finder, monkeypatch, as_rank):
    rng = np.random.default_rng(1)
    ground = np.clip(texture(rng), 95, 165)
    middle = np.array(ground.shape[:2]) // 2
    for y, x in middle + rng.integers(-60, 60, (6, 2)):
        ground[y : y + 6, x : x + 6] = (255, 0, 0)
    Flight(strips=2, per_strip=3).plan(rng).write(rng, tmp_path / "in", ground, 0.2, np.zeros((1, 2)))
    spies = {name: Mock(wraps=getattr(pairs, name)) for name in ("find_features", "find_ties")}
    for name, spy in spies.items():
        monkeypatch.setattr(pairs, name, spy)

    def work(out):
        finder.seen = 0
        for spy in spies.values():
            spy.reset_mock()
        summary = survey(tmp_path / "in", out=tmp_path / out)
        return summary, np.array([finder.seen, *(len(spy.call_args_list) for spy in spies.values())])

    alone, total = work("alone")
    outcomes = []
    for rank in (1, 0):
        as_rank(rank, 2)
        outcomes.append(work("out"))
    (nothing, first), (shared, second) = outcomes
    assert nothing is None and shared == alone and alone.aligned == 6 and alone.confirmed["car"]
    assert (first + second == total).all() and (first < total).all() and first.all()
    for name in ("objects.geojson", "sightings.csv", "footprints.geojson"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_each_video_of_a_survey_goes_to_one_process(tmp_path, finder, as_rank):
    flight, rng = Flight(), np.random.default_rng(0)
    ground = np.clip(texture(rng), 95, 165)
    ground[420:432, 444:456] = (255, 0, 0)
    (tmp_path / "in").mkdir()
    for name, north in (("a", 0), ("b", 6)):
        poses = [np.array([east, north, 30, 90, -90, 0]) for east in (-8, 0, 8)]
        save_video(tmp_path / "in" / f"{name}.mp4", [flight.render(rng, pose, ground, 0.2) for pose in poses], rate=1)
        cues = [
            f"{second + 1}\n00:00:0{second},000 --> 00:00:59,000\n[focal_len: {FOCAL_35MM}.00] [latitude: {y:.6f}] "
            f"[longitude: {x:.6f}] [rel_alt: 30.0] [gb_yaw: 90.0 gb_pitch: -90.0 gb_roll: 0.0]\n\n"
            for second, (x, y) in enumerate(to_degrees([pose[:2] for pose in poses]))
        ]
        (tmp_path / "in" / f"{name}.SRT").write_text("".join(cues))
    pytest.importorskip("trackers")
    alone = survey(tmp_path / "in", out=tmp_path / "alone", size=320)
    for rank in range(2):
        as_rank(rank, 2)
        finder.seen = 0
        shared = survey(tmp_path / "in", out=tmp_path / "out", size=320)
        assert finder.seen == 3
    assert shared == alone and alone.aligned == 6 and alone.confirmed["car"]
    assert contents(tmp_path / "out")["objects.geojson"] == contents(tmp_path / "alone")["objects.geojson"]
