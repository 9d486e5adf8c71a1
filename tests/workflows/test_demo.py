import json
import subprocess
import sys

import pytest

from sora_det.cli.main import COMMANDS, main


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
