"""The summary of a job: counts per class, source and zone, each source's scale, and what to label next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from sora_det.common.names import aligned, one_line
from sora_det.evaluation.intervals import COVERAGE, Calibration, count_interval
from sora_det.inference.execution import Execution
from sora_det.media.camera import Position
from sora_det.media.locations import public_name
from sora_det.outputs.journal import StoredScale
from sora_det.outputs.results import SourceResult

Calibrations = Mapping[str, Calibration | None]
"""By class name; empty where validation says nothing of a job's counts."""

_RANKED = 100
_PRINTED_SCALES, _PRINTED_ZONES, _PRINTED_RANKED = 10, 20, 5


class SourceSummary(msgspec.Struct, omit_defaults=True):
    """One source.

    Attributes:
        counts: boxes by class, most first; for video, over all frames.
        distinct: tracked objects, each under the class that scored most over its frames.
        scale: at which it was searched, and why; for video, its first frame.
        doubt: the sum of one minus each box's score, which grows with the corrections that an image needs.
        unplaced: why its objects have no ground positions, although the file says where it is.
        skipped: the share of its area that was skipped as empty.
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
    scale: StoredScale | None = None
    doubt: float | None = None
    unplaced: str | None = None
    skipped: float | None = None


class ZoneSummary(msgspec.Struct):
    """One polygon of `--zones`.

    Attributes:
        interval: of `count`, the total of all classes.
        area_ha, covered: the part that was searched, in hectares and as a share of the polygon.
        per_ha: `count` per hectare of that part.
    """

    zone: str
    count: int
    counts: dict[str, int]
    interval: tuple[int, int] | None
    area_ha: float
    covered: float
    per_ha: float | None


class Summary(msgspec.Struct):
    """What `predict` returns, and what `summary.json` holds.

    Attributes:
        counts, distinct: sums over the sources. `distinct` is None without tracking.
        errors: one message for each source that could not be found, read or written as asked.
        intervals: by class, the least and most objects that its count stands for, where validation tells.
        label_next: the images most worth labelling, by falling `doubt`.
        executions: how each network ran, and why.
        skipped: the share of all the network's input that was skipped as empty.
    """

    counts: dict[str, int]
    distinct: dict[str, int] | None
    errors: list[str]
    sources: list[SourceSummary]
    intervals: dict[str, tuple[int, int]] = {}
    zones: list[ZoneSummary] = []
    label_next: list[str] = []
    executions: list[Execution] = []
    skipped: float = 0.0

    @classmethod
    def of(
        cls,
        sources: list[SourceSummary],
        problems: list[str],
        calibrations: Calibrations,
        zones: Sequence[ZoneSummary] = (),
        executions: Sequence[Execution] = (),
    ) -> Summary:
        counts = _total(each.counts for each in sources)
        tracked = [each.distinct for each in sources if each.distinct is not None]
        intervals = {name: count_interval(count, calibrations.get(name)) for name, count in counts.items()}
        doubtful = sorted((each for each in sources if each.doubt), key=lambda each: -(each.doubt or 0))
        return cls(
            counts=counts,
            distinct=_total(tracked) if tracked else None,
            errors=[*problems, *(each.error for each in sources if each.error)],
            sources=sources,
            intervals={name: interval for name, interval in intervals.items() if interval},
            zones=list(zones),
            label_next=[each.source for each in doubtful[:_RANKED]],
            executions=list(executions),
            skipped=_skipped_share(sources),
        )

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def table(self) -> str:
        """The counts per class."""
        columns = [["class", *map(one_line, self.counts), "all"], ["count", *self._column(self.counts)]]
        if self.distinct is not None:
            columns[1][0] = "boxes"
            columns.append(["distinct", *self._column(self.distinct)])
        if self.intervals:
            intervals = [self.intervals.get(name) for name in self.counts]
            columns.append([_INTERVAL_TITLE, *map(_span, intervals), _span(_added(intervals))])
        return "\n".join(aligned(list(zip(*columns, strict=True)), 4))

    def report(self) -> str:
        """All that the command prints."""
        sections = [self.table(), self._zone_table(), "\n".join(map(one_line, self._notes()))]
        return "\n\n".join(filter(None, sections))

    def _column(self, counts: Mapping[str, int]) -> list[str]:
        return [f"{count:,}" for count in (*(counts.get(name, 0) for name in self.counts), sum(counts.values()))]

    def _zone_table(self) -> str:
        rows = [("zone", "count", "per ha", "ha searched", "covered", _INTERVAL_TITLE)]
        for zone in self.zones[:_PRINTED_ZONES]:
            count, density = ("-", "-") if zone.per_ha is None else (f"{zone.count:,}", f"{zone.per_ha:,.1f}")
            hectares = f"{zone.area_ha:,.3f}"
            rows.append((one_line(zone.zone), count, density, hectares, f"{zone.covered:.0%}", _span(zone.interval)))
        shown = None if any(zone.interval for zone in self.zones) else -1
        lines = aligned([row[:shown] for row in rows], 4) + _more(len(self.zones) - _PRINTED_ZONES, "zones")
        return "\n".join(lines) if self.zones else ""

    def _notes(self) -> list[str]:
        """Sources that were searched alike share a line."""
        alike: dict[str, list[str]] = {}
        for each in self.sources:
            if scale := each.scale:
                gsd = f", {scale.gsd:.3g} m per pixel" if scale.gsd and "per pixel" not in scale.reason else ""
                alike.setdefault(f"zoom {scale.zoom:.3g}{gsd}: {scale.reason}", []).append(each.source)
        groups = sorted(alike.items(), key=lambda group: -len(group[1]))
        lines = [f"Scale of {_some(names)}: {text}" for text, names in groups[:_PRINTED_SCALES]]
        lines += _more(sum(len(names) for _, names in groups[_PRINTED_SCALES:]), "sources at other scales")
        if self.skipped:
            lines.append(f"Skipped as empty: {self.skipped:.0%} of the area. --no-skip searches all of it.")
        lines += [f"Ran {each}" for each in dict.fromkeys(self.executions)]
        if unplaced := [each.unplaced for each in self.sources if each.unplaced and each.unplaced != each.error]:
            lines.append(f"No ground positions for {len(unplaced):,} source(s). {unplaced[0]}")
        if len(self.label_next) > 1:
            lines.append(f"Most worth labelling next: {', '.join(self.label_next[:_PRINTED_RANKED])}")
        return lines


_INTERVAL_TITLE = f"{COVERAGE:.0%} interval"


def summarise(result: SourceResult, unplaced: str | None = None) -> SourceSummary:
    source, journal = result.source, result.journal
    counts: Counter[int] = Counter()
    doubt, skipped, tracked = 0.0, 0.0, False
    for part in journal.parts():
        counts.update(part.labels)
        doubt += len(part.scores) - sum(part.scores)
        skipped += part.skipped
        tracked |= part.track_ids is not None
    begin, end = journal.begin, journal.end
    return SourceSummary(
        source=public_name(source.location),
        image_id=source.name,
        status="failed" if result.error else "done" if end and end.complete else "stopped",
        counts=named_counts(counts, result.classes),
        width=begin.width if begin else None,
        height=begin.height if begin else None,
        gps=begin.gps if begin else None,
        frames=journal.count if source.is_video else None,
        distinct=named_counts(Counter(result.track_labels().values()), result.classes) if tracked else None,
        error=result.error,
        scale=journal.scale,
        doubt=round(doubt, 2) if result.searched else None,
        unplaced=unplaced,
        skipped=round(skipped / journal.count, 4) if skipped else None,
    )


def _skipped_share(sources: Sequence[SourceSummary]) -> float:
    """Each source weighs as much as the pixels that it gives the network."""
    shares = [
        (each.skipped or 0, each.width * each.height * each.scale.zoom**2 * (each.frames or 1))
        for each in sources
        if each.width and each.height and each.scale
    ]
    total = sum(pixels for _, pixels in shares)
    return round(sum(share * pixels for share, pixels in shares) / total, 4) if total else 0.0


def named_counts(counts: Mapping[int, int], classes: Sequence[str]) -> dict[str, int]:
    """By class name, most first, without zeros."""
    return _total({classes[label]: count} for label, count in counts.items() if count)


def total_interval(counts: Mapping[str, int], calibrations: Calibrations) -> tuple[int, int] | None:
    """The interval of the counted classes together; with no object at all, that of every class's count of 0."""
    counts = counts or dict.fromkeys(calibrations, 0)
    return _added([count_interval(count, calibrations.get(name)) for name, count in counts.items()])


def _added(intervals: Sequence[tuple[int, int] | None]) -> tuple[int, int] | None:
    """The ends are added, since the classes' errors go together. None if a class has no interval."""
    known = [interval for interval in intervals if interval]
    if not known or len(known) < len(intervals):
        return None
    return sum(low for low, _ in known), sum(high for _, high in known)


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total.most_common())


def _span(interval: tuple[int, int] | None) -> str:
    return f"{interval[0]:,} to {interval[1]:,}" if interval else "-"


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _more(count: int, what: str) -> list[str]:
    return [f"... and {count:,} more {what}, in summary.json"] if count > 0 else []
