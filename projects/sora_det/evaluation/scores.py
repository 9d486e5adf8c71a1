"""The result of scoring, and how it is printed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sora_det.common.names import aligned
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.points import Radius
from sora_det.evaluation.rules import RULES

# COCO's ranges of area, in pixels of the original image. Both ends belong to a range.
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
SIZE_LABELS = {"small": "small (to 32 px)", "medium": "medium (32 to 96 px)", "large": "large (from 96 px)"}

COUNT_COLUMNS = {
    "detected": "detected",
    "count_error": "error %",
    "MAE": "MAE",
    "P": "P",
    "R": "R",
    "threshold": "threshold",
}
_FORMATS = {"objects": ",", "detected": ",", "count_error": "+.1f", "threshold": ".3f"}

Row = dict[str, Any]


@dataclass(frozen=True)
class Counts:
    """How well a detector counts at its thresholds.

    Attributes:
        summary: for all classes together, the numbers of `objects` and `detected`; `P`, `R`, `F1` and the signed
            `count_error` of the total, in percent; and `MAE`, the mean absolute error of an image's count.
        per_class: the same by class name, with the `threshold`. A share of nothing is None.
    """

    summary: Row
    per_class: dict[str, Row]

    def to_json(self) -> dict[str, Any]:
        return {**self.summary, "per_class": self.per_class}

    def table(self) -> str:
        return _table(COUNT_COLUMNS, [[("all", self.summary)], self.per_class.items()])


@dataclass(frozen=True, eq=False)
class Scores:
    """One protocol's scores for one split, in percent.

    Attributes:
        max_detections: the cap that was applied; None if every detection counted.
        summary: `AP`, `AP50`, `AP75` and whatever else the protocol has. For points, `P`, `R`, `F1` and `RMSE`, which
            is in the radius' unit, and NaN without a pair.
        per_class: by class name, the number of `objects` and the summary's keys, which are None without objects.
        per_size: by `small`, `medium` and `large`, likewise `objects`, `AP`, `AP50` and `AP75`. Empty for points.
        curves: by name of a class with objects, precision from 0 to 1 at 101 recalls from 0 to 1. Boxes match at an
            IoU of 0.5.
        confidence: the threshold at which the classes' mean F1 peaks; for points, the lowest of `thresholds`.
        notes: what a reader of these scores should know.
        radius, thresholds: those that points were scored at.
        counts: the counts that `predict` would give, where they were measured.
    """

    protocol: str
    max_detections: int | None
    summary: dict[str, float]
    per_class: dict[str, Row]
    per_size: dict[str, Row]
    curves: dict[str, np.ndarray]
    confidence: float
    notes: tuple[str, ...] = ()
    radius: Radius | None = None
    thresholds: tuple[float, ...] = ()
    counts: Counts | None = None

    @property
    def headline(self) -> str:
        """The key of the summary that this protocol's benchmark ranks by."""
        return "F1" if self.protocol == POINTS else RULES[self.protocol].headline

    @property
    def fitness(self) -> float:
        """The number by which training chooses its best weights."""
        if self.protocol == POINTS:
            return self.summary["F1"]
        return 0.9 * self.summary["AP"] + 0.1 * self.summary["AP50"]

    def describe(self) -> str:
        """The protocol and its settings, to be shown beside any of these scores."""
        if self.radius:
            return f"{POINTS} (paired one to one within {self.radius}), RMSE in {self.radius.unit}"
        return f"{self.protocol} ({RULES[self.protocol].method}), {describe_cap(self.protocol, self.max_detections)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol,
            "max_detections": self.max_detections,
            **({"radius": self.radius.value, "unit": self.radius.unit} if self.radius else {}),
            **{key: None if math.isnan(value) else value for key, value in self.summary.items()},
            "per_class": self.per_class,
            "per_size": self.per_size,
            **({"counts": self.counts.to_json()} if self.counts else {}),
        }

    def table(self) -> str:
        """The summary, classes, sizes and counts as aligned text."""
        total = {"objects": sum(row["objects"] for row in self.per_class.values()), **self.summary}
        groups = [[("all", total)], self.per_class.items(), [(SIZE_LABELS[k], v) for k, v in self.per_size.items()]]
        parts = [f"Protocol: {self.describe()}", _table({key: key for key in self.summary}, groups)]
        if self.counts:
            parts += ["Counts (MAE: the mean error in one image, in objects)", self.counts.table()]
        return "\n\n".join(parts)


def describe_cap(protocol: str, cap: int | None) -> str:
    if not cap:
        return "no cap on detections"
    return f"at most {cap} detections per image{' and class' * (RULES[protocol].capping == 'best of each class')}"


def cells(row: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """A row's count and scores as text: a dash where there was nothing to find, blank where it has no such score."""
    return [cell(key, row[key]) if key in row else "" for key in ("objects", *keys)]


def cell(key: str, value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else format(value, _FORMATS.get(key, ".2f"))


def _table(columns: Mapping[str, str], groups: Sequence[Iterable[tuple[str, Row]]]) -> str:
    lines = [["", "objects", *columns.values()]]
    for group in filter(None, groups):
        lines += [[_printable(name), *cells(row, columns)] for name, row in group] + [[""] * len(lines[0])]
    return "\n".join(aligned(lines[:-1], gap=2))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
