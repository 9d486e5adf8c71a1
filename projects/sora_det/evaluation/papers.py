"""The papers' tables: the figures that they print, and the config that stands for each row."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import msgspec

from sora_det.common.errors import UserError


class PaperRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One detector in a paper's table.

    Attributes:
        config: the shipped config that trains this row; None for a detector that we do not have.
        recipe: a shipped config whose input size and training settings replace those of `config`.
        parts: those of the table's `parts` that this row has.
        quoted: what the paper gives, under the keys of a run's record.
        classes: the AP50 that it gives for each class.
    """

    name: str
    config: str | None = None
    recipe: str | None = None
    parts: tuple[str, ...] = ()
    quoted: dict[str, float] = {}
    classes: dict[str, float] = {}

    def is_called(self, name: str) -> bool:
        return name.casefold() in (self.name.casefold(), self.config)


class PaperTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One table of a paper.

    Attributes:
        source: the paper and table, as cited beside its figures.
        format, split, protocol: what we test on, and how we score it.
        images: the size of that split, where the paper says that its figures come from it.
        parts: what an ablation switches on and off. Its first row is the baseline.
        per_class: the paper's table has a column for each class.
        device: what the paper's latencies were taken on.
        notes: what a reader of the quoted figures should know.
    """

    source: str
    title: str
    format: str
    split: str
    rows: tuple[PaperRow, ...]
    protocol: str = "ultralytics"
    images: int | None = None
    parts: tuple[str, ...] = ()
    per_class: bool = False
    device: str | None = None
    notes: tuple[str, ...] = ()


@cache
def paper_tables() -> dict[str, PaperTable]:
    return msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes(), type=dict[str, PaperTable])


def paper_table(name: str) -> PaperTable:
    if name not in paper_tables():
        raise UserError(f"There is no paper table {name!r}. Choose one of {', '.join(paper_tables())}.")
    return paper_tables()[name]
