import json
import logging
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from helpers.dataset_cases import make_scenes, write_visdrone
from helpers.table_cases import write_run
from sora_det.common.errors import UserError
from sora_det.datasets.dataset import open_dataset
from sora_det.engine.config import shipped_configs
from sora_det.evaluation.papers import PaperRow, paper_table, paper_tables
from sora_det.workflows.experiment import Experiment
from sora_det.workflows.reproduce import reproduce

NARROW = {
    "model.backbone.widths": (8, 8, 8, 8, 8),
    "model.backbone.depth": 1,
    "model.neck.widths": (8, 8, 8, 8),
    "model.neck.depth": 1,
}
ROWS = ["With PRepConvBlock", "sora_det_table4_row5_sbfpn"]
EPOCHS = 3
DOOMED = """
import itertools, logging, os, signal
from sora_det.cli.main import main

first_epochs = itertools.count(1)

def watch(record):
    if record.getMessage().startswith("Epoch 1/") and next(first_epochs) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return True

logging.getLogger("sora_det").addFilter(watch)
main()
"""


def write_data(root, splits=("train", "val", "test-dev")):
    for split in splits:
        folder = root / f"VisDrone2019-DET-{split}"
        write_visdrone(make_scenes(4, split), folder / "images", folder / "annotations")
    return root


def run(data, out, **changes):
    settings = {"epochs": EPOCHS, "size": 64, "options": NARROW, "only": ROWS, "device": "cpu", **changes}
    return reproduce("sora-4", data, out=out, **settings)


def statuses(data, out, **changes):
    steps = run(data, out, dry_run=True, **changes).steps
    return steps[1].status, steps[4].status


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The data, and a folder whose command was killed after the second row's first epoch."""
    root = tmp_path_factory.mktemp("reproduce")
    data, out = write_data(root / "data"), root / "out"
    command = [sys.executable, "-c", DOOMED, "reproduce", "sora-4", "--data", data, "--out", out, "--size", "64"]
    command += ["--epochs", str(EPOCHS), "--device", "cpu", "--only", *ROWS, "--cfg-options"]
    command += [f"{key}={value}" for key, value in NARROW.items()]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    return data, out


@pytest.fixture
def copy(killed, tmp_path):
    return shutil.copytree(killed[0], tmp_path / "data"), shutil.copytree(killed[1], tmp_path / "out")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("sora_det.workflows.table._plots", lambda *_: ())


def test_a_restart_skips_what_is_finished_and_ends_as_an_unbroken_run_does(copy, tmp_path, caplog):
    data, out = copy
    assert statuses(data, out) == ("finished", "started")
    rival = write_run(tmp_path / "rival", "Rival")
    with caplog.at_level(logging.INFO, "sora_det"):
        steps, tables = run(data, out, include=[rival])
    assert "Epoch 1/" not in caplog.text and caplog.text.count(f"Epoch {EPOCHS}/") == 1
    measured, other, _ = tables.main
    assert [row.entry.name for row in measured.rows] == ["With PRepConvBlock", "SB-FPN (SORA-DET)"]
    assert (measured.group.conditions.split, measured.group.conditions.protocol) == ("test-dev", "ultralytics")
    assert "model.size=64" in measured.notes[-2] and "Not finished: YOLOv9-s" in measured.notes[-1]
    assert other.rows[0].entry.name == "Rival" and (out / "sora-4" / "ablation.tex").exists()

    unbroken = run(data, tmp_path / "unbroken", only=ROWS[1:]).steps
    resumed, straight = (load_file(each[4].folder / "last.safetensors") for each in (steps, unbroken))
    assert all(torch.equal(resumed[name], straight[name]) for name in straight)
    shared = reproduce("sora-5", data, out=out, epochs=EPOCHS, size=64, options=NARROW, device="cpu", dry_run=True)
    assert (shared.steps[-1].folder, shared.steps[-1].status) == (steps[4].folder, "finished")


def test_a_changed_setting_never_passes_for_a_finished_run(copy, tmp_path):
    data, out = copy

    def status(split="test-dev", transfer=None, **options):
        options = {**NARROW, "train_cfg.max_epochs": EPOCHS, "model.size": 64, **options}
        dataset = open_dataset(data)
        row = Experiment(paper_table("sora-4").rows[1], dataset, out / "runs", options, transfer)
        return row.status(dataset.split(split), "cpu"), row.differences()

    (tmp_path / "start").write_bytes(b"weights")
    assert status(**{"train_dataloader.num_workers": 3}) == ("finished", None)
    assert "train_cfg.max_epochs: 3, not 2" in status(**{"train_cfg.max_epochs": 2})[1]
    for change in ({"model.size": 96}, {"randomness.seed": 1}, {"transfer": str(tmp_path / "start")}):
        assert status(**change)[0] == "new"
    assert status("val")[0] == "trained"
    for split, expected in (("test-dev", "trained"), ("train", "new")):
        (data / f"VisDrone2019-DET-{split}" / "annotations" / f"{split}001.txt").write_text("1,1,9,9,1,4,0,0\n")
        assert status()[0] == expected


def test_files_that_were_tampered_with_do_not_pass(copy):
    data, out = copy
    [first], [second] = (out.glob(f"runs/*row{number}*") for number in (2, 5))
    write_run(first / "test", ap=49.0)
    assert statuses(data, out)[0] == "trained"
    shutil.copy(second / "best.safetensors", first)
    checkpoint = torch.load(second / "last.pth")
    checkpoint["training"]["settings"]["train_cfg.max_epochs"] = 300
    torch.save(checkpoint, second / "last.pth")
    steps, tables = run(data, out)
    assert "has changed since training ended" in steps[1].error and "max_epochs: 300, not 3" in steps[4].error
    assert tables is None


def test_a_run_that_another_process_holds_is_left_to_it(copy):
    data, out = copy
    [folder] = out.glob("runs/*row5*")
    before = json.loads((folder / "reproduce.json").read_text())
    with FileLock(folder / ".reproduce.lock"):
        steps, tables = run(data, out)
    assert (steps[4].status, steps[4].error, len(tables.main[0].rows)) == ("started", None, 1)
    assert json.loads((folder / "reproduce.json").read_text()) == before


def test_a_split_that_is_missing_or_trained_on_is_not_tested_on(tmp_path, caplog):
    for splits in (("train", "val"), ("test-dev",)):
        caplog.clear()
        data = write_data(tmp_path / splits[0], splits)
        run(data, tmp_path / "out", dry_run=True)
        assert "tested on val" in caplog.text
    with pytest.raises(UserError, match="test-dev is trained on"):
        run(data, tmp_path / "out", split="test-dev")
    with pytest.raises(UserError, match="--only YOLO: is not a row"):
        run(data, tmp_path / "out", only=["YOLO"])
    assert not (tmp_path / "out").exists()


def test_a_row_takes_its_tables_recipe_and_no_test_split_chooses_its_epoch(tmp_path):
    data = open_dataset(write_data(tmp_path / "data"))
    row = Experiment(paper_table("th-4").rows[0], data, tmp_path, {"train_dataloader.batch_size": 1})
    keys = ("model.backbone.scale", "model.size", "optim_wrapper.optimizer.type", "train_dataloader.batch_size")
    assert [row.settings[key] for key in keys] == ["e", 800, "Adam", 1]
    assert "optim_wrapper.optimizer.momentum" not in row.settings
    tested = data.split("test-dev")
    assert set(tested.paths).isdisjoint(row.validation.paths) and row.weights(tested).name == "best.safetensors"


def test_a_row_trains_with_another_configs_recipe(tmp_path):
    data = open_dataset(write_data(tmp_path / "data"))
    options = {**NARROW, "train_cfg.max_epochs": 1, "model.size": 64}
    row = Experiment(PaperRow("Mine", "sora_det_visdrone", "yolov9_th_s_visdrone"), data, tmp_path, options)
    assert row.finish(data.split("val"), "cpu", None)
    used = torch.load(row.folder / "last.pth")["training"]["settings"]
    assert (used["optim_wrapper.optimizer.type"], used["train_dataloader.batch_size"]) == ("Adam", 2)


def test_every_row_names_shipped_configs_and_its_tables_parts():
    shipped = shipped_configs()
    rows = [(table, row) for table in paper_tables().values() for row in table.rows]
    assert {name for _, row in rows for name in (row.config, row.recipe) if name} <= set(shipped)
    assert {name for name, path in shipped.items() if "_table" in path.stem} <= {row.config for _, row in rows}
    assert all(set(row.parts) <= set(table.parts) for table, row in rows)


@pytest.mark.parametrize("table", ["th-2", "th-3"])
def test_yolov9_saves_memory_at_1536_px_as_yolov9_th_does(tmp_path, table):
    [row] = [row for row in paper_table(table).rows if row.recipe]
    settings = Experiment(row, open_dataset(write_data(tmp_path / "data")), tmp_path, {}).settings
    assert (settings["model.size"], settings["model.with_cp"]) == (1536, True)
