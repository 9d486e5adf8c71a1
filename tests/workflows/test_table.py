import csv
import html
import io
import json
import os
import random
import re
import shutil
import string
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from helpers.table_cases import write_run
from sora_det.cli.main import main
from sora_det.common.errors import UserError
from sora_det.evaluation.papers import paper_tables
from sora_det.evaluation.runs import read_runs
from sora_det.visualization.comparison_plots import encode, plot_curves, plot_latency, plot_parameters
from sora_det.visualization.table_formats import comma_separated, latex, markdown
from sora_det.workflows.table import make_tables

WHOLE_TEST_DEV = {"split": "test-dev", "images": 1610}
ODD_NAMES = ["=1+1", "a|b", "<b>x</b>", "*x* _y_ `z`", "[a](b)", r"\input{x} 5% $a^b$ #1 & ~", "two\nlines", "车 é ß"]


def rows(table):
    return list(csv.DictReader(io.StringIO(comma_separated(table))))


def test_a_table_holds_the_records_figures_and_names_its_conditions(tmp_path):
    runs = [
        write_run(tmp_path / "a", "A", 20.0),
        write_run(tmp_path / "b", "B", 22.5, extra={"size": 960, "tta": True}),
    ]
    [table] = make_tables(runs, ablation=True).main
    first, second = rows(table)
    assert [first[key] for key in ("AP", "AP50", "Params (M)", "Latency (ms)")] == ["20", "40", "7", "12.5"]
    assert [second[key] for key in ("Input (px)", "Options", "AP gain", "AP50 gain")] == ["960", "TTA", "2.5", "5"]
    assert [first[key] for key in ("Protocol", "Cap", "Split", "Latency device")] == ["visdrone", "500", "val", "cpu"]
    for text in (markdown(table), latex(table)):
        for fact in ("split val", "visdrone protocol", "at most 500", "640", "device: cpu"):
            assert fact in text
    assert "**22.5**" in markdown(table) and "**20.0**" not in markdown(table)
    assert rows(make_tables(runs, protocol="ultralytics").main[0])[0]["AP"] == "21"


@pytest.mark.parametrize(
    "difference",
    [
        {"split": "test"},
        {"format": "coco"},
        {"images": 11},
        {"protocol": "coco"},
        {"cap": 100},
        {"objects": {"car": 35}},
    ],
)
def test_runs_that_do_not_compare_get_tables_of_their_own(tmp_path, caplog, difference):
    runs = [write_run(tmp_path / name, name, **(difference if name == "b" else {})) for name in "abc"]
    assert [[row["Model"] for row in rows(table)] for table in make_tables(runs).main] == [["a", "c"], ["b"]]
    assert "2 tables" in caplog.text


def test_classes_are_matched_by_name(tmp_path):
    runs = [write_run(tmp_path / "a", "A"), write_run(tmp_path / "b", "B", objects={"Van": 5, "car": 30})]
    first, second = rows(make_tables(runs, per_class=True).main[0])
    assert (first["car"], first["van"], second["car"], second["van"]) == ("40", "39", "39", "40")
    assert "bus" not in first


def test_quoted_figures_are_marked_in_every_format(tmp_path):
    run = write_run(tmp_path / "a", "sora_det_visdrone", **WHOLE_TEST_DEV)
    [table] = make_tables([run], paper="sora-5").main
    measured, *_, quoted = rows(table)
    assert (measured["Model"], measured["Source"], measured["AP"]) == ("SORA-DET", "measured", "21")
    assert (quoted["Model"], quoted["AP"], quoted["Latency device"]) == ("SORA-DET", "22.9", "RTX 3090")
    assert quoted["Source"] == "quoted: Nguyen et al. (2025), Table 5"
    assert re.search(r"\| \*SORA-DET\*† .*\*22\.9\*", markdown(table))
    assert re.search(r"\| SORA-DET .* 21\.0 .* cpu ", markdown(table))
    assert re.search(r"\\textit\{SORA-DET\}\$\^\\dagger\$.*\\textit\{22\.9\}", latex(table))


@pytest.mark.parametrize(
    ("paper", "facts", "protocol"),
    [
        ("sora-5", {"split": "test-dev", "images": 100}, None),
        ("sora-5", {"images": 1610}, None),
        ("sora-5", WHOLE_TEST_DEV, "visdrone"),
        ("sora-6", WHOLE_TEST_DEV, None),
        ("th-5", {"images": 548}, None),
    ],
)
def test_quoted_figures_stay_apart_unless_known_to_compare(tmp_path, paper, facts, protocol):
    tables = make_tables([write_run(tmp_path / "a", **facts)], paper=paper, protocol=protocol).main
    assert [{row["Source"][:6] for row in rows(table)} for table in tables] == [{"measur"}, {"quoted"}]


def test_an_ablation_follows_the_paper_and_keeps_its_baselines_apart(tmp_path):
    last = write_run(tmp_path / "b", "sora_det_table4_row5_sbfpn", 12.0, **WHOLE_TEST_DEV)
    first = write_run(tmp_path / "a", "yolov9-S", 10.0, **WHOLE_TEST_DEV)
    table = rows(make_tables([last, first], paper="sora-4").main[0])
    assert [row["AP gain"] for row in table] == ["", "2", "", "2", "4.6", "4.6", "4.8"]
    assert [row["P2"] for row in table] == ["0", "1", "0", "0", "1", "1", "1"]
    assert [row["AP gain"] for row in rows(make_tables([last], paper="sora-4").main[0])][:2] == ["", ""]


def test_names_stay_text_in_markdown_and_csv(tmp_path):
    rng = random.Random(0)
    names = ODD_NAMES + [f"{''.join(rng.choices(string.punctuation + 'ab ', k=9)).strip()}{n}" for n in range(150)]
    runs = [(name, write_run(tmp_path / "a", objects=dict.fromkeys(ODD_NAMES, 1), split="<i>")) for name in names]
    [table] = make_tables(runs, per_class=True).main
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown(table))
    plain = [name.replace("\n", " ") for name in names]
    assert [html.unescape(cell) for cell in re.findall(r"<tr>\n<td>([^<]*)</td>", page)] == plain
    assert [html.unescape(cell) for cell in re.findall(r"<th[^>]*>([^<]*)</th>", page)][3:] == plain[: len(ODD_NAMES)]
    assert "<i>" not in page
    for delimiter in ",;":
        lines = list(csv.reader(io.StringIO(comma_separated(table)), delimiter=delimiter))
        assert not [cell for line in lines for cell in line if cell.startswith(("=", "+", "-", "@"))]
    assert [row["Model"] for row in rows(table)[:2]] == ["'=1+1", "a|b"]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_shows_names_as_they_are(tmp_path):
    names = [*ODD_NAMES, "[1]", "*", "a--b ?`", string.punctuation]
    run = write_run(tmp_path / "a", objects={f"c_{n}": 1 for n in range(20)} | {"%": 1}, ap=30.0, split="a_b%")
    runs = [(name, run) for name in names]
    tables = make_tables(runs).main + make_tables(runs, per_class=True).main
    tables += [table for name in paper_tables() if name != "th-1" for table in make_tables([], paper=name).main]
    body = "\\clearpage\n".join(map(latex, tables))
    page = f"\\documentclass{{article}}\\usepackage{{graphicx}}\\begin{{document}}\n{body}\\end{{document}}"
    (tmp_path / "page.tex").write_text(page, "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "page.tex"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", "-raw", "page.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    for shown in ("a|b", "<b>x</b>", "[a](b)", r"\input{x} 5%", "[U+8F66]", "a--b", "[1]"):
        assert shown in text


def test_a_training_folder_stands_for_its_test_unless_that_is_stale(tmp_path):
    history = [{"epoch": 1, "loss": float("nan")}, {"epoch": 2, "loss": 3.0, "AP": 5.0, "AP50": 9.0}]
    run = write_run(tmp_path / "run", ap=5.0, history=history, extra={"epoch": 2})
    write_run(run / "test", ap=7.0, split="test-dev", extra={"weights": str(tmp_path / "moved" / "best.safetensors")})
    [read] = read_runs([run, run / "test", run / "test" / "scores.json"])
    assert (read.values["AP"], read.values["epochs"], read.training.conditions.split) == (7.0, 2, "val")
    assert [line.get_xydata().tolist() for axes in plot_curves([read]).axes for line in axes.lines] == [
        [[2, 9.0]],
        [[2, 5.0]],
        [[2, 3.0]],
    ]
    os.utime(run / "test" / "scores.json", (0, 0))
    assert read_runs([run])[0].values["AP"] == 5.0


def test_plots_keep_devices_and_quoted_points_apart(tmp_path):
    run = write_run(tmp_path / "a", r"_$\frac{$", **WHOLE_TEST_DEV)
    group = make_tables([run], paper="sora-5").main[0].group
    figure = plot_latency(group)
    points = {
        (axes.get_xlabel(), axes.get_ylabel()): [
            (*line.get_xydata()[0], line.get_mfc() == "none") for line in axes.lines
        ]
        for axes in figure.axes
    }
    assert points["latency (ms) on cpu", "AP (%)"] == [(12.5, 21.0, False)]
    assert points["latency (ms) on RTX 3090", "AP50 (%)"] == [(7.7, 36.9, True), (5.4, 39.3, True)]
    assert figure.legends[0].get_texts()[0].get_text() == r"1  _$\frac{$"
    assert encode(figure, "png").startswith(b"\x89PNG")
    assert plot_parameters(make_tables([write_run(tmp_path / "b", extra={})]).main[0].group) is None


def test_only_its_own_earlier_files_are_replaced(tmp_path):
    runs = [write_run(tmp_path / "a", extra={}), write_run(tmp_path / "b", split="test", extra={})]
    out = tmp_path / "out"
    assert out / "comparison_2.tex" in make_tables(runs, out=out).files
    (out / "ablation.csv").write_text("mine")
    make_tables(runs[:1], out=out, formats=["csv"])
    assert {path.stem for path in out.glob("[!.]*")} == {"comparison", "classes_ap", "classes_ap50", "ablation"}
    with pytest.raises(UserError, match=r"ablation\.csv: was not written by"):
        make_tables(runs[:1], out=out, ablation=True)
    assert (out / "ablation.csv").read_text() == "mine"


def test_bad_input_gets_one_message(tmp_path, capsys):
    good = write_run(tmp_path / "good")
    for arguments, message in [
        ([], "nothing to put in a table"),
        ([tmp_path], "scores.json: cannot be read"),
        ([write_run(tmp_path / "a", ap=float("nan"))], "is damaged"),
        ([write_run(tmp_path / "b", extra={"latency_ms": "fast"})], "extra.latency_ms"),
        ([write_run(tmp_path / "c", protocol="mine")], "its protocol is none of"),
        ([good, "--protocol", "coco"], "test the run again with --protocol coco"),
        (["--paper", "th-1"], "none of its figures is known"),
    ]:
        assert main(["table", *map(str, arguments), "--out", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_command_draws_and_prints_json_without_torch(tmp_path):
    write_run(tmp_path / "a", history=[{"epoch": 1, "loss": 3.0, "AP": 5.0, "AP50": 9.0}])
    write_run(tmp_path / "b")
    program = "import sys; sys.modules['torch'] = None; from sora_det.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "table", "a", "b", "--json", "--format", "markdown"]
    printed = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert [row["cells"][0] for row in printed["tables"][0]["rows"]] == ["run (a)", "run (b)"]
    pictures = {path.name for path in (tmp_path / "runs" / "table").glob("*.png")}
    assert pictures == {"parameters.png", "latency.png", "curves.png"}


@pytest.mark.parametrize(
    ("extra", "options", "epochs"),
    [
        ({"members": 3, "tta": True}, "ensemble of 3, TTA", ""),
        ({"classifier": "c.safetensors", "precision": "float32"}, "classifier, float32", "2"),
        ({"weights": "a/m.onnx"}, "exported", "2"),
        ({"runtime": "openvino", "int8": True}, "openvino, INT8", "2"),
    ],
)
def test_a_row_says_what_was_added_to_the_plain_model(tmp_path, monkeypatch, extra, options, epochs):
    monkeypatch.chdir(tmp_path)
    plain = write_run(tmp_path / "a", history=[{"epoch": 2}])
    other = write_run(tmp_path / "b", extra={"weights": "a/best.safetensors", **extra})
    table = rows(make_tables([plain, other]).main[0])
    assert [(row["Options"], row["Epochs"]) for row in table] == [("", "2"), (options, epochs)]


@pytest.mark.parametrize(("name", "shown"), [("run_2", "YOLOv9-s"), ("Mine", "Mine")])
def test_a_run_keeps_its_configs_row_after_a_test_unless_it_was_named(tmp_path, name, shown):
    run = write_run(tmp_path / "run_2", "sora_det_table4_row1_yolov9_s", history=[{"epoch": 1}], extra={"epoch": 1})
    write_run(run / "test", name, extra={"weights": str(run / "best.safetensors")})
    assert rows(make_tables([run], paper="sora-4").main[0])[0]["Model"] == shown
