"""Pictures of a data set: its classes, its objects' sizes, its labelled ground, and what training sees."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sora_det.common.files import atomic_path
from sora_det.common.names import one_line
from sora_det.datasets.annotations import Split
from sora_det.datasets.inspection import LEAST_SIDE
from sora_det.datasets.objects import Objects
from sora_det.geometry.detections import Detections
from sora_det.media.images import write_jpeg
from sora_det.visualization.drawing import draw_detections

_MOST_CLASSES = 40
_LONGEST_NAME = 30
_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS")
_GAP = 6
_IGNORED_TINT = np.array([255, 0, 255], np.uint8)
_VALIDATION_TINT = np.array([0, 110, 255], np.uint8)


def plot_classes(path: Path, classes: Sequence[str], splits: Mapping[str, Objects]) -> None:
    """Objects per class, a panel for each split, the most common class first."""
    counts = np.array([np.bincount(objects.labels, minlength=len(classes)) for objects in splits.values()])
    shown = np.argsort(-counts.sum(axis=0), kind="stable")[:_MOST_CLASSES]
    figure = Figure((2 + 4 * len(splits), 1.4 + 0.3 * len(shown)), layout="constrained")
    panels = figure.subplots(1, len(splits), sharey=True, squeeze=False)[0]
    for index, (axes, name) in enumerate(zip(panels, splits, strict=True)):
        bars = axes.barh(np.arange(len(shown)), counts[index, shown], color=f"C{index}")
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.margins(x=0.18)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _finish(axes, f"{name}: {counts[index].sum():,} objects", "objects")
    _name_rows(panels[0], classes, shown)
    if len(shown) < len(classes):
        figure.suptitle(f"The {len(shown)} most common of {len(classes):,} classes")
    _save(figure, path)


def plot_sizes(path: Path, classes: Sequence[str], splits: Mapping[str, Objects], size: int) -> None:
    """The shorter sides of the boxes at the input size, by split and by class, and how crowded the images are."""
    sides = {name: objects.short_sides(size) for name, objects in splits.items()}
    every_side = np.concatenate(list(sides.values()))
    labels = np.concatenate([objects.labels for objects in splits.values()])
    counts = np.bincount(labels)
    shown = np.argsort(-counts, kind="stable")[: min(_MOST_CLASSES, np.count_nonzero(counts))]
    figure = Figure((15, max(4.4, 1.4 + 0.3 * len(shown))), layout="constrained")
    by_split, by_class, crowding = figure.subplots(1, 3)

    edges = np.geomspace(0.5, size, 36)
    crowds = {name: np.unique(objects.images, return_counts=True)[1] for name, objects in splits.items()}
    most = max(crowd.max() for crowd in crowds.values())
    steps = np.arange(0.5, most + (step := math.ceil(most / 30)), step)
    for name, values in sides.items():
        by_split.stairs(_percent(values.clip(edges[0], edges[-1]), edges), edges, label="split", linewidth=1.8)
        crowding.stairs(_percent(crowds[name], steps), steps, linewidth=1.8)
    spans = np.array([np.percentile(every_side[labels == label], (10, 50, 90)) for label in shown])
    by_class.hlines(np.arange(len(shown)), spans[:, 0], spans[:, 2], color="0.6", linewidth=3)
    by_class.plot(spans[:, 1], np.arange(len(shown)), "o", color="0.15")
    _name_rows(by_class, classes, shown)

    for axes, title in ((by_split, "% of boxes"), (by_class, "Median and middle 80%, by class")):
        axes.axvspan(edges[0], LEAST_SIDE, color="C3", alpha=0.1, linewidth=0, label=f"under {LEAST_SIDE} px")
        axes.set_xscale("log", base=2)
        axes.set_xlim(edges[0], edges[-1])
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        _finish(axes, title, f"shorter side in pixels, at input size {size}")
    # The names go in afterwards: a legend would drop one that starts with an underscore.
    for text, name in zip(by_split.legend(frameon=False).get_texts(), sides, strict=False):
        text.set(text=one_line(name), parse_math=False)
    crowding.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _finish(crowding, "% of images with objects", "objects in the image")
    _save(figure, path)


def draw_sheet(path: Path, samples: Sequence[tuple[np.ndarray, Detections, np.ndarray]]) -> None:
    """A JPEG of RGB images, each with its objects outlined and its `(M, 4)` ignored boxes tinted."""
    panels = [
        draw_detections(_tinted(image, _covered(image, ignored), _IGNORED_TINT), objects, scores=False)
        for image, objects, ignored in samples
    ]
    _write_panels(path, panels)


def draw_ground(path: Path, rasters: Sequence[tuple[np.ndarray, float, Sequence[Split]]]) -> None:
    """A JPEG of rasters' RGB overviews: ground that is not learned from is magenta, and held-out ground blue.

    Each overview comes with its pixels per pixel of the raster, and the raster's windows by split.
    """
    panels = []
    for image, zoom, splits in rasters:
        labelled = np.zeros((2, *image.shape[:2], 1), bool)
        boxes, labels = [np.zeros((0, 4))], [np.zeros(0, np.int64)]
        for split in splits:
            for index in range(len(split)):
                left, top, width, height = split.window(index) or (0, 0, *split.shapes[index, ::-1])
                origin = np.array([left, top] * 2)
                inside = _covered(image, (origin[None] + (0, 0, width, height)) * zoom)
                ignored = _covered(image, (split.ignored(index) + origin) * zoom)
                labelled[int(not split.name.startswith(("train", "all")))] |= inside & ~ignored
                own, classes = split.objects(index)
                boxes.append((own + origin) * zoom + (split.geometry == "point") * np.array([-2, -2, 2, 2]))
                labels.append(classes)
        image = _tinted(_tinted(image, ~(labelled[0] | labelled[1]), _IGNORED_TINT), labelled[1], _VALIDATION_TINT)
        objects = Detections(
            np.concatenate(boxes), np.ones(sum(map(len, labels))), np.concatenate(labels), splits[0].classes
        )
        panels.append(draw_detections(image, objects, scores=False))
    _write_panels(path, panels)


def _covered(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    covered = np.zeros((*image.shape[:2], 1), bool)
    for left, top, right, bottom in np.rint(boxes).clip(0).astype(int):
        covered[top:bottom, left:right] = True
    return covered


def _tinted(image: np.ndarray, mask: np.ndarray, tint: np.ndarray) -> np.ndarray:
    return np.where(mask, image - image // 3 + tint // 3, image)


def _write_panels(path: Path, panels: Sequence[np.ndarray]) -> None:
    height, width = np.max([panel.shape[:2] for panel in panels], axis=0)
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    sheet = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3), 255, np.uint8)
    for index, panel in enumerate(panels):
        y, x = index // columns * (height + _GAP), index % columns * (width + _GAP)
        sheet[y : y + panel.shape[0], x : x + panel.shape[1]] = panel
    write_jpeg(path, sheet)


def _percent(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return 100 * np.histogram(values, edges)[0] / len(values)


def _name_rows(axes: Axes, classes: Sequence[str], shown: np.ndarray) -> None:
    """Names beyond ASCII get their class's number too, which can be read even where no font has their script."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(font for font in _WIDE_FONTS if font in installed)]
    names = [("" if classes[n].isascii() else f"#{n} ") + one_line(classes[n][:_LONGEST_NAME]) for n in shown]
    axes.set_yticks(np.arange(len(shown)), names, parse_math=False, fontfamily=fonts)
    axes.set_ylim(len(shown) - 0.4, -0.6)


def _finish(axes: Axes, title: str, x_label: str) -> None:
    axes.set_title(one_line(title), loc="left", fontsize=11, parse_math=False)
    axes.set_xlabel(x_label)
    axes.spines[["top", "right"]].set_visible(False)


def _save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings(), atomic_path(path) as scratch:
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(scratch, dpi=110)
