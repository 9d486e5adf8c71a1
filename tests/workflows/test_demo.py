import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

from sora_det.cli.main import COMMANDS, main
from sora_det.datasets.scenes import draw_scene
from sora_det.media.images import write_jpeg


def test_the_demo_detects_fine_tunes_scores_and_says_where(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--epochs", "1"]) == 0
    printed = capsys.readouterr().out
    found = json.loads((tmp_path / "detections" / "predictions.json").read_text())
    assert sum(row["category_name"] == "car" for row in found) >= 5
    assert json.loads((tmp_path / "test" / "scores.json").read_text())["scores"]["per_class"]["car"]["AP50"] > 50
    for pictures in (tmp_path / "detections", tmp_path / "test" / "pictures"):
        assert str(pictures) in printed and list(pictures.rglob("*.jpg"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_no_numerical_library(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sora_det", command, "--help"], capture_output=True, text=True
    )
    assert f"usage: sora-det {command}" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {
        "numpy",
        "torch",
        "mmengine",
        "cv2",
    }


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (ImportError("libGL.so.1: cannot open shared object file"), "opencv-contrib-python-headless"),
        (ModuleNotFoundError("No module named 'torch'", name="torch"), "in full"),
    ],
)
def test_a_broken_or_partial_install_gets_its_fix(error, fix, monkeypatch, capsys):
    monkeypatch.setattr("sora_det.cli.demo.run", Mock(side_effect=error))
    assert main(["demo"]) == 2
    assert fix in capsys.readouterr().err


def test_the_bundled_weights_can_be_named(tmp_path):
    write_jpeg(photo := tmp_path / "scene.jpg", draw_scene(0, (128, 128)).image)
    for out, weights in (("named", ["--weights", "bundled"]), ("default", [])):
        assert (
            main(["predict", str(photo), "--size", "128", "--conf", "0.01", "--out", str(tmp_path / out), *weights])
            == 0
        )
    named, default = (json.loads((tmp_path / out / "predictions.json").read_text()) for out in ("named", "default"))
    assert named == default != []
