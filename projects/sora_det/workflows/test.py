"""Predicting on a split and scoring it: directly, or through the Runner."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sora_det.common.errors import UserError
from sora_det.common.files import free_name
from sora_det.common.names import normalise_name
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import check_images, open_dataset
from sora_det.deploy.conversions import for_runtime
from sora_det.evaluation.protocols import score
from sora_det.evaluation.record import FILE_NAME, boxes_to_keep, read_record, write_record
from sora_det.evaluation.results import write_results
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections
from sora_det.inference.detector import Detector
from sora_det.inference.runtimes.loading import Model, load_model, measure_model
from sora_det.media.images import read_image, write_jpeg
from sora_det.visualization.report import write_report
from sora_det.weights.exports import Export
from sora_det.weights.spec import BUNDLED
from sora_det.workflows.naming import model_name

logger = logging.getLogger("sora_det")

MIN_SCORE = 0.001
SHOWN_SCORE = 0.25


def test(
    weights: Sequence[str | Path],
    data: str | Path,
    *,
    split: str | None = None,
    protocol: str | None = None,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    name: str | None = None,
    command: str | None = None,
    **options: Any,
) -> Scores | None:
    """Score weights (none: the bundled ones; several: an ensemble). None for a split without labels.

    `options` are `Detector`'s. The result files, the record and the report go to `out`.
    """
    files = (for_runtime(path, options.get("runtime")) for path in weights or [BUNDLED])
    members = [each if isinstance(each, Export) else load_model(each) for each in files]
    chosen = open_dataset(data).split(split, members[0].spec.held_out)
    check_classes(members, chosen)
    check_images(chosen)
    folder = output_folder(out)
    options = {"tile": "off", "conf": MIN_SCORE, "max_detections": boxes_to_keep(chosen, protocol), **options}
    detector = Detector(members, **options)
    detections = list(progress(detector.stream(chosen.paths), "Detecting", total=len(chosen)))
    scores = score(chosen, detections, protocol) if chosen.labelled else None
    write_test_outputs(
        folder, members, detector, options, chosen, detections, scores, name=name, command=command, show_dir=show_dir
    )
    return scores


def check_classes(members: Sequence[Model], split: Split) -> None:
    """Say before any image is read that weights and data have no class in common."""
    wanted = {normalise_name(name) for name in split.classes}
    for member in members:
        if wanted and not wanted & {normalise_name(name) for name in member.spec.classes}:
            raise UserError(
                f"{member.path}: knows {', '.join(member.spec.classes)}, but the data has "
                f"{', '.join(split.classes)}. Fine-tune it on this data first: sora-det train CONFIG --weights."
            )


def output_folder(out: str | Path | None) -> Path:
    """`out`, unless a training run's report is there; by default the next free `runs/test_N`."""
    if out is None:
        return free_name(Path("runs", "test"))
    out = Path(out).expanduser()
    if (out / FILE_NAME).exists() and "epoch" in read_record(out)["extra"]:
        return out / "test"
    return out


def write_test_outputs(
    folder: Path,
    members: Sequence[Model],
    detector: Detector,
    options: Mapping[str, Any],
    split: Split,
    detections: Sequence[Detections],
    scores: Scores | None,
    *,
    name: str | None,
    command: str | None,
    show_dir: str | Path | None,
) -> None:
    """Write the result files, the record for `sora-det table`, the report and, if asked, a drawing per image."""
    path = members[0].path.resolve()
    name = name or model_name(path)
    written = write_results(split, detections, folder)
    facts = {"Weights": ", ".join(str(member.path) for member in members), "Command": command or ""}
    if scores is not None:
        sizes = [measure_model(member) for member in members]
        extra = {key: sum(size[key] for size in sizes) for key in sizes[0]}
        latency = _latency(detector.with_conf(SHOWN_SCORE), split.paths[0])
        facts |= {"Input": f"{detector.size} px", "Latency": f"{latency:.1f} ms on {detector.device}"}
        run = {"size": detector.size, "latency_ms": latency, "device": str(detector.device), "command": command}
        views = {"tile": options["tile"], "tta": bool(options.get("tta")), "weights": str(path)}
        views |= {key: str(options[key]) for key in ("precision", "classifier") if options.get(key)}
        int8 = any(isinstance(member, Export) and member.details.int8 for member in members)
        views |= {"members": len(members), "runtime": options.get("runtime"), "int8": int8}
        written.append(write_record(folder, name, split, detections, scores, {**extra, **run, **views}))
    report = write_report(
        folder / "report.html", title=name, split=split, detections=detections, scores=scores, facts=facts
    )
    logger.info("Wrote %s.", ", ".join(map(str, [*written, report])))
    if show_dir is not None:
        _draw(Path(show_dir).expanduser(), split, detections)


def _latency(detector: Detector, path: str) -> float:
    """Median milliseconds from one decoded image to its boxes, after a first call: 3 calls, or 50 within 0.5 s."""
    image = read_image(path)
    detector(image)
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 0.5):
        start = time.perf_counter()
        detector(image)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 2)


def _draw(folder: Path, split: Split, detections: Sequence[Detections]) -> None:
    from sora_det.visualization.drawing import draw_detections

    for index, (path, predictions) in enumerate(zip(progress(split.paths, "Drawing"), detections, strict=True)):
        # The number keeps images of one name apart, and a drawing from ever replacing its source.
        drawing = draw_detections(read_image(path), predictions[predictions.scores >= SHOWN_SCORE])
        write_jpeg(folder / f"{index:05d}_{Path(path).stem}.jpg", drawing)
