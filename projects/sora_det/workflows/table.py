"""Tables and plots from finished runs. Nothing here imports torch."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.evaluation.papers import PaperTable, paper_table
from sora_det.evaluation.runs import Conditions, Run, RunSource, named_apart, read_runs
from sora_det.evaluation.tables import Group, Table, class_table, comparison_table, group_runs, in_papers_order
from sora_det.visualization.table_formats import WRITERS

logger = logging.getLogger("sora_det")

MAX_RUNS = 500

_LISTING = ".sora-det-table"


class Tables(NamedTuple):
    """`main` holds the table that was asked for, once for each set of conditions."""

    main: list[Table]
    files: list[Path]


def make_tables(
    runs: Sequence[RunSource],
    *,
    out: str | Path | None = None,
    paper: str | None = None,
    protocol: str | None = None,
    formats: Sequence[str] = tuple(WRITERS),
    ablation: bool = False,
    per_class: bool = False,
    notes: Sequence[str] = (),
) -> Tables:
    """Set runs side by side. With `out`, that folder gets every table in each of `formats`, and the plots.

    Args:
        runs: folders that `train`, `test` or `score --out` wrote.
        paper: one of `paper_tables()`, for its layout, its protocol and its quoted figures.
        protocol: by default the paper's, else each run's own.
        ablation: add each run's gain over the first.
        per_class: the main table is that of AP50 by class.
        notes: sentences to put under the measured figures.
    """
    if not runs and paper is None:
        raise UserError("There is nothing to put in a table. Name some runs' folders, or a table with --paper.")
    if len(runs) > MAX_RUNS:
        raise UserError(f"{len(runs):,} runs were named, and a table takes {MAX_RUNS}. Name fewer.")
    if unknown := set(formats) - set(WRITERS):
        raise UserError(f"There is no format {unknown.pop()!r}. Choose from {', '.join(WRITERS)}.")
    source = paper_table(paper) if paper else None
    read = in_papers_order(read_runs(runs, protocol or (source.protocol if source else None)), source)
    groups = group_runs(read, source)
    if not groups:
        raise UserError(f"--paper {paper}: none of its figures is known. Name some runs' folders too.")
    _explain(groups)

    tables: dict[str, Table] = {}
    main = []
    for number, group in enumerate(groups, 1):
        made = _tables(group, source, ablation)
        if group.conditions:
            made = {stem: table._replace(notes=[*table.notes, *notes]) for stem, table in made.items()}
        wants_classes = per_class or (source is not None and source.per_class)
        main.append(made["classes_ap50"] if wants_classes and "classes_ap50" in made else next(iter(made.values())))
        tables |= {stem + _suffix(group, number): table for stem, table in made.items()}
    if out is None:
        return Tables(main, [])
    texts = {stem + WRITERS[f][0]: WRITERS[f][1](table).encode() for stem, table in tables.items() for f in formats}
    plots = _plots(groups, read, ("png", "pdf") if "latex" in formats else ("png",))
    files = _replace_files(Path(out).expanduser(), {**texts, **dict(plots)})
    logger.info("Wrote %d tables and plots to %s.", len(files), out)
    return Tables(main, files)


def _explain(groups: Sequence[Group]) -> None:
    measured = [group for group in groups if group.conditions]
    if len(measured) > 1:
        logger.warning("The runs differ in data, split or protocol, so they go into %d tables:", len(measured))
        for group in measured:
            logger.warning("  %s %s", group.describe()[0], [entry.name for entry in group.entries if not entry.quoted])
    if measured and groups[-1].conditions is None:
        logger.info("The quoted figures get their own table: they are not known to share the runs' split and protocol.")


def _tables(group: Group, paper: PaperTable | None, ablation: bool) -> dict[str, Table]:
    """By the stem of their files."""
    parts = paper.parts if paper else ()
    baseline = paper.rows[0].name if paper and parts else group.entries[0].name if ablation else None
    kind = "ablation" if baseline else "comparison"
    title = paper.title if paper else kind.title()
    if group.conditions is None:
        title += " (quoted)"
    tables = {
        kind: comparison_table(group, title, parts, baseline) if any(e.values for e in group.entries) else None,
        **{f"classes_{key.lower()}": class_table(group, title, key) for key in ("AP50", "AP")},
    }
    return {stem: table for stem, table in tables.items() if table}


def _suffix(group: Group, number: int) -> str:
    return "_quoted" if group.conditions is None else f"_{number}" * (number > 1)


def _plots(groups: Sequence[Group], runs: Sequence[Run], kinds: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    from sora_det.visualization.comparison_plots import encode, plot_curves, plot_latency, plot_parameters

    figures = {}
    for number, group in enumerate(groups, 1):
        figures[f"parameters{_suffix(group, number)}"] = plot_parameters(group)
        figures[f"latency{_suffix(group, number)}"] = plot_latency(group)
    validated: dict[Conditions, list[Run]] = {}
    for run in runs:
        if run.training:
            validated.setdefault(run.training.conditions, []).append(run)
    for number, members in enumerate(validated.values(), 1):
        figures["curves" + f"_{number}" * (number > 1)] = plot_curves(named_apart(members))
    return ((f"{stem}.{kind}", encode(figure, kind)) for stem, figure in figures.items() if figure for kind in kinds)


def _replace_files(folder: Path, contents: dict[str, bytes]) -> list[Path]:
    """Replace all that an earlier call wrote, so that no stale table stays beside the new ones, and nothing else."""
    listing = folder / _LISTING
    earlier = set(listing.read_text(errors="replace").split()) if listing.is_file() else set()
    for name in contents:
        if (folder / name).exists() and name not in earlier:
            raise UserError(
                f"{folder / name}: was not written by `sora-det table`, and would be lost. Choose another --out."
            )
    write_file(listing, "\n".join(sorted({*earlier, *contents})))
    for name, content in contents.items():
        write_file(folder / name, content)
    for path in folder.iterdir():
        if path.name in earlier and path.name not in contents and path.is_file():
            path.unlink()
    write_file(listing, "\n".join(contents))
    return [folder / name for name in contents]
