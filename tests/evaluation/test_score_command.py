import json
import shutil
import subprocess
import sys

import pytest

from sora_det.cli.main import main
from sora_det.common.errors import UserError
from sora_det.evaluation.record import read_record


@pytest.fixture
def files(tmp_path):
    """Two cars, one of them found."""
    cars = [{"id": n, "image_id": 5, "category_id": 3, "bbox": [20 * n, 0, 10, 10]} for n in (1, 2)]
    images = [{"id": 5, "file_name": "a.jpg", "width": 64, "height": 64}]
    ground_truth = {"images": images, "categories": [{"id": 3, "name": "car"}], "annotations": cars}
    (tmp_path / "val.json").write_text(json.dumps(ground_truth))
    (tmp_path / "rival.json").write_text(json.dumps([cars[0] | {"score": 0.9}]))
    return tmp_path / "val.json", tmp_path / "rival.json"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main(["score", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("images", [True, False])
def test_visdrone_equals_the_toolkit(real_data, run, tmp_path, images):
    data = real_data / "VisDrone"
    if not images:
        data = shutil.copytree(data / "VisDrone2019-DET-val/annotations", tmp_path / "annotations")
    expected = json.loads((real_data / "scoring/visdrone/expected.json").read_text())
    scores = run(data, real_data / "scoring/visdrone/results")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_seadronessee_equals_pycocotools(real_data, run):
    folder = real_data / "scoring/seadronessee"
    expected = json.loads((folder / "expected.json").read_text())
    del expected["evaluator"]
    scores = run(folder / "instances_val.json", folder / "results.json")
    scores |= {f"AP{size[0]}": row["AP"] for size, row in scores["per_size"].items()}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_protocol_and_cap_can_be_chosen(files, run):
    scores = run(*files, "--protocol", "visdrone", "--max-detections", 7)
    assert (scores["protocol"], scores["max_detections"], scores["AP"], scores["AR7"]) == ("visdrone", 7, 50, 50)


def test_the_table_is_printed_without_importing_torch(files):
    code = "import sys; from sora_det.cli.main import main; main(); assert not {'torch', 'mmengine'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "score", *files], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Protocol: coco") and "50.50" in done.stdout


def test_out_leaves_a_record_and_a_report(files, run, tmp_path):
    scores = run(*files, "--out", tmp_path / "run")
    record = read_record(tmp_path / "run")
    assert [record[key] for key in ("name", "format", "split", "images", "scores")] == [
        "rival",
        "coco",
        "val",
        1,
        scores,
    ]
    assert [record["ultralytics"][key] for key in ("P", "R", "AP50")] == pytest.approx([100, 50, 75])
    assert record["extra"]["command"].startswith("sora-det score ")
    run(*files, "--out", tmp_path / "run", "--name", "Rival v2")
    assert read_record(tmp_path / "run")["name"] == "Rival v2"
    assert "<h1>Rival v2</h1>" in (tmp_path / "run/report.html").read_text("utf-8")


def test_another_runs_report_is_kept(files, tmp_path, capsys):
    (tmp_path / "report.html").write_text("training curves")
    assert main(["score", *map(str, files), "--out", str(tmp_path)]) == 2
    assert "another --out" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "training curves"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), ("{", "not JSON"), ("[]", "not a run's"), ('{"format_version": 2}', "Upgrade")],
)
def test_bad_records_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / "scores.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_record(tmp_path)


def test_any_results_are_scored_as_points_or_counted(files, run):
    scores = run(*files, "--protocol", "points", "--radius", 1, "--gsd", 0.1)
    assert [scores[key] for key in ("unit", "P", "R", "RMSE")] == ["m", 100, 50, 0]
    assert run(*files, "--protocol", "points", "--conf", 0.95)["R"] == 0
    assert run(*files, "--conf", 0.5)["counts"]["count_error"] == -50
