"""Training a gate on a split's labels.

A wrongly open cell costs a little time, and a wrongly closed one an object. So the gate is also shown what the data
lacks: its objects alone on other ground, unknown things on plain ground, and poor light. All of these must open it.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sora_det.common.progress import progress
from sora_det.datasets.annotations import Split
from sora_det.datasets.augment import Sample
from sora_det.datasets.crops import Cropping, CropSet
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.objects import Objects
from sora_det.datasets.training import Draw
from sora_det.datasets.training_images import TrainingImages
from sora_det.engine.optim.muon import INNER, Muon, inner_kernels
from sora_det.evaluation.agreement import ISOLATION, isolated
from sora_det.models.gate import Gate
from sora_det.weights.skipping import CELL
from sora_det.weights.spec import Preprocessing

MAX_STEPS, MAX_PASSES = 4000, 10
SIDE, RATE = 96, 0.01
ON_OBJECTS, ANYWHERE, BARE, REPLAYED = 5, 2, 5, 12
"""A batch's crops: over an object, anywhere, from the emptiest images, and earlier ones that the gate got wrong."""

_MEMORY = 4096  # crops that may be replayed
_MISS_COST = 1.5
_LEAST_SIDE = 4  # smaller objects count neither way
_READING_SHARE, _MAX_IMAGES = 0.2, 1000


def train_gate(
    split: Split, preprocessing: Preprocessing, deadline: float = math.inf, steps: int | None = None
) -> Gate:
    """A gate for a detector of this `preprocessing`. The schedule shortens to end by `deadline`, a `time.monotonic`."""
    start, rng = time.monotonic(), np.random.default_rng(0)
    crops = _Crops(_affordable(split, preprocessing, _READING_SHARE * (deadline - start), rng), preprocessing, rng)
    steps = steps or min(math.ceil(MAX_PASSES * crops.per_pass / (ON_OBJECTS + ANYWHERE + BARE)), MAX_STEPS)
    replay = _Replay(len(preprocessing.bands), rng)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        gate = Gate(len(preprocessing.bands)).to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        inner = inner_kernels(gate)
        groups: list[dict[str, Any]] = [
            {"params": [each for each in gate.parameters() if each in inner], "role": INNER},
            {"params": [each for each in gate.parameters() if each not in inner], "weight_decay": 0},
        ]
        optimiser, start = Muon(groups, RATE, inner_momentum=0.9), time.monotonic()
        for step in progress(range(steps), "Training the gate", unit="step"):
            if (now := time.monotonic()) >= deadline:
                break
            done = max(step / steps, (now - start) / (deadline - start))
            for group in optimiser.param_groups:
                group["lr"] = RATE * min((step + 1) / 20, 1, 1.5 * (1 - done))
            images, targets, places = replay.batch(crops.draw(step))
            losses = gate_loss(gate(images), *targets.unbind(1))
            replay.losses[places] = losses.detach().numpy()
            optimiser.zero_grad()
            losses.mean().backward()
            optimiser.step()
    return gate.eval()


def gate_loss(logits: Tensor, centres: Tensor, inside: Tensor, empty: Tensor) -> Tensor:
    """`(B,)`, from `cell_targets`. Each object must open a cell near its centre, and should open all of its own.

    One open cell costs a whole patch, so empty ground is judged by the highest logit of each block of cells. Open
    blocks share a patch, so each further one costs less.
    """
    missed = F.softplus(-F.max_pool2d(logits, 3, 1, 1)) * centres + 0.1 * F.softplus(-logits) * inside
    opened = F.softplus(F.max_pool2d(logits.masked_fill(empty == 0, -20), 4)).sum((1, 2))
    return _MISS_COST * missed.sum((1, 2)) + 2 * (opened / 2).log1p()


def cell_targets(sample: Sample) -> np.ndarray:
    """Three maps of cells: the weight of the objects centred in each, that of those over it, and 1 if it is empty.

    Objects in a crowd weigh less, since a neighbour opens the gate for them.
    """
    cells = sample.image.shape[0] // CELL
    centres, inside, empty = targets = np.zeros((3, cells, cells), np.float32)
    empty[:] = 1
    for left, top, right, bottom in (np.vstack([sample.boxes, sample.ignored]) // CELL).astype(int).tolist():
        empty[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = 0
    boxes = sample.boxes.clip(0, sample.image.shape[0] - 1)
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1) >= _LEAST_SIDE**2] / CELL
    for left, top, right, bottom in boxes.tolist():
        weight, row, column = len(boxes) ** -0.5, int(top + bottom) // 2, int(left + right) // 2
        centres[row, column] += weight
        own = inside[
            min(round(top), row) : max(round(bottom), row + 1), min(round(left), column) : max(round(right), column + 1)
        ]
        own += weight / own.size
    return targets


def _affordable(split: Split, preprocessing: Preprocessing, seconds: float, rng: np.random.Generator) -> Split:
    """As many of the images as can be decoded in this time."""
    split = replace(split, geometry="box") if split.geometry == "oriented" else split
    order, start = rng.permutation(len(split)), time.monotonic()
    trial = _images(split.subset(order[:4]), preprocessing)
    for index in range(len(trial.split)):
        trial.load(index, np.array([[0, 0], [SIDE, SIDE]]))
    count = len(trial.split) * seconds / max(time.monotonic() - start, 1e-6)
    count, bare = int(np.clip(count, 16, _MAX_IMAGES)), _counts(split)[order] == 0
    return split.subset([*order[~bare][:count], *order[bare][: count // 4]])


def _by_company(split: Split, zooms: np.ndarray) -> Split:
    """With two classes, the objects that stand apart and the others, so that crops can show each as often."""
    alone = [
        isolated(boxes, ISOLATION / 2 / zoom)
        for boxes, zoom in zip(np.split(split.boxes, split.offsets[1:-1]), zooms, strict=True)
    ]
    return replace(split, labels=np.concatenate(alone).astype(np.int64))


def _counts(split: Split) -> np.ndarray:
    return np.bincount(Objects.of(split).images, minlength=len(split))


def _images(split: Split, preprocessing: Preprocessing) -> TrainingImages:
    cache = partial(ImageCache, bands=preprocessing.bands, value_range=preprocessing.value_range)
    return TrainingImages(split, preprocessing.size, preprocessing.scale, cache=cache)


class _Crops:
    """Fresh training crops. `per_pass` of them are as large as the split."""

    def __init__(self, split: Split, preprocessing: Preprocessing, rng: np.random.Generator) -> None:
        self._rng, images = rng, _images(split, preprocessing)
        cropping = Cropping(SIDE, zoom=(0.65, 1.6), mosaic=0, on_objects=0, turn=True, hsv=(0.05, 0.7, 0.4))
        self._ground = CropSet(split, cropping, images)
        self.per_pass = len(self._ground)
        self._objects = CropSet(_by_company(split, images.zooms), replace(cropping, on_objects=1, rarity=1), images)
        counts = _counts(split)
        emptiest = split.subset(np.argsort(counts, kind="stable")[: max((counts == 0).sum() + 1, len(split) // 30)])
        self._bare = CropSet(emptiest, cropping, _images(emptiest, preprocessing))

    def draw(self, step: int) -> list[Sample]:
        rng, samples = self._rng, [self._objects[Draw(step, index)] for index in range(ON_OBJECTS)]
        samples += [self._ground[Draw(step, ON_OBJECTS + index)] for index in range(ANYWHERE)]
        for index in range(len(samples), len(samples) + BARE):
            sample, chance = self._bare[Draw(step, index)], rng.random()
            if chance < 0.4:
                sample = _with_object(sample, samples[rng.integers(ON_OBJECTS)], rng)
            elif chance < 0.7:
                sample = _with_blob(sample, rng)
            samples.append(sample)
        return [each._replace(image=_relit(each.image, rng)) for each in samples]


class _Replay:
    """The latest crops, which come again, turned, in proportion to their last loss. Most ground is easy."""

    def __init__(self, bands: int, rng: np.random.Generator) -> None:
        self._images = np.zeros((_MEMORY, SIDE, SIDE, bands), np.uint8)
        self._targets = np.zeros((_MEMORY, 3, SIDE // CELL, SIDE // CELL), np.float32)
        self.losses, self._added, self._rng = np.zeros(_MEMORY), 0, rng

    def batch(self, fresh: list[Sample]) -> tuple[Tensor, Tensor, np.ndarray]:
        """uint8 images, their `cell_targets`, and their places in `losses`."""
        places = (self._added + np.arange(len(fresh))) % _MEMORY
        self._added += len(fresh)
        self._images[places], self._targets[places] = [each.image for each in fresh], list(map(cell_targets, fresh))
        odds = self.losses[: self._added].clip(0.01, 3)  # some labelled objects cannot be seen at all
        places = np.r_[places, self._rng.choice(len(odds), REPLAYED, p=odds / odds.sum())]
        images = torch.from_numpy(self._images[places]).permute(0, 3, 1, 2)
        turns = int(self._rng.integers(4))
        images, targets = (each.rot90(turns, (2, 3)) for each in (images, torch.from_numpy(self._targets[places])))
        return images.contiguous(memory_format=torch.channels_last), targets, places


def _with_object(ground: Sample, donor: Sample, rng: np.random.Generator) -> Sample:
    """The ground with the middle of one of the donor's objects. No rim of other ground may give it away."""
    if not len(donor.boxes):
        return ground
    box = donor.boxes[rng.integers(len(donor.boxes))]
    centre, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
    return _pasted(ground, donor.image, centre, sides * rng.uniform(0.6, 0.9, 2), 0, 2)


def _with_blob(ground: Sample, rng: np.random.Generator) -> Sample:
    """The ground with a small patch of any colour."""
    centre, sides = rng.uniform(8, SIDE - 8, 2), rng.uniform(2.5, 7) * np.array([1, rng.uniform(1.2, 3)])
    colour = ground.image[int(centre[1]), int(centre[0])] + rng.normal(0, 40) + rng.normal(0, 30, ground.image.shape[2])
    over = np.broadcast_to(colour.clip(0, 255), ground.image.shape)
    return _pasted(ground, over, centre, sides, rng.uniform(0, 180), 3)


def _pasted(
    ground: Sample, over: np.ndarray, centre: np.ndarray, sides: np.ndarray, degrees: float, contrast: float
) -> Sample:
    """The ground with an ellipse of `over` as one more object, if that differs by `contrast` times its texture."""
    reach = np.maximum(sides.max() / 2 + 2, 16)
    (left, top), (right, bottom) = np.array([centre - reach, centre + reach]).clip(0, SIDE).astype(int)
    image, mask = ground.image.copy(), np.zeros((bottom - top, right - left), np.float32)
    cv2.ellipse(mask, ((centre - (left, top)).tolist(), sides.tolist(), degrees), (1,), cv2.FILLED)
    under = image[top:bottom, left:right].astype(np.float32)
    change = cv2.GaussianBlur(mask, (3, 3), 0.6)[..., None] * (over[top:bottom, left:right] - under)
    if not (np.abs(change).sum((0, 1)) > mask.sum() * (10 + contrast * under.std((0, 1)))).any():
        return ground
    image[top:bottom, left:right] = (under + change).round()
    half = np.maximum(sides / 2 if degrees == 0 else sides.mean(keepdims=True) / 2, _LEAST_SIDE / 2 + 0.1)
    return ground._replace(image=image, boxes=np.vstack([ground.boxes, np.r_[centre - half, centre + half]]))


def _relit(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Now and then: dusk, haze, or a camera without colour."""
    chance = rng.random()
    if chance < 0.2:
        gain = rng.uniform(0.3, 0.8)
        return (image * np.float32(gain) + np.float32((1 - gain) * rng.choice([0, 100, 200]))).astype(np.uint8)
    if chance < 0.27:
        return np.broadcast_to(image.mean(2, keepdims=True).astype(np.uint8), image.shape)
    return image
