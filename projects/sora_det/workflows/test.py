"""Detecting on a split, scoring it, and writing the results."""

from __future__ import annotations

import logging
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import free_name
from sora_det.common.names import normalise_name
from sora_det.common.progress import progress
from sora_det.datasets.annotations import NAMELESS, NO_CLASS, Split, class_places
from sora_det.datasets.dataset import DataOptions, check_images, open_dataset
from sora_det.deploy.conversions import for_runtime
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.points import with_gsd
from sora_det.evaluation.protocols import choose_protocol
from sora_det.evaluation.record import FILE_NAME, read_record, write_record
from sora_det.evaluation.results import write_results
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections, rescale
from sora_det.inference.detector import Detector
from sora_det.inference.ensemble import DEFAULT_CONF, stored_thresholds
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.runtimes.loading import Model, load_model, measure_model
from sora_det.inference.splits import detect_split, detection_limit, score_split
from sora_det.media.images import write_jpeg
from sora_det.visualization.pictures import read_picture
from sora_det.visualization.report import write_report
from sora_det.weights.exports import Export
from sora_det.weights.spec import weights_path
from sora_det.workflows.naming import model_name

logger = logging.getLogger("sora_det")

_MOST_TIMED_PIXELS = 25_000_000
_DRAWING_SIDE = 8192


def test(
    weights: Sequence[str | Path],
    data: str | Path | Sequence[str | Path],
    *,
    data_options: DataOptions | None = None,
    split: str | None = None,
    protocol: str | None = None,
    radius: float | None = None,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    name: str | None = None,
    command: str | None = None,
    **options: Any,
) -> Scores | None:
    """Score weights (none: the bundled ones; several: an ensemble). None for a split without labels.

    Images that the weights were trained on are left out, unless `split` is named. `options` are `Detector`'s; with
    `classes`, only those are scored. The result files, the record and the report go to `out`.
    """
    files = (for_runtime(weights_path(path), options.get("runtime")) for path in weights or ["bundled"])
    members = [each if isinstance(each, Export) else load_model(each) for each in files]
    specs = [member.spec for member in members]
    dataset = open_dataset(data, DataOptions.of(data_options).for_geometry(specs[0].geometry))
    chosen = dataset.for_scoring(split, specs[0].held_out, [spec.trained_on for spec in specs])
    dataset.report()
    chosen = with_gsd(chosen, options.get("gsd"))
    if chosen.classes == (NAMELESS,) and len(specs[0].classes) == 1:
        chosen = chosen.with_classes(specs[0].classes)
    check_classes(members, chosen)
    protocol = choose_protocol(chosen, protocol, radius, specs[0].geometry)
    if specs[0].geometry == "point" and protocol != POINTS:
        raise UserError(f"{members[0].path}: finds points, and {protocol} scores boxes. Use --protocol points.")
    check_images(chosen)
    folder = output_folder(out)
    detector = Detector.for_scoring(members, **{"max_detections": detection_limit(chosen, protocol), **options})
    if options.get("classes") is not None:
        chosen = only_classes(chosen, options["classes"])

    detections = list(progress(detect_split(detector, chosen), "Detecting", total=len(chosen)))
    _log_scales(detections)
    distinct, thresholds = list(map(one_per_object, detections)), _thresholds(members, detector)
    scores = None
    if chosen.labelled:
        scores = score_split(chosen, detections, distinct, thresholds.tolist(), protocol, radius=radius)
        scores = replace(scores, notes=(*scores.notes, *_threshold_notes(members, chosen)))
    results = distinct if protocol == POINTS else detections
    write_test_outputs(
        folder, members, detector, options, chosen, results, scores, name=name, command=command, show_dir=show_dir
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
    """Write the result files, the record for `sora-det table`, the report and, if asked, a drawing per image.

    The files hold all boxes, as benchmarks want them, but only the points that lie above their thresholds.
    """
    path = members[0].path.resolve()
    name, thresholds = name or model_name(path), _thresholds(members, detector)
    points = scores.protocol == POINTS if scores else detector.spec.geometry == "point"
    written = write_results(split, _above(detections, thresholds) if points else detections, folder)
    facts = {"Weights": ", ".join(str(member.path) for member in members), "Command": command or ""}
    if scores is not None:
        sizes = [measure_model(member) for member in members]
        extra = {key: sum(size[key] for size in sizes) for key in sizes[0] if all(key in size for size in sizes)}
        facts["Input"] = f"{detector.size} px"
        if (latency := _latency(detector.with_conf(DEFAULT_CONF), split)) is not None:
            facts["Latency"] = f"{latency:.1f} ms on {detector.device}"
        run = {"size": detector.size, "latency_ms": latency, "device": str(detector.device), "command": command}
        views = {"tile": options.get("tile") or "auto", "tta": bool(options.get("tta")), "weights": str(path)}
        views |= {key: str(options[key]) for key in ("precision", "classifier") if options.get(key)}
        facts["Ran"] = "; ".join(map(str, dict.fromkeys(detector.executions)))
        logger.info("Ran %s.", facts["Ran"])
        int8 = any(each.precision == "int8" for each in detector.executions)
        views["skipping"] = any(each.skipping for each in detector.executions)
        views |= {"members": len(members), "runtime": options.get("runtime"), "int8": int8}
        written.append(write_record(folder, name, split, detections, scores, {**extra, **run, **views}))
    shown = detections if scores else _above(list(map(one_per_object, detections)), thresholds)
    report = write_report(folder / "report.html", title=name, split=split, detections=shown, scores=scores, facts=facts)
    logger.info("Wrote %s.", ", ".join(map(str, [*written, report])))
    if show_dir is not None:
        _draw(Path(show_dir).expanduser(), split, _above(detections, thresholds))


def _thresholds(members: Sequence[Model], detector: Detector) -> np.ndarray:
    """Those that `predict` uses by default."""
    return stored_thresholds([member.spec for member in members], detector.classes)


def _above(detections: Sequence[Detections], thresholds: np.ndarray) -> list[Detections]:
    return [each[each.scores > thresholds[each.labels]] for each in detections]


def only_classes(split: Split, names: str | Sequence[str]) -> Split:
    """The split with the other classes' rows taken out of scoring."""
    wanted = class_places([names] if isinstance(names, str) else list(names), split.classes)
    return replace(split, labels=np.where(np.isin(split.labels, wanted), split.labels, NO_CLASS))


def _threshold_notes(members: Sequence[Model], split: Split) -> list[str]:
    notes = []
    if any(member.spec.thresholds is None for member in members):
        notes.append(f"The weights store no thresholds, so objects are counted at {DEFAULT_CONF}.")
    elif any(member.spec.held_out == split.identify() for member in members):
        notes.append("The thresholds were chosen on these images, so expect larger errors of counts on others.")
    for note in notes:
        logger.info(note)
    return notes


def _log_scales(detections: Sequence[Detections]) -> None:
    scales = [each.scale for each in detections if each.scale]
    for reason, count in Counter(scale.reason for scale in scales).most_common(3):
        zoom = statistics.median(scale.zoom for scale in scales if scale.reason == reason)
        logger.info("%s of %s images at a zoom of about %.2g: %s.", f"{count:,}", f"{len(scales):,}", zoom, reason)


def _latency(detector: Detector, split: Split) -> float | None:
    """Median milliseconds from the first image, decoded, to its boxes: after one call, 3 more or 50 within 0.5 s."""
    if split.shapes[0].prod() > _MOST_TIMED_PIXELS:
        return None
    source = split.source(0, detector.bands, detector.value_range).load()
    times: list[float] = []
    while len(times) < 4 or (len(times) <= 50 and sum(times[1:]) < 0.5):
        start = time.perf_counter()
        detector(source, gsd=split.gsd(0))
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times[1:]), 2)


def _draw(folder: Path, split: Split, detections: Sequence[Detections]) -> None:
    from sora_det.visualization.drawing import draw_detections

    for index, (path, each) in enumerate(zip(progress(split.paths, "Drawing"), detections, strict=True)):
        picture = read_picture(path, _DRAWING_SIDE, split.window(index))
        height, width = split.shapes[index].tolist()
        drawing = draw_detections(picture, rescale(one_per_object(each), (height, width), picture.shape[:2]))
        # The number keeps images of one name apart, and a drawing from ever replacing its source.
        write_jpeg(folder / f"{index:05d}_{Path(path).stem}.jpg", drawing)
