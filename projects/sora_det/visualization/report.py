"""A run's report: one HTML file that needs no other file, no network and no script."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sora_det import __version__
from sora_det.common.files import write_file
from sora_det.datasets.annotations import NO_CLASS, Split
from sora_det.evaluation.columns import gather_detections, geometry_of
from sora_det.evaluation.mistakes import Mistakes, find_mistakes
from sora_det.evaluation.scores import COUNT_COLUMNS, SIZE_LABELS, Scores, cell, cells
from sora_det.geometry.detections import Detections
from sora_det.visualization import charts, gallery

_MATRIX_CLASSES = 20
_LISTED_CONFUSIONS = 10


def write_report(
    path: str | Path,
    *,
    title: str,
    split: Split | None,
    detections: Sequence[Detections] | None,
    scores: Scores | None,
    history: Sequence[Mapping[str, Any]] = (),
    facts: Mapping[str, str] | None = None,
) -> Path:
    """Write whatever there is to show.

    Args:
        detections: one per image of `split`; None or empty if the run made none. Without `scores`, all are shown.
        scores: None for a split without labels, or a run that stopped before validation.
        history: a row per epoch: `epoch`, `minutes`, `lr`, `loss`, any `loss_*`, and the summary of a validation.
        facts: labelled text for the top of the page, such as the weights and the command.
    """
    page: dict[str, Any] = {
        "title": title,
        "facts": {**_run_facts(split, history), **(facts or {})},
        "training": charts.training_charts(history),
        "scores": scores,
        "precision": scores and charts.precision_chart(scores),
        "confusion": None,
        "detected": None,
        "pictures": [],
    }
    if split is not None and detections:
        page |= _scored_sections(split, detections, scores) if scores else _unscored_sections(split, detections)
    html = _template().render(
        page,
        version=__version__,
        cell=cell,
        cells=cells,
        count_columns=COUNT_COLUMNS,
        size_labels=SIZE_LABELS,
        charts=charts,
        most_boxes=gallery.MOST_BOXES,
    )
    write_file(path, html.encode(errors="replace"))  # a file's name need not be valid Unicode
    return Path(path)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html")


def _run_facts(split: Split | None, history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    facts = {}
    if split is not None:
        facts["Split"] = f"{split.name} ({split.format}), {len(split):,} image{'s' * (len(split) != 1)}"
    if history:
        facts["Epochs"] = f"{history[-1]['epoch']:g}"
    return facts


def _scored_sections(split: Split, detections: Sequence[Detections], scores: Scores) -> dict[str, Any]:
    mistakes = find_mistakes(split, detections, scores)
    return {
        "confidence": scores.confidence,
        "confusion": _confusion(mistakes, split.classes),
        "pictures": gallery.worst_pictures(split, mistakes, scores.radius),
    }


def _unscored_sections(split: Split, detections: Sequence[Detections]) -> dict[str, Any]:
    predictions, _ = gather_detections(split, detections, polygons=geometry_of(detections) == "oriented")
    predictions = predictions[predictions.labels != NO_CLASS]
    counts = np.bincount(predictions.labels, minlength=len(split.classes)).tolist()
    return {
        "detected": dict(zip(split.classes, counts, strict=True)),
        "pictures": gallery.busiest_pictures(split, predictions),
    }


def _confusion(mistakes: Mistakes, classes: Sequence[str]) -> dict[str, Any]:
    """The matrix, cut to the classes that are mixed up most if there are too many to read, and the worst mix-ups."""
    counts = mistakes.confusion()
    totals: Counter[int] = Counter()
    for (true, _), count in counts.items():
        totals[true] += count
    mixed = Counter([*mistakes.true_labels.tolist(), *mistakes.confused.labels.tolist()])
    present = sorted({label for pair in counts for label in pair} - {NO_CLASS})
    shown = sorted(sorted(present, key=lambda label: (-mixed[label], -totals[label]))[:_MATRIX_CLASSES])
    kept = [*shown, NO_CLASS]
    swaps = [(*pair, count) for pair, count in counts.most_common() if len({*pair, NO_CLASS}) == 3]
    return {
        "names": [classes[label] for label in shown],
        "counts": [[counts[true, taken] for taken in kept] for true in kept],
        "totals": [totals[true] for true in kept],
        "left_out": len(present) - len(shown),
        "sums": {
            "correct": len(mistakes.correct),
            "missed": len(mistakes.missed),
            "confused": len(mistakes.confused),
            "false": len(mistakes.false_alarms),
        },
        "worst": [(classes[a], classes[b], count, count / totals[a]) for a, b, count in swaps[:_LISTED_CONFUSIONS]],
    }
