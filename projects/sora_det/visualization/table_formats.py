"""A table as Markdown, CSV or LaTeX. Each format marks quoted rows, and keeps names as text."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from sora_det.common.names import for_spreadsheet, one_line
from sora_det.evaluation.runs import DATA_NAMES
from sora_det.evaluation.tables import Cell, Row, Table

_LATEX_COLUMNS = 16
_LATEX_LETTERS = {
    **{letter: f"\\{letter}" for letter in "#$%&_{}"},
    # The end of a row would take these as its arguments.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    **{letter: letter for letter in "ßøØæÆœŒłŁ"},
}
_LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327", "`'^~=u.\"rvc", strict=True)
)


def markdown(table: Table) -> str:
    head, *body = _grid(table, _Style(_markdown_text, "**{}**", "*{}*", "†", "✓"))
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    numeric = [bool(column.form) for column in table.columns]
    rule = ["-" * (width - 1) + (":" if right else "-") for width, right in zip(widths, numeric, strict=True)]
    lines = [f"### {_markdown_text(table.title)}", ""]
    for cells in (head, rule, *body):
        padded = (c.rjust(w) if right else c.ljust(w) for c, w, right in zip(cells, widths, numeric, strict=True))
        lines.append(f"| {' | '.join(padded)} |")
    notes = [*_sources(table, _markdown_text, "†"), " ".join(map(_markdown_text, table.notes))]
    return "\n\n".join(["\n".join(lines), *notes]) + "\n"


def latex(table: Table) -> str:
    """A `table` environment that needs only graphicx. A very wide one is cut into blocks that repeat the names."""
    head, *body = _grid(table, _Style(_latex_text, r"\textbf{{{}}}", r"\textit{{{}}}", r"$^\dagger$", r"$\surd$"))
    lines = [r"% Needs \usepackage{graphicx}.", r"\begin{table}[htbp]", r"\centering\setlength{\tabcolsep}{3pt}"]
    lines.append(rf"\caption{{{_latex_text(table.title)}}}\smallskip")
    blocks = -(-(len(head) - 1) // _LATEX_COLUMNS) or 1
    step = -(-(len(head) - 1) // blocks) or 1
    for start in range(1, max(len(head), 2), step):
        shown = [0, *range(start, min(start + step, len(head)))]
        alignment = "l" + "".join("r" if table.columns[index].form else "c" for index in shown[1:])
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
        sections = groupby(zip(table.rows, body, strict=True), lambda pair: pair[0].entry.quoted)
        for section in ([head], *([cells for _, cells in pairs] for _, pairs in sections)):
            lines += [*(" & ".join(cells[index] for index in shown) + r" \\" for cells in section), r"\hline"]
        lines += [r"\end{tabular}}\par\smallskip"]
    notes = [*_sources(table, _latex_text, r"$^\dagger$"), " ".join(map(_latex_text, table.notes))]
    lines += [r"\parbox{\linewidth}{\footnotesize\raggedright", "\\par\n".join(notes) + "}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def comma_separated(table: Table) -> str:
    """A header and rows only: each row carries its source and conditions. Numbers keep four decimals."""
    facts = [_facts(table, row) for row in table.rows]
    lines: list[list[Any]] = [[table.columns[0].title, *facts[0], *(column.title for column in table.columns[1:])]]
    lines += ([row.cells[0], *known.values(), *row.cells[1:]] for row, known in zip(table.rows, facts, strict=True))
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_csv_cell, line) for line in lines)
    return text.getvalue()


def as_data(table: Table) -> dict[str, Any]:
    """For JSON. A row's `cells` follow `columns`."""
    return {
        "title": table.title,
        "columns": [column.title for column in table.columns],
        "rows": [
            {**{key.lower().replace(" ", "_"): fact for key, fact in _facts(table, row).items()}, "cells": row.cells}
            for row in table.rows
        ],
        "notes": [*table.group.describe(), *table.notes],
    }


WRITERS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "markdown": (".md", markdown),
    "csv": (".csv", comma_separated),
    "latex": (".tex", latex),
}
"""By format, the files' suffix and the function that writes them."""


class _Style(NamedTuple):
    text: Callable[[str], str]
    best: str
    quoted: str
    dagger: str
    tick: str


def _grid(table: Table, style: _Style) -> list[list[str]]:
    """The header and rows as marked-up text. The best measured score of a column is bold, unless all are equal."""
    columns = []
    for index, column in enumerate(table.columns):
        cells = [_shown(row.cells[index], column.form, style) for row in table.rows]
        pairs = list(zip(table.rows, cells, strict=True))
        rivals = {cell for row, cell in pairs if column.ranked and not row.entry.quoted and cell != "-"}
        best = max(rivals, key=float) if len(rivals) > 1 else None
        columns.append([style.text(column.title)])
        for row, cell in pairs:
            if row.entry.quoted and (index == 0 or isinstance(row.cells[index], float)):
                cell = style.quoted.format(cell) + (style.dagger if index == 0 else "")
            elif cell == best:
                cell = style.best.format(cell)
            columns[-1].append(cell)
    return [list(row) for row in zip(*columns, strict=True)]


def _shown(cell: Cell, form: str, style: _Style) -> str:
    if isinstance(cell, bool):
        return style.tick * cell
    return "-" if cell is None else style.text(cell) if isinstance(cell, str) else format(cell, form)


def _sources(table: Table, text: Callable[[str], str], dagger: str) -> list[str]:
    sentences = list(map(text, table.group.describe()))
    if table.group.paper:
        sentences[-1] = f"{dagger} {sentences[-1]}"
    return sentences


def _facts(table: Table, row: Row) -> dict[str, Any]:
    keys = ("Source", "Data", "Split", "Images", "Protocol", "Cap", "Latency device")
    paper, measured = table.group.paper, table.group.conditions
    if row.entry.quoted and paper:
        data = (DATA_NAMES[paper.format], paper.split, paper.images) if paper.images else ("not stated",) * 2 + (None,)
        values = (f"quoted: {paper.source}", *data, "not stated", None)
    else:
        assert measured
        values = ("measured", measured.data, measured.split, measured.images, measured.protocol, measured.cap)
    return dict(zip(keys, (*values, row.entry.device if "latency_ms" in row.entry.values else None), strict=True))


def _csv_cell(cell: Cell) -> Cell:
    if isinstance(cell, str):
        return for_spreadsheet(one_line(cell))
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else round(cell, 4)
    return int(cell) if isinstance(cell, bool) else cell


def _markdown_text(text: str) -> str:
    """Every dialect reads a character reference as text. An underscore inside a word needs none."""
    special = r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda detections: f"&#{ord(detections[0])};", one_line(text))


def _latex_text(text: str) -> str:
    letters = map(_latex_letter, unicodedata.normalize("NFC", one_line(text)))
    return re.sub(r"([-',])(?=\1)", r"\1{}", "".join(letters))  # doubled, these would join into one sign


def _latex_letter(letter: str) -> str:
    if letter.isascii() or letter in _LATEX_LETTERS:
        return _LATEX_LETTERS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    # pdfLaTeX stops at a letter that it has no font for; XeLaTeX and LuaLaTeX take any.
    return rf"{{\ifdefined\Umathchar {letter}\else[U+{ord(letter):04X}]\fi}}"
