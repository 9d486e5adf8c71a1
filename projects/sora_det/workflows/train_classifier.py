"""Training the crop classifier on a data set's labelled objects."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.pipeline import ordered_map
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import DataOptions, open_dataset
from sora_det.models.precision import choose_device, fast_dtype
from sora_det.weights.classifier import CROP_SIZE, ClassifierSpec, CropClassifier, cut_crops

MAX_CROPS = 100_000
"""Crops are held in memory, 15 kB each. Beyond this many, the commonest classes are sampled."""
MAX_VAL_CROPS = 10_000
LEARNING_RATE = 1e-3
_SHIFT = 4

logger = logging.getLogger("sora_det")


@dataclass(frozen=True)
class ClassifierRun:
    """`accuracy` is percent of the validation crops, and `class_accuracy` the same for each class that has any."""

    path: str
    crops: int
    accuracy: float | None
    class_accuracy: dict[str, float]
    seconds: float


def train_classifier(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    data_options: DataOptions | None = None,
    epochs: int = 10,
    batch: int = 64,
    weights: str | Path | None = None,
    mix: float = 0.5,
    device: str | None = None,
    seed: int = 0,
) -> ClassifierRun:
    """Train from scratch or from `weights`, a ResNet-18 in safetensors. `out` is written after every epoch."""
    started, out = time.perf_counter(), Path(out).expanduser()
    if os.path.lexists(out):
        raise UserError(f"{out}: exists already. Choose another --out, or remove it.")
    if not 0 <= mix <= 1 or epochs < 1 or batch < 1 or not 0 <= seed < 2**32:
        raise UserError("--mix must be from 0 to 1, --epochs and --batch at least 1, and --seed from 0 to 2^32 - 1.")
    target = choose_device(device)
    # Not by `seed`: the images that a detector holds out must stay unseen, or its scores with this would be too high.
    dataset = open_dataset(data, data_options)
    training, validation = dataset.for_training()
    dataset.report()
    if len(training.classes) < 2:
        raise UserError(
            f"{dataset.path}: has one class, so a classifier has nothing to decide. Use the detector alone."
        )
    if training.geometry == "point":
        raise UserError(f"{dataset.path}: has points, and crops are cut from boxes. Use the detector alone.")
    torch.manual_seed(seed)
    classifier = CropClassifier(ClassifierSpec(training.classes, mix))
    if weights is not None:
        classifier.start_from(Path(weights).expanduser())
    write_file(out, b"")  # a folder that cannot be written should not come to light after an epoch
    out.unlink()

    random = np.random.default_rng(seed)
    crops, labels = gather_crops(training, MAX_CROPS, _SHIFT, random)
    held_crops, held_labels = gather_crops(validation, MAX_VAL_CROPS, 0, random)
    classifier.to(target, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(classifier.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    steps = math.ceil(len(crops) / batch)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step / (epochs * steps)))
    for epoch in range(1, epochs + 1):
        classifier.train()
        for rows in progress(np.array_split(random.permutation(len(crops)), steps), f"Epoch {epoch}", unit="batch"):
            logits = _logits(classifier, _augment(crops[rows], random, target))
            F.cross_entropy(logits, torch.from_numpy(labels[rows]).to(target)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        classifier.save(out)
        right = _predict(classifier, held_crops, target) == held_labels
        accuracy = 100 * float(right.mean()) if len(right) else None
        logger.info(
            "Epoch %d of %d: validation accuracy %s.", epoch, epochs, f"{accuracy:.1f}%" if len(right) else "unknown"
        )
    by_class = {training.classes[c]: 100 * float(right[held_labels == c].mean()) for c in np.unique(held_labels)}
    return ClassifierRun(str(out), len(crops), accuracy, by_class, time.perf_counter() - started)


def gather_crops(split: Split, limit: int, margin: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Crops and labels of the split's objects; of more than `limit`, rare classes keep all of theirs."""
    objects = [split.objects(index) for index in range(len(split))]
    labels = np.concatenate([each for _, each in objects])
    turns = np.zeros(len(labels), np.int64)
    for label in np.unique(labels):
        turns[labels == label] = random.permutation(np.count_nonzero(labels == label))
    chosen = np.zeros(len(labels), bool)
    chosen[np.argsort(turns, kind="stable")[:limit]] = True
    by_image = np.split(chosen, np.cumsum([len(each) for _, each in objects])[:-1])
    wanted = [index for index, mask in enumerate(by_image) if mask.any()]

    def cut(index: int) -> np.ndarray:
        return cut_crops(split.source(index).whole(), objects[index][0][by_image[index]], margin)

    side, filled = CROP_SIZE + 2 * margin, 0
    crops = np.empty((np.count_nonzero(chosen), side, side, 3), np.uint8)
    parts = ordered_map(cut, wanted, torch.get_num_threads())
    for part in progress(parts, f"Cutting {split.name}", total=len(wanted)):
        crops[filled : filled + len(part)] = part
        filled += len(part)
    return crops, labels[chosen]


def _rate(done: float) -> float:
    """A short warm-up, then linearly down to nothing."""
    return min(0.1 + 18 * done, (1 - done) / 0.95)


def _augment(crops: np.ndarray, random: np.random.Generator, device: torch.device) -> Tensor:
    """Shift each crop as a detector's box errs, mirror half of them, and change their brightness."""
    views = np.lib.stride_tricks.sliding_window_view(crops, (CROP_SIZE, CROP_SIZE, 3), (1, 2, 3))  # type: ignore[call-overload]
    rows, columns = random.integers(2 * _SHIFT + 1, size=(2, len(crops)))
    shifted = torch.from_numpy(views[np.arange(len(crops)), rows, columns, 0]).to(device)
    mirror, gain = torch.from_numpy(random.random((2, len(crops), 1, 1, 1), np.float32)).to(device)
    return (torch.where(mirror < 0.5, shifted.flip(2), shifted) * (0.7 + 0.6 * gain)).clamp_(max=255)


def _logits(classifier: CropClassifier, crops: Tensor) -> Tensor:
    with torch.autocast(crops.device.type, torch.bfloat16, enabled=fast_dtype(crops.device) == torch.bfloat16):
        return classifier(crops).float()


@torch.no_grad()
def _predict(classifier: CropClassifier, crops: np.ndarray, device: torch.device) -> np.ndarray:
    classifier.eval()
    chunks = torch.from_numpy(crops).split(256)
    return torch.cat([_logits(classifier, chunk.to(device)).argmax(1).cpu() for chunk in chunks]).numpy()
