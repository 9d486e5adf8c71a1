"""Users' names stay text. The HTML report and the Markdown and LaTeX tables are tested beside their writers."""

import csv
import io
import json

import numpy as np
import pytest
from matplotlib.text import Text

from helpers.dataset_cases import coco_content, make_scenes, write
from helpers.table_cases import write_run
from sora_det.cli.main import main
from sora_det.datasets.objects import Objects
from sora_det.outputs.summary import Summary
from sora_det.outputs.writers import csv_table
from sora_det.visualization import comparison_plots, statistics
from sora_det.visualization.table_formats import comma_separated
from sora_det.workflows.table import make_tables

FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "a; @b", 'a;"=1"', "a\n=1", "a\t=1"]
MATH, CLEAR = r"$\nonsense$", "\x1b[2J"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_spreadsheet_finds_a_formula(tmp_path, delimiter):
    records = [{"image_id": n, "file_name": n, "category_name": n, "bbox": [1, 2, 3, 4]} for n in FORMULAS]
    runs = [write_run(tmp_path / str(index), name, objects={"=a": 1, "b;=c": 2}) for index, name in enumerate(FORMULAS)]
    for text in (b"".join(csv_table([records])).decode(), comma_separated(make_tables(runs, per_class=True).main[0])):
        cells = [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
        assert len(cells) > len(FORMULAS)
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def texts(figure):
    return {each.get_text() for each in figure.findobj(Text)}


def test_plots_of_a_data_set_show_names_as_they_are(tmp_path, monkeypatch):
    figures, save = [], statistics._save
    monkeypatch.setattr(statistics, "_save", lambda figure, path: figures.append(figure) or save(figure, path))
    objects = Objects(np.zeros(2, int), np.arange(2), np.array([[0.0, 0, 9, 9]] * 2), np.array([64, 64]))
    splits = dict.fromkeys([MATH, "_annotations", "not\udcffUTF-8"], objects)
    statistics.plot_sizes(tmp_path / "sizes.png", [f"a{MATH}", "b\nc"], splits, 64)
    statistics.plot_classes(tmp_path / "classes.png", ["a", "b"], splits)
    assert texts(figures[0]) >= {MATH, "_annotations", "not UTF-8", f"a{MATH}", "b c"}
    assert f"{MATH}: 2 objects" in texts(figures[1])


def test_plots_of_runs_show_names_as_they_are(tmp_path):
    runs = [write_run(tmp_path, MATH, split=MATH, extra={"latency_ms": 3.0, "device": MATH})]
    figure = comparison_plots.plot_latency(make_tables(runs).main[0].group)
    assert comparison_plots.encode(figure, "png").startswith(b"\x89PNG")
    assert texts(figure) >= {f"1  {MATH}", f"latency (ms) on {MATH}"}


@pytest.mark.parametrize(("category", "status"), [(1, 0), (99, 2)])
def test_scores_notices_and_errors_cannot_steer_a_terminal(tmp_path, capsys, category, status):
    content = coco_content(make_scenes(1))
    content["categories"][0]["name"] = f"car{CLEAR}"
    found = {"image_id": 0, "category_id": category, "bbox": [1, 1, 5, 5], "score": 1}
    results = [found, found | {"category_name": f"kite{CLEAR}"}, found | {"file_name": f"stray{CLEAR}.jpg"}]
    files = [str(write(tmp_path / name, json.dumps(each))) for name, each in (("a.json", content), ("b.json", results))]
    assert main(["score", *files]) == status
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and r"car\x1b[2J" in printed and r"stray\x1b[2J" in printed


def test_a_models_classes_cannot_steer_a_terminal(monkeypatch, capsys):
    sizes = dict.fromkeys(("params_train", "params_fused", "params_with_auxiliary", "gflops", "size"), 1)
    sizes |= {"gsd": None, "bands": ["red"], "geometry": "box"}
    monkeypatch.setattr("sora_det.workflows.info.describe", lambda _: sizes | {"classes": [f"car{CLEAR}"]})
    assert main(["info"]) == 0
    for printed in (capsys.readouterr().out, Summary({f"car{CLEAR}": 1}, None, [], []).table()):
        assert "car [2J" in printed
