"""Showing users' class and file names as the text that they are, in terminals, plots and spreadsheets."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# In many countries a spreadsheet starts a cell at each semicolon, and then takes no notice of quotes.
_FORMULA_START = re.compile(r'(^|[;\t\r\n])(?=[\s"]*[=+\-@])')


def one_line(text: str) -> str:
    """Line breaks and other control characters become spaces."""
    return "".join(letter if letter.isprintable() else " " for letter in text).strip()


def for_terminal(text: str) -> str:
    """Spell out what could move the cursor, recolour or reorder text. Tabs and line breaks stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


@lru_cache(4096)
def for_spreadsheet(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run as a formula."""
    return _FORMULA_START.sub(r"\1'", text)


def _width(text: str) -> int:
    """Columns in a terminal."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def aligned(rows: Sequence[Sequence[str]], gap: int) -> list[str]:
    """A table's lines for a terminal: names on the left, and then numbers set right, `gap` columns apart."""
    first, *others = (max(map(_width, column)) for column in zip(*rows, strict=True))
    return [
        (name + " " * (first - _width(name)) + "".join(map(str.rjust, cells, (gap + n for n in others)))).rstrip()
        for name, *cells in rows
    ]


def normalise_name(name: str) -> str:
    """The form in which names are compared: without letter case, and however accents and spaces are encoded."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()
