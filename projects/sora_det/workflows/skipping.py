"""Giving weights a gate: training it, choosing its threshold, and checking on validation what skipping loses."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.engine.gate_training import train_gate
from sora_det.evaluation.agreement import ISOLATION, found_by, isolated
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import resize
from sora_det.inference.detector import Detector
from sora_det.inference.ensemble import stored_thresholds
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.inputs import as_reader, read_window
from sora_det.inference.runtimes.torch_runtime import open_weights
from sora_det.inference.skipping.gate import GateRunner
from sora_det.inference.skipping.runtime import SkippingRuntime, first_patches
from sora_det.inference.splits import detect_split, detection_limit, main_scores
from sora_det.inference.tiling.grid import Window, windows_at
from sora_det.models.attention import AdaptiveSimAM, SimAM, TransformerBlock
from sora_det.models.detectors.network import Network
from sora_det.models.size import measure
from sora_det.weights.files import Weights
from sora_det.weights.skipping import CELL, GATE_PREFIX, Skipping
from sora_det.weights.spec import ModelSpec

MAX_LOST = 0.005
"""Of the objects that the dense pass finds, and of the isolated ones among them."""
MAX_SCORE_LOSS = 0.3
MIN_FOUND = round(1 / MAX_LOST)
MIN_SKIPPED = 0.01
MAX_SLOWDOWN = 0.05
"""On validation, whose images were picked for their objects and are fuller than most."""

_UNAIDED = 0.95  # the share of found objects that must open the gate themselves, though a crowd would carry them in
_SAFETY = 0.25  # taken off the threshold, since new ground is harder than validation's
_HIGHEST = 0.0  # however easy validation was
_RETREATS = (0, 1, 2)  # how far the threshold is lowered, until skipping loses little enough
_TRAINING_SHARE = 0.65
_GATE_GFLOPS = 2.5  # a network of so many takes as long in INT8 as the gate does


class _Image(NamedTuple):
    """The gate's view of a validation image.

    Attributes:
        logits: of each window.
        peaks: the highest logit on each object that the dense pass found.
        alone: which of those objects are isolated.
    """

    logits: list[np.ndarray]
    peaks: np.ndarray
    alone: np.ndarray


def calibrate_skipping(
    weights: Weights,
    train: Split,
    val: Split,
    images: Sequence[int],
    dense: Sequence[Detections],
    deadline: float | None = None,
) -> Weights:
    """The weights with a gate and its `Skipping`; without either, if the network attends to its whole input.

    Args:
        images, dense: indices into `val` in random order, and what `Detector.for_scoring` gives for them in float32.
        deadline: a `time.monotonic`. Training is cut to suit it, and the check then covers fewer images.
    """
    weights, deadline = weights.without("skipping"), deadline or math.inf
    if _attends_globally(network := weights.build()):
        return weights
    now = time.monotonic()
    gate = train_gate(train, weights.spec.preprocessing, now + _TRAINING_SHARE * (deadline - now))
    extras = {**weights.extras, **gate.half().state_dict(prefix=GATE_PREFIX)}
    least = max(_GATE_GFLOPS / max(measure(network)["gflops"], 0.01) - MAX_SLOWDOWN, MIN_SKIPPED)
    return check_gate(replace(weights, extras=extras), val.subset(images), dense, deadline, least)


def check_gate(
    weights: Weights,
    val: Split,
    dense: Sequence[Detections],
    deadline: float = math.inf,
    least_skipped: float = MIN_SKIPPED,
) -> Weights:
    """The weights with a threshold for the gate that they have, and with what skipping does on `val` at it."""
    spec = weights.spec
    gate = GateRunner(weights)
    views = [_view(gate, spec, val, index, found) for index, found in enumerate(dense)]
    peaks, alone = (np.concatenate([getattr(each, name) for each in views]) for name in ("peaks", "alone"))
    runtime, highest = open_weights(weights, None, "float32"), choose_threshold(peaks, alone)
    attempts: list[Skipping] = []
    for threshold in (highest - lower for lower in _RETREATS):
        detector = Detector.for_scoring(SkippingRuntime(runtime, gate, threshold), max_detections=detection_limit(val))
        sparse = {}
        for index in progress(range(len(val)), "Checking the gate"):
            crowded = all(first_patches(each, threshold) is None for each in views[index].logits)
            sparse[index] = dense[index] if crowded else next(detect_split(detector, val, [index]))
            if late := time.monotonic() > deadline:
                break
        if late and attempts:  # a smaller sample cannot overrule a larger
            break
        measured = compare_passes(spec, val.subset(list(sparse)), dense[: len(sparse)], list(sparse.values()))
        reason = objection(measured, least_skipped)
        attempts.append(msgspec.structs.replace(measured, threshold=threshold, enabled=not reason, reason=reason))
        if late or not reason or measured.found < MIN_FOUND or measured.skipped < least_skipped:
            break
    chosen = attempts[-1] if attempts[-1].enabled else attempts[0]
    return replace(weights, spec=msgspec.structs.replace(spec, skipping=chosen))


def choose_threshold(peaks: np.ndarray, alone: np.ndarray) -> float:
    """A logit below nearly all `peaks`, and below all but `MAX_LOST` of those that the mask `alone` marks."""
    bounds = [
        np.sort(values)[max(math.floor(share * (len(values) + 1)) - 1, 0)] - _SAFETY
        for values, share in ((peaks, 1 - _UNAIDED), (peaks[alone], MAX_LOST))
        if len(values)
    ]
    return round(float(min([*bounds, _HIGHEST])), 2)


def compare_passes(
    spec: ModelSpec, split: Split, dense: Sequence[Detections], sparse: Sequence[Detections]
) -> Skipping:
    """The measured fields of `Skipping`, from the scoring detections of each pass."""
    counts = np.zeros(4, np.int64)
    for index, (before, after) in enumerate(zip(dense, sparse, strict=True)):
        objects, found, alone = _objects(spec, split, index, before)
        lost = found & ~found_by(objects, counted(spec, after).bounds)
        counts += [found.sum(), lost.sum(), (found & alone).sum(), (lost & alone).sum()]
    old, new = (main_scores(spec, split, each) for each in (dense, sparse))
    loss = float(np.nan_to_num(old.summary[old.headline] - new.summary[old.headline]))
    pixels = split.shapes.prod(1) * np.array([_zoom(each) for each in dense]) ** 2
    skipped = float(np.average([each.skipped for each in sparse], weights=pixels))
    named: dict[str, Any] = dict(zip(("found", "lost", "isolated", "isolated_lost"), counts.tolist(), strict=True))
    return Skipping(0, score_loss=round(loss, 3), skipped=round(skipped, 4), **named)


def objection(measured: Skipping, least_skipped: float = MIN_SKIPPED) -> str:
    """Why skipping must not be the default; empty if it may be."""
    if measured.found < MIN_FOUND:
        return f"validation found {measured.found} objects, and it takes {MIN_FOUND} to judge"
    for lost, found, kind in (
        (measured.lost, measured.found, "objects"),
        (measured.isolated_lost, measured.isolated, "isolated objects"),
    ):
        if lost and lost + 1 > MAX_LOST * found:  # the next object might be lost too
            return f"it lost {lost:,} of {found:,} {kind}"
    if not measured.score_loss < MAX_SCORE_LOSS:
        return f"the score fell by {measured.score_loss:.2f}"
    return "validation had too little empty ground to pay for the gate" if measured.skipped < least_skipped else ""


def counted(spec: ModelSpec, detections: Detections) -> Detections:
    """Of scoring detections, those that `predict` gives."""
    return one_per_object(detections[detections.scores > stored_thresholds([spec], spec.classes)[detections.labels]])


def _attends_globally(network: Network) -> bool:
    """Such a network would mix the patches of a canvas, and judge each by the others."""
    return any(
        isinstance(each, SimAM | AdaptiveSimAM | TransformerBlock) or "Attention" in type(each).__name__
        for each in network.modules()
    )


def _view(gate: GateRunner, spec: ModelSpec, split: Split, index: int, dense: Detections) -> _Image:
    inputs = spec.preprocessing
    reader = as_reader(split.source(index, inputs.bands, inputs.value_range), inputs.bands, inputs.value_range)
    objects, found, alone = _objects(spec, split, index, dense)
    logits, peaks = [], np.full(found.sum(), -np.inf)
    for window in windows_at(reader.shape, _zoom(dense), inputs.size):
        if (pixels := read_window(reader, window, len(inputs.bands))) is not None:
            logits.append(gate(resize(pixels, window.shape)))
            peaks = np.maximum(peaks, _peaks(logits[-1], window, objects[found]))
    seen = np.isfinite(peaks)
    return _Image(logits, peaks[seen], alone[found][seen])


def _peaks(logits: np.ndarray, window: Window, objects: np.ndarray) -> np.ndarray:
    """The highest logit of the cells that each object touches; minus infinity outside the window."""
    cells = (objects - (window.left, window.top) * 2) * window.scale / CELL
    spans = np.hstack([np.floor(cells[:, :2]), np.ceil(cells[:, 2:])]).clip(min=0).astype(int).tolist()
    return np.array([logits[top:bottom, left:right].max(initial=-np.inf) for left, top, right, bottom in spans])


def _objects(spec: ModelSpec, split: Split, index: int, dense: Detections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An image's labelled objects as xyxy, which of them `dense` finds, and which are isolated."""
    objects, kept = split.objects(index)[0], counted(spec, dense)
    if split.geometry == "point" and len(kept):
        objects = objects + np.array([-0.5, -0.5, 0.5, 0.5]) * np.median(kept.kind.sides(kept.boxes))
    return objects, found_by(objects, kept.bounds), isolated(objects, ISOLATION / _zoom(dense))


def _zoom(detections: Detections) -> float:
    assert detections.scale is not None
    return detections.scale.zoom
