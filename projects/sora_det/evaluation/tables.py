"""Arranging runs and quoted figures into tables, apart from how those are written down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sora_det.common.names import normalise_name
from sora_det.evaluation.papers import PaperRow, PaperTable
from sora_det.evaluation.runs import DATA_NAMES, Conditions, Run, named_apart

Cell = str | float | bool | None


@dataclass(frozen=True)
class Entry:
    """One detector's figures, measured or quoted. The fields are those of `Run` and `PaperRow`."""

    name: str
    quoted: bool
    values: dict[str, float]
    classes: dict[str, dict[str, float | None]]
    device: str | None
    options: str = ""
    parts: tuple[str, ...] | None = None


@dataclass
class Group:
    """Entries that may stand in one table. `conditions` is None if all are quoted, `paper` if none is."""

    conditions: Conditions | None
    entries: list[Entry] = field(default_factory=list)
    paper: PaperTable | None = None

    def describe(self) -> list[str]:
        """Where the figures come from: a sentence for the measured ones, and one for the quoted ones."""
        sentences = [f"Measured on {self.conditions.describe()}."] if self.conditions else []
        if paper := self.paper:
            data = f"{DATA_NAMES[paper.format]}, split {paper.split}" if paper.images else "Split not stated"
            sentences.append(f"Quoted from {paper.source}, not measured here. {data}; protocol and cap not stated.")
        return sentences


class Column(NamedTuple):
    """`form` is the format of its numbers, and empty for text and marks. In a `ranked` column more is better."""

    title: str
    form: str = ""
    ranked: bool = False


class Row(NamedTuple):
    entry: Entry
    cells: list[Cell]


class Table(NamedTuple):
    """The first column holds the names, and measured rows come before quoted ones."""

    title: str
    group: Group
    columns: list[Column]
    rows: list[Row]
    notes: list[str]


_Field = tuple[Column, Callable[[Entry], Cell]]


def in_papers_order(runs: Sequence[Run], paper: PaperTable | None) -> list[Run]:
    """Runs called after a row or its config, or trained from that, take the row's name and place."""
    rows = paper.rows if paper else ()

    def place(run: Run) -> int:
        names = (name for name in (run.name, run.config) if name)
        return next((index for name in names for index, row in enumerate(rows) if row.is_called(name)), len(rows))

    ordered = sorted(runs, key=place)
    return [replace(run, name=rows[place(run)].name) if place(run) < len(rows) else run for run in ordered]


def group_runs(runs: Sequence[Run], paper: PaperTable | None = None) -> list[Group]:
    """A group for each set of conditions. Quoted figures join one only if it has the paper's whole split."""
    rows = paper.rows if paper else ()
    parts = {row.name: row.parts for row in rows}
    alike: dict[Conditions, list[Run]] = {}
    for run in runs:
        alike.setdefault(run.conditions, []).append(run)
    result = []
    for conditions, members in alike.items():
        entries = [
            Entry(shown.name, False, run.values, run.classes, run.device, run.options, parts.get(run.name))
            for run, shown in zip(members, named_apart(members), strict=True)
        ]
        result.append(Group(conditions, entries))
    if paper and (quoted := [_quote(row, paper) for row in rows if row.quoted or row.classes]):
        home = next((group for group in result if _is_papers(group.conditions, paper)), None)
        if home is None:
            result.append(home := Group(None))
        home.entries += quoted
        home.paper = paper
    return result


def comparison_table(group: Group, title: str, parts: Sequence[str] = (), baseline: str | None = None) -> Table:
    """Scores and costs. An ablation also has a mark for each of `parts`, and the gain over the entry `baseline`."""
    timed = [entry for entry in group.entries if "latency_ms" in entry.values]
    devices = list(dict.fromkeys(entry.device or "an unnamed device" for entry in timed))
    # Quoted figures are set against quoted ones only.
    bases = {entry.quoted: entry.values for entry in group.entries if entry.name == baseline}

    def value(key: str, unit: float = 1) -> Callable[[Entry], Cell]:
        return lambda entry: entry.values[key] / unit if key in entry.values else None

    def gain(key: str) -> Callable[[Entry], Cell]:
        def over_baseline(entry: Entry) -> Cell:
            base = bases.get(entry.quoted, {})
            known = key in base and key in entry.values and entry.name != baseline
            return entry.values[key] - base[key] if known else None

        return over_baseline

    def mark(part: str) -> Callable[[Entry], Cell]:
        return lambda entry: None if entry.parts is None else part in entry.parts

    fields: list[_Field] = [
        *((Column(part), mark(part)) for part in parts),
        (Column("Input (px)", ".0f"), value("size")),
        (Column("Options"), lambda entry: entry.options or None),
        (Column("Epochs", ".0f"), value("epochs")),
        *((Column(key, ".1f", ranked=True), value(key)) for key in ("P", "R", "AP50", "AP75", "AP")),
        *((Column(f"{key} gain", "+.1f"), gain(key)) for key in ("AP50", "AP")),
        (Column("Params (M)", ".2f"), value("params_fused", 1e6)),
        (Column("Unfused (M)", ".2f"), value("params_train", 1e6)),
        (Column("GFLOPs", ".1f"), value("gflops")),
        (Column("Latency (ms)", ".1f"), value("latency_ms")),
        (Column("Device"), lambda entry: entry.device if len(devices) > 1 and entry in timed else None),
    ]
    notes = ["Scores are percent; AP is the mean over IoU 0.50 to 0.95."]
    if bases:
        notes.append(f"Gains are over {baseline}.")
    if any("gflops" in entry.values for entry in group.entries):
        notes.append("GFLOPs are those of the fused network at 640 x 640, whatever the input.")
    if len(devices) > 1:
        notes.append("Latencies on different devices do not compare.")
    elif devices:
        notes.append(f"Latency device: {devices[0]}.")
    if any(not entry.quoted for entry in timed):
        notes.append("Measured latency runs from one decoded image to its boxes.")
    elif group.conditions:
        notes.append("No latency was measured.")
    return _table(title, group, group.entries, fields, notes)


def class_table(group: Group, title: str, key: str) -> Table | None:
    """Each class's `AP` or `AP50`; None if no entry has any."""
    entries = [entry for entry in group.entries if any(key in row for row in entry.classes.values())]
    if not entries:
        return None
    names: dict[str, str] = {}
    for name in (name for entry in entries for name in entry.classes):
        names.setdefault(normalise_name(name), name)
    scores = {
        id(entry): {normalise_name(name): row.get(key) for name, row in entry.classes.items()} for entry in entries
    }

    def of_class(folded: str) -> Callable[[Entry], Cell]:
        return lambda entry: scores[id(entry)].get(folded)

    fields: list[_Field] = [
        (Column("Input (px)", ".0f"), lambda entry: entry.values.get("size")),
        (Column("Options"), lambda entry: entry.options or None),
        (Column("All classes", ".1f", ranked=True), lambda entry: entry.values.get(key)),
        *((Column(name, ".1f", ranked=True), of_class(folded)) for folded, name in names.items()),
    ]
    if not any(entry.quoted for entry in entries):
        group = replace(group, paper=None)
    notes = [f"Scores are {key}, in percent. Classes without objects are left out."]
    return _table(f"{title}: {key} by class", group, entries, fields, notes)


def _table(title: str, group: Group, entries: Sequence[Entry], fields: Sequence[_Field], notes: list[str]) -> Table:
    """Columns with nothing in them are dropped."""
    kept = [(column, get) for column, get in fields if any(get(entry) is not None for entry in entries)]
    rows = [Row(entry, [entry.name, *(get(entry) for _, get in kept)]) for entry in entries]
    if not any("size" in entry.values for entry in entries):
        notes = [*notes, "The input size is not known."]
    notes = [*notes, *(group.paper.notes if group.paper else ())]
    return Table(title, group, [Column("Model"), *(column for column, _ in kept)], rows, notes)


def _quote(row: PaperRow, paper: PaperTable) -> Entry:
    classes: dict[str, dict[str, float | None]] = {name: {"AP50": score} for name, score in row.classes.items()}
    return Entry(row.name, True, row.quoted, classes, paper.device, parts=row.parts)


def _is_papers(conditions: Conditions | None, paper: PaperTable) -> bool:
    keys = ("format", "split", "images", "protocol")
    return conditions is not None and all(getattr(conditions, key) == getattr(paper, key) for key in keys)
