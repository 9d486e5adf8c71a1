"""`sora-det calibrate`: fit INT8 and the gate to finished weights, and measure on validation what each loses."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.annotations import NAMELESS, Kind, Split
from sora_det.datasets.dataset import DataOptions, Dataset, check_images, open_dataset
from sora_det.datasets.identity import was_trained_on
from sora_det.deploy.calibration import calibrations
from sora_det.evaluation.scores import Scores
from sora_det.geometry.detections import Detections
from sora_det.inference.detector import Detector
from sora_det.inference.runtimes.int8_layers import has_int8_kernels
from sora_det.inference.runtimes.loading import Model, load_model
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.inference.splits import detect_split, detection_limit, main_scores
from sora_det.models.fusion import fuse
from sora_det.weights.exports import Export
from sora_det.weights.files import SHORTCUTS, Weights, is_archive, load_weights, save_weights
from sora_det.weights.quantisation import Quantisation
from sora_det.weights.spec import ModelSpec
from sora_det.weights.zoo import ZOO, zoo_file
from sora_det.workflows.info import shortcut_facts, shortcut_lines
from sora_det.workflows.skipping import calibrate_skipping
from sora_det.workflows.test import check_classes

logger = logging.getLogger("sora_det")

MAX_LOSS = 0.3
"""INT8 is the default only if it costs fewer points of the protocol's main score."""
MIN_OBJECTS = 300
"""With fewer, one object alone moves the score by more than `MAX_LOSS`."""
MIN_SCORE = 5
"""A lower score has too little to lose."""
VALIDATION_PIXELS = 80 * 960 * 544
"""Of the network's input. Validation stops here, once it has `MIN_OBJECTS`."""
TRAINING_SHARE, MIN_SECONDS, MAX_SECONDS = 0.06, 10, 240
"""What calibration takes of a training run's time. A run that has less than the least to give goes without."""

_FLOAT_SHARES = (0, 0.25)
_DENSE_TIME, _INT8_TIME = 0.3, 0.6  # the shares of the time by which each is over


@dataclass(frozen=True)
class Calibrated:
    """The file that `calibrate` wrote, and its description."""

    path: Path
    spec: ModelSpec

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.path), **shortcut_facts(self.spec)}

    def table(self) -> str:
        return "\n".join([*shortcut_lines(shortcut_facts(self.spec)), f"Wrote {self.path}"])


def calibrate(
    weights: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    data_options: DataOptions | None = None,
    splits: Sequence[str] | None = None,
    only: str | None = None,
    minutes: float | None = None,
    device: str | None = None,
) -> Calibrated:
    """Add the shortcuts to `weights`, in place or in `out`. The network's own tensors do not change.

    Args:
        splits: the names of the splits to fit on and to validate on.
        only: one of `SHORTCUTS`; what the weights hold of the other stays.
        minutes: about the most that it may take.
        device: where the float32 network runs. INT8 runs on the CPU.
    """
    if only not in (None, *SHORTCUTS):
        raise UserError(f"--only {only}: is unknown. Choose from {', '.join(SHORTCUTS)}.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError(f"--minutes {minutes}: is out of range. Give a number above 0.")
    deadline, model = time.monotonic() + 60 * (minutes or math.inf), load_model(weights)
    if isinstance(model, Export):
        raise UserError(f"{model.path}: is an export. Give the weights that it was made from.")
    path = _destination(model.path, out)
    if not model.build().fixed_shapes:
        raise UserError(f"{model.path}: is an R-CNN, which takes no shortcuts. Use it as it is.")
    reading = DataOptions.of(data_options).for_geometry(model.spec.geometry)
    train, val = calibration_splits(model, open_dataset(data, reading), splits)
    model = add_shortcuts(model, train, val, deadline, device, [only] if only else list(SHORTCUTS))
    save_weights(path, model.spec, {**model.state, **model.extras})
    return Calibrated(path, model.spec)


def calibration_splits(model: Model, dataset: Dataset, names: Sequence[str] | None = None) -> tuple[Split, Split]:
    """Those to fit on and to validate on."""
    train, val = dataset.for_training(*(names or ())[:2])  # type: ignore[arg-type]
    # Where this data has the split that the weights were validated on, `val` might hold their training images.
    held_out = None if names else model.spec.held_out
    if held_out and (own := dataset.split(None, held_out)).identify()[1] == held_out[1]:
        val = own
    if val.classes == (NAMELESS,) and len(model.spec.classes) == 1:
        train, val = (each.with_classes(model.spec.classes) for each in (train, val))
    check_classes([model], val)
    check_images(val)
    if seen := was_trained_on(val, model.spec.trained_on).sum():
        logger.warning("The weights were trained on %d of the %d images of %s.", seen, len(val), val.name)
    return train, val


def add_shortcuts(
    weights: Weights,
    train: Split,
    val: Split,
    deadline: float = math.inf,
    device: str | None = None,
    shortcuts: Sequence[str] = tuple(SHORTCUTS),
) -> Weights:
    """`weights` with these shortcuts fitted on `train`, and judged on a seeded sample of `val`.

    The nearer the `deadline`, a `time.monotonic`, the smaller that sample is.
    """
    start = time.monotonic()
    dense_end, int8_end = (start + share * (deadline - start) for share in (_DENSE_TIME, _INT8_TIME))
    order = _sample(val, weights.spec)
    sample = val.subset(order)
    dense = list(_detect(weights, sample, "float32", device, dense_end))
    if len(dense) < len(sample):
        message = "There was time to validate on %d of %d images. `sora-det calibrate` without --minutes takes all."
        logger.info(message, len(dense), len(sample))
    if "int8" in shortcuts:
        scored, seconds = sample.subset(range(len(dense))), time.monotonic() - start
        weights = _add_int8(weights.without("int8"), train, scored, dense, int8_end, seconds)
    if "skipping" in shortcuts:
        weights = calibrate_skipping(weights, train, val, order[: len(dense)].tolist(), dense, deadline)
    return weights


def calibration_seconds(run_seconds: float, val: Split | None) -> float:
    """What a training run of this length gives to `calibrate_run`; 0 if nothing could come of it."""
    seconds = min(TRAINING_SHARE * run_seconds, MAX_SECONDS)
    return seconds if seconds >= MIN_SECONDS and val is not None and _objects(val) >= MIN_OBJECTS else 0


def calibrate_run(path: Path, train: Split, val: Split, seconds: float, device: str) -> None:
    """Add the shortcuts to the weights that a run has written. The file is replaced whole, or not at all."""
    try:
        deadline, weights = time.monotonic() + seconds, load_weights(path)
        if not weights.build().fixed_shapes:
            return
        logger.info("Training is done, and %s is ready to use. Calibrating it for faster detection.", path)
        weights = add_shortcuts(weights, train, val, deadline, device)
        save_weights(path, weights.spec, {**weights.state, **weights.extras})
    except Exception as error:  # whatever fails here must not fail the run
        logger.warning("%s stays uncalibrated (%s). `sora-det calibrate` tries again.", path, error)
        return
    for line in shortcut_lines(shortcut_facts(weights.spec)):
        logger.info("%s", line)


def judge(before: Scores, after: Scores, split: Split) -> Quantisation:
    """From the scores of `split` in float32 and in INT8."""
    metric, objects = before.headline, _objects(split)
    score, rounded = (float(np.nan_to_num(each.summary[metric]).clip(0, 100)) for each in (before, after))
    if objects < MIN_OBJECTS:
        reason = f"validation had {objects} objects, and it takes {MIN_OBJECTS} to judge INT8"
    elif score < MIN_SCORE:
        reason = f"validation scored {score:.1f} {metric}, too little to judge INT8"
    else:
        reason = f"INT8 lost {score - rounded:.2f} {metric} in validation" if score - rounded >= MAX_LOSS else ""
    return Quantisation(not reason, reason, metric, round(score, 3), round(score - rounded, 3), len(split), objects)


def _sample(val: Split, spec: ModelSpec) -> np.ndarray:
    """Seeded images, until they hold `VALIDATION_PIXELS` and, if the split has so many, `MIN_OBJECTS`."""
    order, rule = np.random.default_rng(0).permutation(len(val)), ScaleRule(spec.preprocessing)
    counts = np.bincount(val.owners[val.kinds == Kind.OBJECT], minlength=len(val))
    pixels, missing = 0, MIN_OBJECTS if counts.sum() >= MIN_OBJECTS else 0
    for taken, index in enumerate(order.tolist(), 1):
        windows = rule.plan(SourceFacts(tuple(val.shapes[index].tolist()), val.gsd(index))).windows
        pixels, missing = pixels + sum(math.prod(window.shape) for window in windows), missing - counts[index]
        if pixels >= VALIDATION_PIXELS and missing <= 0:
            return order[:taken]
    return order


def _add_int8(
    weights: Weights, train: Split, val: Split, dense: Sequence[Detections], deadline: float, seconds: float
) -> Weights:
    """With as few layers in float as validation allows. If it allows none, the fastest stays for those who ask.

    The first try is validated for the `seconds` that `dense` took, even past the deadline: less would show nothing.
    """

    def stored(finding: Quantisation, tensors: dict[str, Any]) -> Weights:
        spec = msgspec.structs.replace(weights.spec, int8=finding)
        return replace(weights, spec=spec, extras={**weights.extras, **tensors})

    attempts: list[Any] = []
    for each in calibrations(weights, fuse(weights.build(), in_place=True), train, _FLOAT_SHARES):
        tensors = each.tensors()
        if not has_int8_kernels() or not each.means:
            cause = "the processor that calibrated it could not run it" if each.means else "it spoils every layer"
            return stored(Quantisation(reason=f"INT8 was not validated: {cause}"), tensors)
        end = deadline if attempts else max(deadline, time.monotonic() + seconds)
        rounded = list(_detect(stored(Quantisation(), tensors), val, "int8", "cpu", end))
        if attempts and len(rounded) < attempts[0].spec.int8.images:  # a smaller sample cannot overrule a larger
            break
        scored = val.subset(range(len(rounded)))
        before, after = (main_scores(weights.spec, scored, found[: len(scored)]) for found in (dense, rounded))
        attempts.append(stored(finding := judge(before, after, scored), tensors))
        if finding.enabled:
            return attempts[-1]
        if finding.objects < MIN_OBJECTS or finding.score < MIN_SCORE:
            break
    return attempts[0]


def _detect(weights: Weights, split: Split, precision: str, device: str | None, end: float) -> Iterator[Detections]:
    """On all ground, for at least one image, until the time is `end`."""
    options = {"precision": precision, "device": device, "skip": False, "max_detections": detection_limit(split)}
    detector = Detector.for_scoring(weights, **options)
    for found in progress(detect_split(detector, split), f"Validating in {precision}", total=len(split)):
        yield found
        if time.monotonic() > end:
            return


def _objects(split: Split) -> int:
    return int((split.kinds == Kind.OBJECT).sum())


def _destination(source: Path, out: str | Path | None) -> Path:
    """Never a checkpoint, whose training state would be lost, nor, unless it is named, a file of the zoo."""
    path = source if out is None else Path(out).expanduser()
    if out is None and source.resolve() in {zoo_file(name).resolve() for name in ZOO}:
        raise UserError(f"{source}: came with SORA-DET. Give --out FILE for the calibrated copy.")
    if path.is_dir() or path.suffix.lower() in (".pt", ".pth") or (path.is_file() and is_archive(path)):
        kind = "a folder" if path.is_dir() else "a checkpoint's name"
        raise UserError(f"{path}: is {kind}. Give --out a file, such as calibrated.safetensors.")
    return path
