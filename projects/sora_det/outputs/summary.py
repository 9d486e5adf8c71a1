"""Counts per class, for each source and for a whole job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec

from sora_det.common.names import one_line
from sora_det.inference.gps import Position
from sora_det.inference.sources import Source
from sora_det.media.locations import public_name
from sora_det.outputs.journal import Journal


class SourceSummary(msgspec.Struct, omit_defaults=True):
    """One source.

    Attributes:
        counts: boxes by class, most first; for video, over all frames.
        distinct: tracked objects, each under the class that scored most over its frames.
    """

    source: str
    image_id: str
    status: Literal["done", "failed", "stopped"]
    counts: dict[str, int]
    width: int | None = None
    height: int | None = None
    gps: Position | None = None
    frames: int | None = None
    distinct: dict[str, int] | None = None
    error: str | None = None


class Summary(msgspec.Struct):
    """What `predict` returns, and what `summary.json` holds.

    Attributes:
        counts, distinct: sums over the sources. `distinct` is None without tracking.
        errors: one message for each source that could not be found, read or written as asked.
    """

    counts: dict[str, int]
    distinct: dict[str, int] | None
    errors: list[str]
    sources: list[SourceSummary]

    @classmethod
    def of(cls, sources: list[SourceSummary], problems: list[str]) -> Summary:
        tracked = [each.distinct for each in sources if each.distinct is not None]
        errors = [*problems, *(each.error for each in sources if each.error)]
        return cls(_total(each.counts for each in sources), _total(tracked) if tracked else None, errors, sources)

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def table(self) -> str:
        rows = [("class", "boxes", "distinct")]
        distinct = self.distinct or {}
        rows += [(one_line(name), f"{count:,}", f"{distinct.get(name, 0):,}") for name, count in self.counts.items()]
        rows += [("all", f"{sum(self.counts.values()):,}", f"{sum(distinct.values()):,}")]
        width = max(len(row[0]) for row in rows)
        shown = 2 if self.distinct is None else 3
        return "\n".join(row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:shown]) for row in rows)


def summarise(source: Source, journal: Journal, classes: tuple[str, ...]) -> SourceSummary:
    counts: Counter[int] = Counter()
    votes: defaultdict[int, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    tracked = False
    for part in journal.parts():
        counts.update(part.labels)
        tracked |= part.track_ids is not None
        for track, label, score in zip(part.track_ids or (), part.labels, part.scores, strict=False):
            if track > 0:
                votes[track][label] += score
    distinct = Counter(classes[max(scores, key=scores.__getitem__)] for scores in votes.values())
    begin, end = journal.begin, journal.end
    return SourceSummary(
        source=public_name(source.location),
        image_id=source.name,
        status="failed" if end and end.error else "done" if end and end.complete else "stopped",
        counts=_total({classes[label]: count} for label, count in counts.items()),
        width=begin.width if begin else None,
        height=begin.height if begin else None,
        gps=begin.gps if begin else None,
        frames=journal.count if source.is_video else None,
        distinct=_total([distinct]) if tracked else None,
        error=end.error if end else None,
    )


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total.most_common())
