"""`sora-det test`, with a stand-in network that finds red squares at 0.9 and blue ones at 0.4."""

import base64
import io
import json
import re

import msgspec
import numpy as np
import pytest
from PIL import Image

from helpers.dataset_cases import write
from helpers.deploy_cases import NARROW_SPEC, write_weights
from helpers.predict_cases import CLASSES, save_photo, save_raster, scene
from helpers.scoring_cases import make_points
from sora_det.cli.main import main
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.identity import pack_images
from sora_det.evaluation.record import read_record
from sora_det.weights.spec import Preprocessing, Scale

CHIPS = Preprocessing(128, scale=Scale(frames=False, zoom=1))


@pytest.fixture
def run(finder, tmp_path, capsys, monkeypatch):
    """Runs the command on `tmp_path/data` with weights that store `fields`, and gives its JSON or its error."""
    monkeypatch.setattr("sora_det.workflows.test.measure_model", lambda _: {})

    def run(*arguments, **fields):
        finder.spec = msgspec.structs.replace(NARROW_SPEC, **{"classes": CLASSES, "preprocessing": CHIPS, **fields})
        weights = write_weights(tmp_path / "best.safetensors", finder.spec)
        words = ["test", weights, "--data", tmp_path / "data", "--out", tmp_path / "out", "--json", *arguments]
        status = main(list(map(str, words)))
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def add_image(root, name, squares, shape=(96, 128), side=16):
    save_photo(root / "images" / f"{name}.png", scene(squares, shape, side))
    height, width = shape
    rows = (
        f"{n} {(x + side / 2) / width} {(y + side / 2) / height} {side / width} {side / height}\n"
        for x, y, n in squares
    )
    write(root / "labels" / f"{name}.txt", "".join(rows))
    write(root / "classes.txt", "\n".join(CLASSES))


def test_counts_are_at_the_stored_thresholds_and_ap_is_not(run, tmp_path):
    add_image(tmp_path / "data", "a", [(8, 8, 0), (40, 8, 0), (80, 50, 1)])
    scores = run(thresholds=(0.5, 0.5))
    assert scores["AP"] == pytest.approx(100)
    assert [scores["counts"][key] for key in ("detected", "P", "count_error")] == pytest.approx([2, 100, -100 / 3])
    assert scores["counts"]["per_class"]["=boat"]["R"] == 0
    assert read_record(tmp_path / "out")["scores"] == scores
    assert '<section id="counts">' in (tmp_path / "out/report.html").read_text()
    assert run(thresholds=(0.5, 0.3))["counts"]["count_error"] == 0
    only = run("--classes", "car")
    assert (only["AP"], only["counts"]["objects"]) == pytest.approx((100, 2))


def test_a_large_image_is_scored_at_the_scale_of_training(run, tmp_path, finder, caplog):
    add_image(tmp_path / "data", "a", [(30 + 70 * n, 40 + 50 * n, 0) for n in range(12)], (700, 900), side=4)
    assert run()["counts"]["R"] == 100
    assert "zoom of about 1:" in caplog.text and finder.seen > 1


def test_images_that_trained_are_scored_only_when_asked(run, tmp_path):
    for n in range(3):
        add_image(tmp_path / "data", f"old{n}", [(8 + 20 * n, 8, 0)])
    trained_on = pack_images(open_dataset(tmp_path / "data").split())
    assert "trained on all images" in run(trained_on=trained_on)
    add_image(tmp_path / "data", "new", [(8, 50, 0), (50, 50, 0)])
    assert run(trained_on=trained_on)["counts"]["objects"] == 2
    assert run("--split", "all", trained_on=trained_on)["counts"]["objects"] == 5


def test_points_in_a_window_of_a_raster_are_scored_in_metres_and_drawn(run, tmp_path, monkeypatch):
    raster = save_raster(tmp_path / "map.tif", scene([(16, 16, 0), (232, 120, 0), (280, 160, 1)], (256, 384)))
    window = {"paths": [str(raster)], "windows": np.array([[200, 100, 128, 96]]), "shape": (96, 128), "format": "gis"}
    split = make_points([[(43, 32, 0), (88, 68, 1)]], 0.05, CLASSES, **window)
    add_image(tmp_path / "data", "unused", [(8, 8, 0)])
    monkeypatch.setattr("sora_det.datasets.dataset.Dataset.for_scoring", lambda *_: split)
    stored = {"geometry": "point", "thresholds": (0.5, 0.5)}

    scores = run("--radius", 0.3, "--show-dir", tmp_path / "shown", **stored)
    assert [scores[key] for key in ("protocol", "unit", "P", "R")] == ["points", "m", 100, 50]
    assert scores["RMSE"] == pytest.approx(0.25)
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())) == 1
    [photo] = re.findall(r"base64,([^\"]+)", (tmp_path / "out/report.html").read_text())
    for picture in (io.BytesIO(base64.b64decode(photo)), tmp_path / "shown/00000_map.jpg"):
        red, green, _ = Image.open(picture).getpixel((34, 34))
        assert Image.open(picture).size == (128, 96) and red > 200 > 80 > green
    assert run("--radius", 0.2, **stored)["R"] == 0
    assert "Use --protocol points" in run("--protocol", "coco", **stored)
