"""Training a gate on a split's labels.

A wrongly open cell costs a little time, and a wrongly closed one an object. So the gate is also shown what the data
lacks: its objects alone on other ground, unknown things on plain ground, and poor light. All of these must open it.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import partial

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
from sora_det.datasets.scale import TrainingScale
from sora_det.datasets.training import Draw
from sora_det.datasets.training_images import TrainingImages
from sora_det.engine.optim.muon import INNER, Muon, inner_kernels
from sora_det.models.gate import Gate
from sora_det.weights.skipping import CELL
from sora_det.weights.spec import Preprocessing

STEPS = 3000
SIDE, BATCH, RATE = 96, 24, 0.01

_ON_OBJECTS = 0.4
_PASTED, _UNKNOWN = 0.25, 0.1
"""The shares of the other crops that get a labelled object, and a plain blob."""
_SHIFT, _MISS_COST = 0, 2
_LEAST_SIDE = 4  # smaller objects count neither way
_READING_SHARE = 0.25


def train_gate(split: Split, preprocessing: Preprocessing, deadline: float = math.inf, steps: int = STEPS) -> Gate:
    """A gate for a detector of this `preprocessing`. The schedule shortens to end by `deadline`, a `time.monotonic`."""
    start, rng = time.monotonic(), np.random.default_rng(0)
    crops = _Crops(_affordable(split, preprocessing, _READING_SHARE * (deadline - start), rng), preprocessing, rng)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        gate = Gate(len(preprocessing.bands)).to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        inner = inner_kernels(gate)
        groups = [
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
            images, *targets = crops.batch(step)
            optimiser.zero_grad()
            gate_loss(gate(images), *targets).backward()
            optimiser.step()
    return gate.eval()


def gate_loss(logits: Tensor, centres: Tensor, inside: Tensor, empty: Tensor) -> Tensor:
    """Each object must open a cell at its centre, and should open all of its own. One open cell costs a whole patch,
    so empty ground is judged by the highest logit of each block of cells. The targets are `cell_targets`."""
    logits = logits + _SHIFT
    missed = F.softplus(-F.max_pool2d(logits, 3, 1, 1)) * centres + 0.15 * F.softplus(-logits) * inside
    opened = F.softplus(F.max_pool2d(logits.masked_fill(~empty, -20), 4)).sum((1, 2))
    return (_MISS_COST * missed.sum() + opened.log1p().sum()) / len(logits)


def cell_targets(sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell: the weight of the objects centred in it, that of the objects over it, and whether it is empty.

    Objects in a crowd weigh less, since a neighbour opens the gate for them.
    """
    cells = sample.image.shape[0] // CELL
    centres, inside = np.zeros((2, cells, cells), np.float32)
    empty = np.ones((cells, cells), bool)
    for left, top, right, bottom in (np.vstack([sample.boxes, sample.ignored]) // CELL).astype(int).tolist():
        empty[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = False
    boxes = sample.boxes.clip(0, sample.image.shape[0] - 1)
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1) >= _LEAST_SIDE**2] / CELL
    for left, top, right, bottom in boxes.tolist():
        weight, row, column = len(boxes) ** -0.5, int(top + bottom) // 2, int(left + right) // 2
        centres[row, column] += weight
        own = inside[
            min(round(top), row) : max(round(bottom), row + 1), min(round(left), column) : max(round(right), column + 1)
        ]
        own += weight / own.size
    return centres, inside, empty


def _affordable(split: Split, preprocessing: Preprocessing, seconds: float, rng: np.random.Generator) -> Split:
    """As many of the images as can be decoded in this time."""
    split = replace(split, geometry="box") if split.geometry == "oriented" else split
    order, start = rng.permutation(len(split)), time.monotonic()
    trial = _images(split.subset(order[:4]), preprocessing)
    for index in range(len(trial.split)):
        trial.load(index, np.array([[0, 0], [SIDE, SIDE]]))
    count = len(trial.split) * seconds / max(time.monotonic() - start, 1e-6)
    count, bare = int(np.clip(count, 16, 2000)), _counts(split)[order] == 0
    return split.subset([*order[~bare][:count], *order[bare][: count // 4]])


def _counts(split: Split) -> np.ndarray:
    return np.bincount(Objects.of(split).images, minlength=len(split))


def _images(split: Split, preprocessing: Preprocessing) -> TrainingImages:
    stored = preprocessing.scale
    scale = stored and TrainingScale(stored.frames, stored.zoom, stored.gsd, stored.object_sides)
    cache = partial(ImageCache, bands=preprocessing.bands, value_range=preprocessing.value_range)
    return TrainingImages(split, preprocessing.size, scale, cache=cache)


class _Crops:
    def __init__(self, split: Split, preprocessing: Preprocessing, rng: np.random.Generator) -> None:
        images, self._rng = _images(split, preprocessing), rng
        cropping = Cropping(SIDE, zoom=(0.65, 1.6), mosaic=0, turn=True, hsv=(0.05, 0.7, 0.4))
        self._objects, self._ground = (CropSet(split, replace(cropping, on_objects=each), images) for each in (1, 0))
        counts = _counts(split)
        emptiest = split.subset(np.argsort(counts, kind="stable")[: max((counts == 0).sum() + 1, len(split) // 30)])
        self._bare = CropSet(emptiest, replace(cropping, on_objects=0), _images(emptiest, preprocessing))

    def batch(self, step: int) -> list[Tensor]:
        """uint8 images, and their `cell_targets`."""
        rng, count = self._rng, round(_ON_OBJECTS * BATCH)
        samples = [self._objects[Draw(step, index)] for index in range(count)]
        for index in range(count, BATCH):
            sample, chance = (self._bare if index % 3 else self._ground)[Draw(step, index)], rng.random()
            if not len(sample.boxes) and chance < _PASTED:
                sample = _with_object(sample, samples[rng.integers(count)], rng)
            elif not len(sample.boxes) and chance < _PASTED + _UNKNOWN:
                sample = _with_blob(sample, rng)
            samples.append(sample)
        images = torch.from_numpy(np.stack([_relit(each.image, rng) for each in samples])).permute(0, 3, 1, 2)
        return [images, *(torch.from_numpy(np.stack(each)) for each in zip(*map(cell_targets, samples), strict=True))]


def _with_object(ground: Sample, donor: Sample, rng: np.random.Generator) -> Sample:
    """Empty ground with one of the donor's objects. It is cloned by its differences, so that no seam gives it away."""
    if not len(donor.boxes):
        return ground
    box = donor.boxes[rng.integers(len(donor.boxes))]
    mask = _ellipse((box[:2] + box[2:]) / 2, (box[2:] - box[:2]) * 1.2 + 1, 0)
    rim = cv2.blur(mask, (7, 7))[..., None] * (mask[..., None] < 0.1)
    shift = ((ground.image.astype(np.float32) - donor.image) * rim).sum((0, 1)) / max(rim.sum(), 1e-6)
    return ground._replace(image=_blended(ground.image, donor.image + shift, mask), boxes=box[None])


def _with_blob(ground: Sample, rng: np.random.Generator) -> Sample:
    """Empty ground with a small patch of any colour that stands out from the ground's own texture."""
    centre, sides = rng.uniform(8, SIDE - 8, 2), rng.uniform(4, 10) * np.array([1, rng.uniform(1, 2.5)])
    left, top = np.maximum(centre - 24, 0).astype(int)
    around = ground.image[top : top + 48, left : left + 48].reshape(-1, ground.image.shape[2])
    mean, spread = around.mean(0), around.std(0).max()
    colour = (mean + rng.normal(0, 30 + 4 * spread, len(mean))).clip(0, 255)
    if np.abs(colour - mean).max() < 20 + 5 * spread:
        return ground
    image = _blended(ground.image, colour.astype(np.float32), _ellipse(centre, sides, rng.uniform(0, 180)))
    return ground._replace(image=image, boxes=np.array([[*centre - sides.mean() / 2, *centre + sides.mean() / 2]]))


def _ellipse(centre: np.ndarray, sides: np.ndarray, degrees: float) -> np.ndarray:
    mask = np.zeros((SIDE, SIDE), np.float32)
    cv2.ellipse(mask, (centre.tolist(), sides.tolist(), degrees), (1,), cv2.FILLED)
    return cv2.GaussianBlur(mask, (3, 3), 0)


def _blended(image: np.ndarray, over: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return (image + mask[..., None] * (over - image)).clip(0, 255).round().astype(np.uint8)


def _relit(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Now and then: dusk, haze, or a camera without colour."""
    chance = rng.random()
    if chance < 0.2:
        gain = rng.uniform(0.3, 0.8)
        return (image * np.float32(gain) + np.float32((1 - gain) * rng.choice([0, 100, 200]))).astype(np.uint8)
    if chance < 0.27:
        return np.broadcast_to(image.mean(2, keepdims=True).astype(np.uint8), image.shape)
    return image
