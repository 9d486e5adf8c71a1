"""Scoring a result file, from this detector or any other."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sora_det.common.errors import UserError
from sora_det.datasets.dataset import DataOptions, open_dataset
from sora_det.evaluation.points import with_gsd
from sora_det.evaluation.protocols import score
from sora_det.evaluation.record import FILE_NAME, read_record, write_record
from sora_det.evaluation.results import PREDICTIONS, read_results, results_source
from sora_det.evaluation.scores import Scores
from sora_det.evaluation.thresholds import counts_at

logger = logging.getLogger("sora_det")

_REPORT = "report.html"


def score_results(
    data: str | Path,
    results: str | Path | Sequence[str | Path],
    *,
    data_options: DataOptions | None = None,
    split: str | None = None,
    protocol: str | None = None,
    radius: float | None = None,
    gsd: float | None = None,
    conf: float | None = None,
    max_detections: int | None = None,
    out: str | Path | None = None,
    name: str | None = None,
    command: str | None = None,
) -> Scores:
    """Score `results` against a split of `data`.

    With `conf`, the scores above it are counted, and only they are scored as points.
    With `out`, that folder gets the run's record, under `name` and with `command`, and its report.
    """
    if out is not None:
        out = Path(out).expanduser()
        _spare_other_runs(out)
    if conf is not None and not math.isfinite(conf):
        raise UserError(f"--conf {conf}: is not a score. Give a number such as 0.25.")
    chosen = with_gsd(open_dataset(data, data_options).split(split), gsd)
    detections = read_results(results, chosen)
    if detections and detections[0].geometry == "oriented" and chosen.polygons is None:  # other labels may lie beside
        chosen = with_gsd(open_dataset(data, DataOptions.of(data_options).for_geometry("oriented")).split(split), gsd)
        detections = read_results(results, chosen)
    classes = detections[0].classes if detections else chosen.classes
    thresholds = [-math.inf if conf is None else conf] * len(classes)
    scores = score(chosen, detections, protocol, max_detections, radius=radius, thresholds=thresholds)
    if conf is not None and scores.counts is None:
        scores = replace(scores, counts=counts_at(chosen, detections, thresholds))
    if out is not None:
        from sora_det.visualization.report import write_report  # here, since its imports outlast a small scoring

        source = results_source(results)
        name = name or _name(source.resolve())
        record = write_record(out, name, chosen, detections, scores, {"command": command, "results": str(source)})
        facts = {"Data": str(data), "Results": str(source)}
        report = write_report(
            Path(out, _REPORT), title=name, split=chosen, detections=detections, scores=scores, facts=facts
        )
        logger.info("Wrote %s and %s.", record, report)
    return scores


def _name(results: Path) -> str:
    if results.name == PREDICTIONS:
        return results.parent.name
    return results.name if results.is_dir() else results.stem


def _spare_other_runs(out: Path) -> None:
    """Only an earlier scoring's files may be replaced; those of training hold what cannot be made again."""
    with suppress(UserError):
        if "results" in read_record(out)["extra"]:
            return
    for path in (out / FILE_NAME, out / _REPORT):
        if os.path.exists(path):
            raise UserError(f"{path}: was not written by `sora-det score`, and would be lost. Choose another --out.")
