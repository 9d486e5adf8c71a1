"""The layout of the report's line charts. They are drawn as SVG, so the browser sets names in any script."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sora_det.evaluation.curves import RECALLS
from sora_det.evaluation.scores import Scores

WIDTH, HEIGHT = 400, 240  # of the area inside the axes
COLOURS = 10  # the style sheet's c0 to c9
_MOST_DOTS = 30


@dataclass(frozen=True)
class Line:
    """`style` is a class of the style sheet; a line of style `faint` stays out of the legend."""

    name: str
    xs: Sequence[float] | np.ndarray
    ys: Sequence[float] | np.ndarray
    style: str
    value: str = ""


def line_chart(
    title: str, x_label: str, lines: Sequence[Line], *, from_zero: bool = False, span: float | None = None
) -> dict[str, Any]:
    """Ticks and points in the chart's own pixels. `span` fixes both axes from 0; otherwise x is in whole numbers."""
    xs, ys = (np.concatenate([getattr(line, axis) for line in lines]) for axis in ("xs", "ys"))
    x_range = (0, span) if span else (xs.min(), max(xs.max(), xs.min() + 1))
    x_ticks = [tick for tick in ticks(x_range[0], x_range[1], least_step=1) if x_range[0] <= tick <= x_range[1]]
    y_ticks = ticks(0 if from_zero or span else ys.min(), span or ys.max())

    def across(values: Any) -> list[float]:
        return np.interp(values, x_range, (0, WIDTH)).round(1).tolist()

    def down(values: Any) -> list[float]:
        return np.interp(values, (y_ticks[0], y_ticks[-1]), (HEIGHT, 0)).round(1).tolist()

    drawn = []
    for line in lines:
        points = list(zip(across(line.xs), down(line.ys), strict=True))
        dots = list(zip(points, line.xs, line.ys, strict=True)) if len(points) <= _MOST_DOTS else []
        drawn.append({"line": line, "points": " ".join(f"{x:g},{y:g}" for x, y in points), "dots": dots})
    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": list(zip(across(x_ticks), x_ticks, strict=True)),
        "y_ticks": list(zip(down(y_ticks), y_ticks, strict=True)),
        "lines": drawn,
    }


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers that enclose a range."""
    if math.isclose(low, high, rel_tol=1e-4):
        high = low + (abs(low) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = max(next(power * n for n in (1, 2, 5, 10, 20) if (high - low) / (power * n) <= 6), least_step)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def training_charts(history: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A chart for each of validation, loss, its parts and the learning rate that the history has numbers for."""
    parts = list(dict.fromkeys(key for row in history for key in row if key.startswith("loss_")))
    points_only = not any("AP" in row for row in history)
    charts = []
    for title, keys, form, from_zero in (
        ("Validation, %", ["F1", "P", "R"] if points_only else ["AP", "AP50"], ".2f", True),
        ("Loss", ["loss"], ".4g", False),
        ("Parts of the loss", parts, ".4g", False),
        ("Learning rate", ["lr"], ".3g", True),
    ):
        lines = []
        for index, key in enumerate(keys):
            points = [
                (row["epoch"], row[key]) for row in history if row.get(key) is not None and math.isfinite(row[key])
            ]
            if points:
                epochs, values = zip(*points, strict=True)
                name = key.removeprefix("loss_")
                lines.append(Line(name, epochs, values, f"c{index % COLOURS}", f"last {values[-1]:{form}}"))
        if lines:
            charts.append(line_chart(title, "epoch", lines, from_zero=from_zero))
    return charts


def precision_chart(scores: Scores) -> dict[str, Any]:
    """Every class's curve; the most common classes get a colour each."""
    names = sorted(scores.curves, key=lambda name: -scores.per_class[name]["objects"])
    styles = [f"c{index}" if index < COLOURS else "faint" for index in range(len(names))]
    within, key = (f"within {scores.radius}", "F1") if scores.radius else ("at IoU 0.5", "AP50")
    lines = [
        Line(name, 100 * RECALLS, 100 * scores.curves[name], style, f"{scores.per_class[name][key]:.1f}")
        for name, style in zip(names, styles, strict=True)
    ]
    if len(lines) > 1:
        lines.insert(0, Line("plain mean", 100 * RECALLS, np.array([line.ys for line in lines]).mean(axis=0), "mean"))
    return line_chart(f"Precision {within}, %, and each class's {key}", "recall, %", lines, span=100)
