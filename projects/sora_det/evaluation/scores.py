"""The result of scoring, and how it is printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sora_det.common.names import aligned
from sora_det.evaluation.rules import RULES

# COCO's ranges of area, in pixels of the original image. Both ends belong to a range.
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
SIZE_LABELS = {"small": "small (to 32 px)", "medium": "medium (32 to 96 px)", "large": "large (from 96 px)"}

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Scores:
    """One protocol's scores for one split, in percent.

    Attributes:
        max_detections: the cap that was applied; None if every detection counted.
        summary: `AP`, `AP50`, `AP75` and whatever else the protocol has.
        per_class: by class name, the number of `objects` and the summary's keys, which are None without objects.
        per_size: by `small`, `medium` and `large`, likewise `objects`, `AP`, `AP50` and `AP75`.
        curves: by name of a class with objects, precision from 0 to 1 at IoU 0.5, at 101 recalls from 0 to 1.
        confidence: the threshold at which the classes' mean F1 peaks.
        notes: what a reader of these scores should know.
    """

    protocol: str
    max_detections: int | None
    summary: dict[str, float]
    per_class: dict[str, Row]
    per_size: dict[str, Row]
    curves: dict[str, np.ndarray]
    confidence: float
    notes: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        """The key of the summary that this protocol's benchmark ranks by."""
        return RULES[self.protocol].headline

    def describe(self) -> str:
        """The protocol and cap, to be shown beside any of these scores."""
        rules = RULES[self.protocol]
        return f"{self.protocol} ({rules.method}), {describe_cap(self.protocol, self.max_detections)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol,
            "max_detections": self.max_detections,
            **self.summary,
            "per_class": self.per_class,
            "per_size": self.per_size,
        }

    def table(self) -> str:
        """The summary, classes and sizes as aligned text."""
        keys = list(self.summary)
        total = {"objects": sum(row["objects"] for row in self.per_class.values()), **self.summary}
        groups = [[("all", total)], self.per_class.items(), [(SIZE_LABELS[k], v) for k, v in self.per_size.items()]]
        lines = [["", "objects", *keys]]
        for group in groups:
            lines += [[_printable(name), *cells(row, keys)] for name, row in group] + [[""] * len(lines[0])]
        return "\n".join([f"Protocol: {self.describe()}", "", *aligned(lines[:-1], gap=2)])


def describe_cap(protocol: str, cap: int | None) -> str:
    unit = "image and class" if RULES[protocol].capping == "best of each class" else "image"
    return f"at most {cap} detections per {unit}" if cap else "no cap on detections"


def cells(row: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    """A row's count and scores as text: a dash where there was nothing to find, blank where it has no such score."""
    return [f"{row['objects']:,}", *("" if k not in row else "-" if row[k] is None else f"{row[k]:.2f}" for k in keys)]


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
