"""Training and testing every row of a paper's table, and then making the table."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sora_det.common.errors import UserError
from sora_det.compat.launch import read_launcher
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import Dataset, check_images, open_dataset
from sora_det.evaluation.papers import PaperRow, PaperTable, paper_table
from sora_det.evaluation.protocols import default_protocol
from sora_det.evaluation.runs import DATA_NAMES, read_runs
from sora_det.workflows.experiment import STATUSES, Experiment
from sora_det.workflows.table import Tables, make_tables

logger = logging.getLogger("sora_det")


class Step(NamedTuple):
    """`status` is one of `STATUSES`; `error` says why this call could not finish it."""

    name: str
    folder: Path
    status: str
    error: str | None = None


class Reproduction(NamedTuple):
    """`tables` is None after a dry run, and while no row is finished."""

    steps: list[Step]
    tables: Tables | None


def reproduce(
    table: str,
    data: str | Path,
    *,
    out: str | Path = "work_dirs/reproduce",
    epochs: int | None = None,
    batch: int | None = None,
    size: int | None = None,
    split: str | None = None,
    transfer: str | None = None,
    options: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    include: Sequence[str | Path] = (),
    device: str | None = None,
    dry_run: bool = False,
    command: str | None = None,
) -> Reproduction:
    """Finish whatever is left of a table's runs, in `out/runs`, and write its tables and plots to `out/<table>`.

    Args:
        table: one of `paper_tables()`.
        split: to test on; by default the paper's if the data has it, else the validation split.
        transfer: YOLOv9 weights to start from. `{scale}` stands for each row's s, m, c or e.
        options: dotted config keys for every row, as in `--cfg-options`.
        only: the names or configs of the rows to work on. The table still shows all that are finished.
        include: further runs for the table, such as those that `sora-det score --out` writes.
        dry_run: only find out what is left.
    """
    paper, out = paper_table(table), Path(out).expanduser()
    if read_launcher("none")[1] > 1:
        raise UserError("reproduce does not run under torchrun. Start it once for each GPU, with --device cuda:N.")
    wanted = _rows(paper, only)
    dataset = open_dataset(data)
    if dataset.format != paper.format:
        logger.warning("%s is not laid out as %s, which the table is about.", data, DATA_NAMES[paper.format])
    given = {"train_cfg.max_epochs": epochs, "train_dataloader.batch_size": batch, "model.size": size}
    changes = {**(options or {}), **{key: value for key, value in given.items() if value}}
    runs = [Experiment(row, dataset, out / "runs", changes, transfer) for row in paper.rows if row.config]
    tested = _test_split(dataset, paper, split, runs)
    protocol = paper.protocol if paper.protocol == default_protocol(tested) else "ultralytics"
    # Faults that would otherwise show only after days of training.
    check_images(tested)
    read_runs(include, protocol)

    errors = {}
    for number, run in enumerate(runs, 1):
        if dry_run or run.config not in wanted:
            continue
        try:
            _advance(run, f"[{number}/{len(runs)}] {run.name}", tested, device, command)
        except UserError as error:  # one model running out of memory should not cost the others their night
            errors[run.name] = str(error)
            logger.error("%s failed: %s", run.name, error)
    steps = [Step(run.name, run.folder, run.status(tested, device), errors.get(run.name)) for run in runs]
    finished = [(step.name, step.folder / "test") for step in steps if step.status == "finished"]
    if dry_run or not finished:
        return Reproduction(steps, None)

    chosen = runs[0].weights(tested).stem
    notes = [f"Rows trained here use the weights of their {chosen} epoch" + " on validation" * (chosen == "best") + "."]
    if changes:
        notes.append(f"Unlike the paper's recipe: {', '.join(f'{key}={value}' for key, value in changes.items())}.")
    if transfer:
        notes.append(f"They start from {Path(transfer).name}.")
    if missing := [step.name for step in steps if step.status != "finished"]:
        notes.append(f"Not finished: {'; '.join(missing)}.")
    tables = make_tables([*finished, *include], out=out / table, paper=table, protocol=protocol, notes=notes)
    return Reproduction(steps, tables)


def _rows(paper: PaperTable, only: Sequence[str]) -> set[str | None]:
    """The configs of the rows to work on."""
    rows: list[PaperRow] = [row for row in paper.rows if row.config]
    for name in only:
        if not any(row.is_called(name) for row in rows):
            choices = ", ".join(str(row.config) for row in rows)
            raise UserError(f"--only {name}: is not a row that can be trained. Choose from {choices}.")
    return {row.config for row in rows if not only or any(map(row.is_called, only))}


def _test_split(dataset: Dataset, paper: PaperTable, name: str | None, runs: Sequence[Experiment]) -> Split:
    """Never one that is trained on."""
    trained = {path for run in runs for path in run.training.paths}

    def fault(split: Split) -> str | None:
        return "has no labels" if not split.labelled else None if trained.isdisjoint(split.paths) else "is trained on"

    if name is None:
        # Other layouts call VisDrone's test-dev "test".
        names = (each for each in (paper.split, paper.split.removesuffix("-dev")) if each in dataset.split_names)
        name = next((each for each in names if not fault(dataset.split(each))), "val")
        if name == "val" != paper.split:
            logger.warning("%s has no %s split to test on, so the runs are tested on val.", dataset.path, paper.split)
    split = dataset.split(name)
    if cause := fault(split):
        raise UserError(
            f"{dataset.path}: its split {split.name} {cause}. Choose another with --split, or give data that has "
            "both a train and a val split."
        )
    return split


def _advance(run: Experiment, label: str, split: Split, device: str | None, command: str | None) -> None:
    status = run.status(split, device)
    differences = run.differences() if status == "new" else None
    other = f" {differences}, and is kept." if differences else ""
    logger.info("%s %s, in %s.%s", label, STATUSES[status], run.folder, other)
    if status != "finished" and not run.finish(split, device, command):
        logger.info("%s is left to the process that is working on it.", label)
