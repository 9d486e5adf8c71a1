"""Running an export beside its original, stage by stage.

Resizing and NMS turn the smallest difference into a large one. So each stage of the original is given what the
graph's stage before it made, and is compared with the graph's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from sora_det.common.errors import UserError
from sora_det.compat.signal_stack import openvino_core
from sora_det.compat.telemetry import import_silently
from sora_det.datasets.scenes import draw_scene
from sora_det.deploy.converting import candidates_for
from sora_det.deploy.graph import NMS_FLOOR, fitted
from sora_det.geometry.boxes import area
from sora_det.geometry.detections import Detections
from sora_det.geometry.nms import nms
from sora_det.geometry.resize import Shape, rescale_boxes, resize, to_canvas
from sora_det.inference.runtimes.graph_runtime import from_logits, from_rows, usable_cores
from sora_det.inference.runtimes.onnx_runtime import open_session
from sora_det.inference.runtimes.openvino_runtime import read_model
from sora_det.inference.runtimes.selection import open_model
from sora_det.models.detectors.network import Network
from sora_det.weights.exports import CANDIDATES, CANVAS, INPUT, OUTPUTS, Export
from sora_det.weights.spec import ModelSpec

MAX_PIXELS = 0.5
MAX_SCORE = 0.001

_COMPARED = 1000
_NO_SCORE = 1e-6  # ONNX Runtime's sigmoid gives 0 a little below this
# For where an NMS lies between the two sides, as among an R-CNN's proposals: a near tie may go either way.
_STRAY_SHARE = 0.02


class Difference(NamedTuple):
    """The largest differences between boxes that correspond."""

    pixels: float = 0.0
    score: float = 0.0

    @property
    def is_small(self) -> bool:
        return self.pixels <= MAX_PIXELS and self.score <= MAX_SCORE


def check(export: Export, original: Network) -> Difference:
    """Raise unless the whole graph, and our runtime's part of it, agree with `original` in float32.

    Only the quantised layers of an INT8 graph are left out. The images are wide and tall, shrunk and enlarged.
    """
    largest = Difference()
    for stage, difference in _compare_stages(export, original):
        if not difference.is_small:
            raise UserError(
                f"{export.path}: was not written, because its {stage} differ from the original's by "
                f"{difference.pixels:.3g} px and {difference.score:.3g} in score (allowed: {MAX_PIXELS} and "
                f"{MAX_SCORE}). Try another --to, or upgrade its runtime."
            )
        largest = Difference(*map(max, largest, difference))
    return largest


def compare(expected: Detections, detections: Detections, limit: int, stray_share: float = 0) -> Difference:
    """How far each list's best boxes are from their nearest of the same class in the other.

    Where a list was cut at `limit`, boxes that tie with its last may be missing from it.
    """
    # The best scores are compared even if every box ties with the last.
    gaps = [np.array([[0, abs(expected.scores.max(initial=0) - detections.scores.max(initial=0))]])]
    for one, other in ((expected, detections), (detections, expected)):
        floor = _NO_SCORE + (other.scores.min() * 1.001 if len(other) >= limit else 0)
        one = one[~(one.scores <= floor)][:_COMPARED]
        other = other[~(other.scores < one.scores.min(initial=1) / 2)]  # only to save time
        for label in np.unique(one.labels):
            these, those = one[one.labels == label], other[other.labels == label]
            if not len(those):
                gaps.append(np.full((len(these), 2), np.inf))
                continue
            pixels = np.maximum.reduce(
                [np.abs(a[:, None] - b) for a, b in zip(these.bounds.T, those.bounds.T, strict=True)]
            )
            scores = np.abs(these.scores[:, None] - those.scores)
            nearest = np.arange(len(these)), (pixels / MAX_PIXELS + scores / MAX_SCORE).argmin(1)
            # Two oriented boxes can share their bounds, and one box can list its corners from any of them.
            corners = np.abs(these.polygons[:, :, None] - those[nearest[1]].polygons[:, None]).max(3).min(2).max(1)
            gaps.append(np.stack([np.maximum(pixels[nearest], corners), scores[nearest]], 1))
    return Difference(*np.quantile(np.concatenate(gaps), 1 - stray_share, axis=0, method="higher").tolist())


def compare_end_to_end(
    original: Network,
    spec: ModelSpec,
    canvas: torch.Tensor,
    seen: Shape,
    whole: Shape,
    results: Detections,
    *,
    backend: str,
    nms: bool,
) -> tuple[Detections, Difference]:
    """For a graph that shows only its `results`: the original's on the same canvas, and how far they are apart."""
    limit = candidates_for(spec, backend)
    wanted, limit = _finish(
        _candidates(original, spec, canvas, limit), spec, spec.nms_iou if nms else None, limit, seen, whole
    )
    return wanted, compare(wanted, results, limit, _STRAY_SHARE)


@torch.inference_mode()
def _candidates(original: Network, spec: ModelSpec, canvas: torch.Tensor, limit: int) -> Detections:
    return from_rows([column[0].numpy() for column in original.candidates(canvas, limit)], spec.classes)


def _finish(
    detections: Detections, spec: ModelSpec, iou: float | None, limit: int, seen: Shape, whole: Shape
) -> tuple[Detections, int]:
    """The results of these `limit` candidates, and the length that such a list has when it was cut."""
    if iou is not None:
        detections, limit = detections[detections.scores > np.float32(NMS_FLOOR)], spec.max_detections
        detections = detections[nms(detections.boxes, detections.labels, iou, limit)]
    boxes = bounds = rescale_boxes(detections.bounds, seen, whole)
    if detections.geometry == "oriented":
        boxes = detections.kind.scale(detections.boxes, whole[1] / seen[1], whole[0] / seen[0])
    inside = area(bounds) > 0
    return replace(detections, boxes=boxes)[inside], max(limit - int((~inside).sum()), 1)


def _compare_stages(export: Export, original: Network) -> Iterator[tuple[str, Difference]]:
    spec, details = export.spec, export.details
    limit, strays = details.candidates, 0 if details.one_stage else _STRAY_SHARE
    for turn, (images, tensors) in enumerate(_run_whole(export)):
        height, width = fitted(torch.tensor(images.shape[1:3]), spec.preprocessing.size).tolist()
        canvas, shape = tensors[CANVAS].astype(np.uint8), (height, width)
        expected = to_canvas(list(images), shape)
        if canvas.shape != expected.shape or np.abs(canvas.astype(np.int16) - expected).max() > 1:
            raise UserError(f"{export.path}: was not written, because it resizes images wrongly. Try another --to.")
        for image in range(min(len(images), 2)):
            detections = from_rows([tensors[name][image] for name in CANDIDATES], spec.classes)
            if details.int8:
                decoded = from_logits([tensors[name] for name in details.inner], image, 0, limit, spec.classes)
                yield "decoded boxes", compare(decoded, detections, limit)
            else:
                wanted = _candidates(original, spec, torch.from_numpy(canvas[image, None]).permute(0, 3, 1, 2), limit)
                yield "candidates", compare(wanted, detections, limit, strays)
                # The runtime cuts its part out of the graph once, whatever the shape, but compiles it for each.
                if turn == image == 0:
                    runtime = open_model(export, "cpu", "float32", "openvino" if export.tensors else "onnxruntime")
                    [ours] = runtime.candidates([canvas[image, :height, :width]], shape, 0, limit)
                    yield "candidates in SORA-DET's runtime", compare(wanted, ours, limit, strays)
            results = from_rows([tensors[name][image] for name in OUTPUTS], spec.classes)
            yield "final boxes", _compare_results(export, detections, results, shape, images.shape[1:3])


def _compare_results(
    export: Export, detections: Detections, results: Detections, seen: Shape, whole: Shape
) -> Difference:
    """An overlap on the very threshold may round either way."""
    spec, differences = export.spec, []
    for iou in (spec.nms_iou, spec.nms_iou - 1e-5, spec.nms_iou + 1e-5):
        wanted, limit = _finish(
            detections, spec, iou if export.details.nms else None, export.details.candidates, seen, whole
        )
        differences.append(compare(wanted, results, limit))
        if differences[-1].is_small:
            break
    return min(differences)


def _scene(seed: int, shape: Shape, bands: int) -> np.ndarray:
    """A drawn image. Every three bands are another scene, so that no two are alike."""
    scenes = [resize(_drawn(seed + 2 * part), shape) for part in range(-(-bands // 3))]
    return np.concatenate(scenes, 2)[..., :bands]


@cache
def _drawn(seed: int) -> np.ndarray:
    return draw_scene(seed, (256, 384), 24).image


def _run_whole(export: Export) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Batches of drawn scenes, and every named tensor that the graph makes of each."""
    details, size = export.details, export.spec.preprocessing.size
    inner = list(dict.fromkeys((CANVAS, *CANDIDATES, *details.inner)))
    if export.tensors is None:
        onnx = import_silently("onnx")
        model = onnx.load_model_from_string(export.graph)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        session = open_session(model.SerializeToString(), usable_cores())
    else:
        core = openvino_core()
        model = read_model(core, export)
        model.add_outputs(inner)
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": usable_cores()}
        compiled = core.compile_model(model, "CPU", {**settings, "ENABLE_CPU_PINNING": False})
    # Narrow, since a pass costs by its area. Neither is the shape that was traced.
    shapes = [details.frame] if details.frame else [(size * 3 // 7, size * 17 // 8), (size * 3 // 4, size // 7)]
    for turn, shape in enumerate(shapes, 1):
        seeds = range(details.batch or turn)
        scenes = [_scene(seed, shape, len(export.spec.preprocessing.bands)) for seed in seeds[:2]]
        images = np.stack([scenes[seed % 2] for seed in seeds])
        names = [*OUTPUTS, *inner]
        try:
            outputs = (
                compiled(images)
                if export.tensors
                else dict(zip(names, session.run(names, {INPUT: images}), strict=True))
            )
        except Exception as error:  # each runtime has kinds of its own
            raise UserError(
                f"{export.path}: was not written, because it fails on {shape[1]} x {shape[0]} px ({error}). Only "
                "layers whose trace holds at every size can be exported."
            ) from error
        yield images, {name: outputs[name] for name in names}
