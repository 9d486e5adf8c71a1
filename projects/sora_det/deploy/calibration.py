"""Calibrating INT8: the ranges and means of a network's maps around training objects."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, cycle, islice, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.common.progress import progress
from sora_det.datasets.annotations import Kind, Split
from sora_det.deploy.sensitivity import MAX_NOISE, layer_noise
from sora_det.geometry.resize import resize, to_canvas
from sora_det.inference.inputs import read_window
from sora_det.inference.runtimes.int8_layers import PIXELS, Calibration, quantise_layers
from sora_det.inference.runtimes.int8_maps import LEVELS, Grid, parts_of
from sora_det.inference.scale import ScaleRule, SourceFacts
from sora_det.inference.tiling.grid import Window
from sora_det.models.detectors.network import Network
from sora_det.weights.files import Weights
from sora_det.weights.spec import Preprocessing

CROPS = 32
CROP_SIDE = 320
RANGE_QUANTILE = 0.75
"""A map's range holds all of its values in this share of the crops. Wider ones round more than they spare clipping."""

_PROBES = 2
_CROPS_PER_IMAGE = 4


def calibration_crops(split: Split, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    """uint8 `(H, W, bands)` at the scale rule's zoom, each around a seeded object, with the classes in turn.

    Objects give the largest values, so crops of sparse imagery that were taken anywhere would clip just those.
    """
    random, rule = np.random.default_rng(0), ScaleRule(preprocessing)
    rows = random.permutation(np.flatnonzero(split.kinds == Kind.OBJECT))
    by_class = [rows[split.labels[rows] == label][:CROPS] for label in np.unique(split.labels[rows])]
    in_turn = (row for row in chain(*zip_longest(*by_class)) if row is not None)
    owners, boxes = split.owners, split.clipped_boxes()
    places = [(owners[row], (boxes[row, 1::-1] + boxes[row, :1:-1]) / 2) for row in in_turn]
    places = places or [(index, random.random(2) * split.shapes[index]) for index in range(min(len(split), CROPS))]
    for index, centre in islice(cycle(places), min(CROPS, len(places), _CROPS_PER_IMAGE * len(split))):
        reader = split.source(index, preprocessing.bands, preprocessing.value_range)
        zoom, shape = rule.plan(SourceFacts.of(reader, split.gsd(index))).scale.zoom, np.array(reader.shape)
        sides = np.minimum(shape, math.ceil(CROP_SIDE / zoom))
        corner = (centre - sides / 2).clip(0, shape - sides).astype(int)
        height, width = (sides * zoom).round().clip(1, CROP_SIDE).astype(int).tolist()
        window = Window(*corner.tolist(), *sides.tolist(), (height, width))  # type: ignore[call-arg]
        if (pixels := read_window(reader, window, len(preprocessing.bands))) is not None:
            yield resize(pixels, window.shape)


def record(network: Network, crops: Iterable[np.ndarray]) -> Calibration:
    """The calibration of every convolution of a fused float32 network, which is left as it is."""
    recorder, network = _Recorder(), copy.deepcopy(network).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    quantise_layers(network, recorder)
    with torch.inference_mode():
        for crop in crops:
            network.candidates(torch.from_numpy(to_canvas([crop], crop.shape[:2])).permute(0, 3, 1, 2), 1)
    if not recorder.extremes:
        raise UserError("INT8 has no pixels to be calibrated on. Give data whose training split has images.")
    ranges = {
        name: (np.quantile(lows, 1 - RANGE_QUANTILE), np.quantile(highs, RANGE_QUANTILE))
        for name, (lows, highs) in ((name, np.transpose(each)) for name, each in recorder.extremes.items())
    }
    return Calibration(ranges, {name: torch.stack(each).mean(0) for name, each in recorder.inputs.items()})


def calibrations(weights: Weights, network: Network, train: Split, shares: Sequence[float]) -> list[Calibration]:
    """The weights' own, or else one recorded on `train`, in ever slower and more exact forms.

    Each leaves the noisy layers of the fused `network` in float, and at least its share of all.
    """
    calibration = Calibration.read(weights.extras, network, weights.path)
    crops = list(islice(calibration_crops(train, weights.spec.preprocessing), _PROBES if calibration else None))
    calibration = calibration or record(network, progress(crops, "Calibrating INT8", unit="crop"))
    noise = layer_noise(network, [to_canvas([crop], crop.shape[:2]) for crop in crops[:_PROBES]])
    noisy = sum(value > MAX_NOISE for value in noise.values())
    spared = dict.fromkeys(frozenset(islice(noise, max(noisy, math.ceil(share * len(noise))))) for share in shares)
    means = calibration.means
    return [
        Calibration(calibration.ranges, {name: means[name] for name in means if name not in each}) for each in spared
    ]


class _Recorder(Calibration):
    """Runs every layer in float, and rounds each map over its own range, so that maps take the paths that they will."""

    def __init__(self) -> None:
        super().__init__({}, {})
        self.extremes: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)

    def grid(self, name: str, values: Callable[[], Tensor]) -> Grid:
        low, high = map(float, values().permute(0, 2, 3, 1).aminmax())
        if not math.isfinite(high - low):
            raise UserError(f"The network's maps are not numbers at {name}. Its training has diverged.")
        self.extremes[name].append((low, high))
        return Grid.over(low, high)

    def observe(self, name: str, x: Any) -> None:
        parts, values = parts_of(x), x.float()
        if parts and x.origin == PIXELS:  # any pixel may come, whatever the crops hold
            ends = [(code - grid.zero) * grid.step for _, grid in parts for code in (0, LEVELS)]
            self.extremes[f"{name}.input"].append((min(ends), max(ends)))
        else:
            self.grid(f"{name}.input", lambda: values)
        self.inputs[name].append(values.permute(0, 2, 3, 1).flatten(0, 2).mean(0))
