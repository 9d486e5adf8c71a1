"""`sora-det export`: write a model for another runtime, once it is shown to match the original."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_SIZE
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import DataOptions, open_dataset
from sora_det.deploy.saving import destination, save
from sora_det.evaluation.scores import Scores
from sora_det.geometry.resize import PAD_MULTIPLE, Shape
from sora_det.inference.detector import MAX_BATCH, Detector
from sora_det.inference.runtimes.loading import Model, load_model
from sora_det.inference.runtimes.table import TARGETS
from sora_det.inference.splits import detect_split, detection_limit, main_scores
from sora_det.weights.exports import Export
from sora_det.weights.spec import ModelSpec

if TYPE_CHECKING:
    from sora_det.deploy.exporter import Exporter
    from sora_det.weights.files import Weights

logger = logging.getLogger("sora_det")

MAX_DROP = 0.7
MAX_ROWS = 10_000
MAX_INPUT_PIXELS = 32 * 1920 * 1080
"""The check has to run one such input."""

_FLOAT_SHARES = (0, 0.1, 0.25, 0.5)


@dataclass(frozen=True)
class Exported:
    """What `export` wrote and measured.

    Attributes:
        pixels, score: the largest differences between the float graph and the original.
        float_scores, int8_scores: with INT8, of the original and of the export on the validation split.
        float_layers: the convolutions that INT8 left in float.
    """

    path: Path
    pixels: float
    score: float
    float_scores: Scores | None = None
    int8_scores: Scores | None = None
    float_layers: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"path": str(self.path), "difference": {"pixels": self.pixels, "score": self.score}}
        if self.float_scores and self.int8_scores:
            facts |= {"float": self.float_scores.to_json(), "int8": self.int8_scores.to_json()}
            facts["float_layers"] = list(self.float_layers)
        return facts

    def table(self) -> str:
        lines = [f"In float32 the graph is within {self.pixels:.2g} px and {self.score:.2g} in score of the original."]
        if self.float_scores and self.int8_scores:
            lines += [f"Protocol: {self.float_scores.describe()}", "", f"{'':6}{'float':>8}{'INT8':>8}{'change':>8}"]
            for key, before in self.float_scores.summary.items():
                after = self.int8_scores.summary[key]
                lines.append(f"{key:6}{before:8.2f}{after:8.2f}{after - before:+8.2f}")
            lines += ["", f"Layers kept in float: {', '.join(self.float_layers) or 'none'}"]
        return "\n".join([*lines, f"Wrote {self.path}"])


def export(
    weights: str | Path | None,
    to: str,
    out: str | Path,
    *,
    size: int | None = None,
    frame: Shape | None = None,
    batch: int | None = None,
    nms: bool = True,
    max_detections: int | None = None,
    int8: str | Path | None = None,
    data_options: DataOptions | None = None,
    max_drop: float = MAX_DROP,
) -> Exported:
    """Write `weights` (None: the bundled ones) for one of `TARGETS`. If a check fails, nothing is written.

    Args:
        size: the long side at which the export sees an image. By default the weights'.
        frame, batch: fix the input's height and width, and its number of images. By default they are free.
        max_detections: the rows that the graph gives other programs. By default the weights' limit.
        int8: a data set. The export is scored on its validation split. Its training split calibrates weights
            that hold no calibration.
        max_drop: the most points of the protocol's headline score that INT8 may cost.
    """
    _check_options(to, size, frame, batch, max_detections, max_drop)
    path = destination(out, to)
    original = load_model(weights)
    if isinstance(original, Export):
        raise UserError(f"{original.path}: is an export already. Give the weights that it was made from.")
    original = replace(original, spec=_changed(original.spec, size, max_detections))
    if (batch or 1) * max(math.prod(frame or (0,)), original.spec.preprocessing.size**2) > MAX_INPUT_PIXELS:
        raise UserError(f"The input would hold over {MAX_INPUT_PIXELS:,} pixels. Lower --batch, --static or --size.")
    network = original.build()
    if int8 is not None:
        if not network.fixed_shapes:
            raise UserError(f"{original.path}: is an R-CNN, which is not quantised. Leave --int8 out.")
        from sora_det.workflows.calibrate import calibration_splits

        reading = DataOptions.of(data_options).for_geometry(original.spec.geometry)
        train, val = calibration_splits(original, open_dataset(int8, reading))

    from sora_det.deploy.exporter import Exporter

    exporter = Exporter(network, original.without("int8", "skipping").spec, to, path, nms=nms, frame=frame, batch=batch)
    model = exporter.in_float()
    result = Exported(path, *exporter.check(model))
    if int8 is not None:
        model, result = _quantise(exporter, original, train, val, max_drop, result)
    save(model)
    if nms and not model.details.nms:
        logger.info(
            "The graph ends at its %s best oriented boxes. SORA-DET applies NMS to them; another program must too.",
            f"{model.details.candidates:,}",
        )
    if to == "tensorrt":
        logger.info("The graph was checked against TensorRT's limits and run on the CPU. No engine has been built yet.")
    return result


def _check_options(
    to: str, size: int | None, frame: Shape | None, batch: int | None, max_detections: int | None, max_drop: float
) -> None:
    if to not in TARGETS:
        raise UserError(f"--to {to}: is unknown. Choose from {', '.join(TARGETS)}.")
    for name, value, least, most in (
        ("--size", size, PAD_MULTIPLE, MAX_SIZE),
        ("--batch", batch, 1, MAX_BATCH),
        *(("--static", side, PAD_MULTIPLE, MAX_SIZE) for side in frame or ()),
        ("--max-detections", max_detections, 1, MAX_ROWS),
        ("--max-drop", max_drop, 0, 100),
    ):
        if value is not None and not least <= value <= most:
            raise UserError(f"{name}: {value} is out of range. Give a number from {least} to {most:,}.")


def _changed(spec: ModelSpec, size: int | None, max_detections: int | None) -> ModelSpec:
    """Another size multiplies every zoom, as `Detector(size=...)` does."""
    change, preprocessing = msgspec.structs.replace, spec.preprocessing
    if size is not None and (scale := preprocessing.scale):
        factor = size / preprocessing.size
        sides = tuple(side * factor for side in scale.object_sides)
        scale = change(scale, zoom=scale.zoom * factor, gsd=scale.gsd and scale.gsd / factor, object_sides=sides)
        preprocessing = change(preprocessing, scale=scale)
    preprocessing = change(preprocessing, size=size or preprocessing.size)
    return change(spec, preprocessing=preprocessing, max_detections=max_detections or spec.max_detections)


def _quantise(
    exporter: Exporter, original: Weights, train: Split, val: Split, max_drop: float, result: Exported
) -> tuple[Export, Exported]:
    """The first INT8 model that loses little enough, with as few layers in float as that allows."""
    from sora_det.deploy.calibration import calibrations
    from sora_det.inference.runtimes.int8_layers import convolutions
    from sora_det.models.fusion import fuse

    network = fuse(original.build(), in_place=True)
    before, drops = _score(original, val, "Scoring float"), []
    for calibration in calibrations(original, network, train, _FLOAT_SHARES):
        layers = tuple(name for name in convolutions(network) if name not in calibration.means)
        logger.info("Quantising with %d layers in float.", len(layers))
        model = exporter.in_int8(calibration)
        after = _score(model, val, "Scoring INT8", device="cpu")
        drops.append(before.summary[before.headline] - after.summary[before.headline])
        if drops[-1] <= max_drop:
            exporter.check(model)
            return model, replace(result, float_scores=before, int8_scores=after, float_layers=layers)
        logger.info("That loses %.2f %s.", drops[-1], before.headline)
    raise UserError(
        f"{result.path}: was not written, because INT8 loses at least {min(drops):.2f} {before.headline} of "
        f"{before.summary[before.headline]:.2f}. Leave --int8 out, or accept that with a higher --max-drop."
    )


def _score(model: Model, split: Split, label: str, device: str | None = None) -> Scores:
    detector = Detector.for_scoring(model, device=device, max_detections=detection_limit(split))
    return main_scores(model.spec, split, list(progress(detect_split(detector, split), label, total=len(split))))
