"""What was noticed while reading a data set: files that are not used, and choices that were made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from sora_det.common.names import for_terminal

MAX_EXAMPLES = 10


@dataclass(frozen=True)
class Note:
    """`count` cases of one `kind`, and the first few of them.

    Attributes:
        splits: the splits that it concerns; none for the data set as a whole.
        problem: False if it only says how the data was read.
    """

    kind: str
    splits: tuple[str, ...]
    count: int
    message: str
    examples: tuple[str, ...]
    problem: bool = True

    def heading(self) -> str:
        """The count follows the message's first sentence; the rest is advice."""
        where = f"{' and '.join(self.splits)}: " if self.splits else ""
        what, stop, advice = self.message.partition(". ")
        if not self.examples:
            return where + self.message
        return f"{where}{what[:1].upper()}{what[1:]}: {self.count:,}{stop}{advice}"

    def line(self) -> str:
        first = f" ({self.examples[0]}{', ...' if len(self.examples) > 1 else ''})" if self.examples else ""
        return for_terminal(self.heading() + first)


class Notes:
    """Collects notes, and merges those that say the same."""

    def __init__(self) -> None:
        self._notes: dict[tuple[object, ...], Note] = {}

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes.values())

    def add(
        self,
        kind: str,
        message: str,
        cases: Sequence[str],
        *,
        count: int | None = None,
        split: str | None = None,
        problem: bool = True,
    ) -> None:
        """Note some files, or `count` rows in them. Does nothing if there are none."""
        if cases:
            splits = (split,) if split else ()
            note = Note(kind, splits, count or len(cases), message, tuple(cases[:MAX_EXAMPLES]), problem)
            if old := self._notes.get(key := (kind, splits, message)):
                examples = tuple(dict.fromkeys(old.examples + note.examples))[:MAX_EXAMPLES]
                note = replace(old, count=old.count + note.count, examples=examples)
            self._notes[key] = note

    def say(self, kind: str, message: str) -> None:
        """Note how the data was read."""
        self._notes[kind, message] = Note(kind, (), 1, message, (), problem=False)
