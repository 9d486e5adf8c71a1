"""Plots that set runs side by side: accuracy against cost, and training curves."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from sora_det.common.names import one_line
from sora_det.evaluation.runs import Run
from sora_det.evaluation.tables import Entry, Group

_LEGEND_ROWS = 20
_LONGEST_NAME = 44
_MOST_DOTS = 30
_OFFSETS = ((10, 7), (-10, -7), (10, -8), (-10, 8), (0, 13), (0, -14))


def plot_parameters(group: Group) -> Figure | None:
    """AP50 and AP against parameters: fused where that count is known. None if no entry has both."""
    points = [
        (entry, count / 1e6)
        for entry in group.entries
        if (count := entry.values.get("params_fused") or entry.values.get("params_train"))
    ]
    return _scatter(group, {"parameters (M)": points})


def plot_latency(group: Group) -> Figure | None:
    """AP50 and AP against latency, with a row of panels for each device. None if no entry has both."""
    rows: dict[str, list[tuple[Entry, float]]] = {}
    for entry in group.entries:
        if "latency_ms" in entry.values:
            label = f"latency (ms) on {one_line(entry.device or 'an unnamed device')}"
            rows.setdefault(label, []).append((entry, entry.values["latency_ms"]))
    return _scatter(group, rows)


def plot_curves(runs: Sequence[Run]) -> Figure:
    """Validation AP50, AP and the loss by epoch, for runs that were validated under the same conditions."""
    trainings = [run.training for run in runs if run.training]
    figure = _figure(3, 1, len(runs))
    for axes, key in zip(figure.subplots(1, 3), ("AP50", "AP", "loss"), strict=True):
        lines = []
        for index, training in enumerate(trainings):
            points = training.curves[key]
            style = {"marker": "o" if len(points) <= _MOST_DOTS else "", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            lines += axes.plot([x for x, _ in points], [y for _, y in points], color=f"C{index % 10}", ms=3, **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        _label(axes, "epoch", "training loss" if key == "loss" else f"{key} (%)")
    source = f"Validated on {trainings[0].conditions.describe()}. Losses compare only between like heads."
    _finish(figure, lines, [run.name for run in runs], [source])
    return figure


def encode(figure: Figure, kind: str) -> bytes:
    """The figure as a "png" or "pdf" file. PDF fonts are TrueType, as publishers ask."""
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format=kind, dpi=130)
    return file.getvalue()


def _scatter(group: Group, rows: dict[str, list[tuple[Entry, float]]]) -> Figure | None:
    """Each point has its number in the legend beside it. A model keeps its number and colour in every plot."""
    keys = [key for key in ("AP50", "AP") if any(key in e.values for points in rows.values() for e, _ in points)]
    if not keys:
        return None
    numbers = {name: index for index, name in enumerate(dict.fromkeys(entry.name for entry in group.entries), 1)}
    figure = _figure(len(keys), len(rows), sum(map(len, rows.values())))
    legend: dict[str, Artist] = {}
    for panels, (label, points) in zip(figure.subplots(len(rows), len(keys), squeeze=False), rows.items(), strict=True):
        for axes, key in zip(panels, keys, strict=True):
            shown = [(entry, x, entry.values[key]) for entry, x in points if key in entry.values]
            numbered = []
            for entry, x, y in shown:
                number = numbers[entry.name]
                colour = f"C{(number - 1) % 10}"
                marker, fill = ("D", "none") if entry.quoted else ("o", colour)
                [dot] = axes.plot(x, y, marker, color=colour, markerfacecolor=fill, markersize=7)
                legend[f"{number}  {_short(entry.name)}{' (quoted)' * entry.quoted}"] = dot
                numbered.append((str(number), (x, y), colour))
            if max(x for _, x in points) > 8 * min(x for _, x in points):
                axes.set_xscale("log")
                axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
                axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.margins(0.12)
            _number_points(axes, numbered)
            _label(axes, label, f"{key} (%)")
    sentences = group.describe()
    if any(entry.quoted for points in rows.values() for entry, _ in points):
        sentences[-1] = f"Hollow diamonds: {sentences[-1]}"
    elif group.paper:
        sentences.pop()
    _finish(figure, list(legend.values()), list(legend), sentences, shorten=False)
    return figure


def _number_points(axes: Axes, points: Sequence[tuple[str, tuple[float, float], str]]) -> None:
    """Where points crowd, each number takes the next place round its point."""
    axes.autoscale_view()
    to_fractions = axes.transScale + axes.transLimits
    places = [to_fractions.transform(point) for _, point, _ in points]
    for index, (text, point, colour) in enumerate(points):
        crowd = sum(math.dist(places[index], earlier) < 0.06 for earlier in places[:index])
        offset = _OFFSETS[crowd % len(_OFFSETS)]
        axes.annotate(text, point, offset, textcoords="offset points", color=colour, ha="center", va="center")


def _figure(columns: int, rows: int, names: int) -> Figure:
    legend_columns = -(-names // _LEGEND_ROWS)
    height = max(3.4 * rows, 0.22 * min(names, _LEGEND_ROWS)) + 0.8
    return Figure((4 * columns + 3.2 * legend_columns, height), layout="constrained")


def _label(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _finish(
    figure: Figure, handles: Sequence[Artist], names: Sequence[str], sentences: Sequence[str], *, shorten: bool = True
) -> None:
    wide = sorted({font.name for font in font_manager.fontManager.ttflist if "CJK" in font.name})[:1]
    columns = -(-len(names) // _LEGEND_ROWS)
    # The names go in afterwards: a legend would drop one that starts with an underscore.
    legend = figure.legend(handles, ["name"] * len(names), loc="outside right upper", ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=_short(name) if shorten else name, parse_math=False, fontfamily=["DejaVu Sans", *wide], size=9)
    lines = (textwrap.fill(one_line(sentence), round(15 * figure.get_figwidth())) for sentence in sentences)
    figure.supxlabel("\n".join(lines), x=0.01, ha="left", size=8, parse_math=False)


def _short(name: str) -> str:
    """Cut in the middle, since the names of runs often differ only at their ends."""
    name, half = one_line(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
