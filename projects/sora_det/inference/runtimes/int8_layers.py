"""Convolutions in INT8 on x86 processors, with the oneDNN kernels that PyTorch ships. Nothing is traced or compiled.

Weights get 7 bits. A processor without VNNI adds two 8-bit products in 16 bits, which saturate with 8-bit weights.
Each input channel's step goes into the weights and its zero into the bias, so joined maps keep their own grids.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.common.errors import UserError
from sora_det.inference.runtimes.int8_maps import ACTIVATIONS, Deferred, Grid, Int8Map, Part, joined_codes, parts_of
from sora_det.inference.runtimes.onednn import PackedConv, PackedWeight, has_kernels
from sora_det.models.detectors.network import Network
from sora_det.models.layers import Conv
from sora_det.weights.quantisation import INT8_PREFIX

WEIGHT_LEVELS = 63
RANGES, MEANS = f"{INT8_PREFIX}range.", f"{INT8_PREFIX}mean."
PIXELS = "pixels"
"""The origin of the network's input."""

_MAX_VALUE = 1e9
_MIN_WORK = 128
"""Multiplications per input value, under which rounding a float input costs more than INT8 saves."""


class Calibration:
    """The range of each map, and the mean of each input channel of each convolution that runs in INT8."""

    def __init__(self, ranges: Mapping[str, Sequence[float]], means: Mapping[str, Tensor]) -> None:
        self.ranges, self.means = ranges, means
        self._grids = {name: Grid.over(*each) for name, each in ranges.items()}

    @classmethod
    def read(cls, extras: Mapping[str, Tensor], network: nn.Module, path: Path | str) -> Calibration | None:
        """That of a weights file, checked against its fused network. None if it has none."""
        layers, ranges, means = convolutions(network), {}, {}
        for name, value in extras.items():
            if name.startswith(RANGES):
                sound = _is_vector(value, 2) and bool(value[0] <= value[1])
                ranges[name.removeprefix(RANGES)] = value.tolist() if sound else ()
            elif name.startswith(MEANS):
                layer = layers.get(name.removeprefix(MEANS))
                sound = layer is not None and _is_vector(value, layer.in_channels)
                means[name.removeprefix(MEANS)] = value
            else:
                sound = not name.startswith(INT8_PREFIX)
            if not sound:
                raise UserError(
                    f"{path}: its INT8 calibration is damaged, or is another network's ({name[:80]}). Run "
                    "`sora-det calibrate` on it again, or give --precision float32."
                )
        return cls(ranges, means) if means else None

    def share(self, network: nn.Module) -> float:
        """Of the network's parameters, those that run in INT8."""
        rounded = sum(layer.weight.numel() for name, layer in convolutions(network).items() if name in self.means)
        return rounded / sum(each.numel() for each in network.parameters())

    def tensors(self) -> dict[str, Tensor]:
        """What a weights file holds of it."""
        ranges = {RANGES + name: torch.tensor(each, dtype=torch.float32) for name, each in self.ranges.items()}
        return ranges | {MEANS + name: mean for name, mean in self.means.items()}

    def grid(self, name: str, values: Callable[[], Tensor]) -> Grid | None:
        return self._grids.get(name)

    def observe(self, name: str, x: Any) -> None:
        """Called with each input of each convolution, for a subclass that records them."""


class Int8Conv(nn.Module):
    """A fused `nn.Conv2d` that takes and gives an `Int8Map`. It computes in float if the calibration leaves it out."""

    def __init__(self, conv: nn.Conv2d, name: str, calibration: Calibration, activation: str = "none") -> None:
        super().__init__()
        self.conv, self.origin, self.grids, self._activation = conv, name, calibration, activation
        self._mean = calibration.means.get(name)
        self._worth_rounding = conv.weight.numel() / conv.in_channels / math.prod(conv.stride) >= _MIN_WORK
        self._kernels: dict[object, Any] = {}
        self._shapes: dict[torch.Size, torch.Size] = {}

    def forward(self, x: Any) -> Deferred:
        self.grids.observe(self.origin, x)
        if (shape := self._shapes.get(x.shape)) is None:
            conv = self.conv
            geometry: Any = zip(x.shape[2:], conv.kernel_size, conv.stride, conv.padding, conv.dilation, strict=True)
            sides = ((n + 2 * pad - gap * (side - 1) - 1) // step + 1 for n, side, step, pad, gap in geometry)
            shape = self._shapes[x.shape] = torch.Size((x.shape[0], conv.out_channels, *sides))
        return Deferred(partial(self._evaluate, x), shape, self.origin, self, self._activation)

    __call__ = forward  # a pass calls some 200 of these, and none has hooks

    def _evaluate(self, x: Any, activation: str, grid: Grid | None) -> np.ndarray | Tensor:
        if self._mean is None or not (parts := parts_of(x) or self._rounded(x)):
            return self._in_float(x.float().contiguous(memory_format=torch.channels_last), activation)
        key = tuple([(codes.shape[3], grid) for codes, grid in parts])
        if key not in self._kernels:
            self._kernels[key] = _Kernel(self.conv, key, self._mean)
        return self._kernels[key](parts, activation, grid)

    def _in_float(self, x: Tensor, activation: str) -> Tensor:
        if not has_kernels(torch.float32):  # any processor can calibrate
            return self.conv(x) if activation == "none" else ACTIVATIONS[activation](self.conv(x))
        if activation not in self._kernels:
            self._kernels[activation] = PackedConv([self.conv], activation)
        return self._kernels[activation](x)

    def _rounded(self, x: Any) -> list[Part] | None:
        grid = self.grids.grid(f"{self.origin}.input", x.float) if self._worth_rounding else None
        return grid and [Part.of(x.float(), grid)]


class _Kernel:
    """A convolution's integer weights for inputs on these grids, each for so many channels."""

    def __init__(self, conv: nn.Conv2d, inputs: Sequence[tuple[int, Grid]], mean: Tensor) -> None:
        steps, zeros = np.repeat([grid for _, grid in inputs], [count for count, _ in inputs], 0).T
        scaled = conv.weight * torch.from_numpy(per_filter(conv, steps.astype(np.float32)))[..., None, None]
        codes, scales = round_weights(scaled)
        # The bias also takes back what rounding the weights adds to the output for the mean input.
        sums, exact = codes.sum((2, 3)).numpy() * scales.numpy()[:, None], scaled.sum((2, 3)).numpy()
        shift = ((exact - sums) * per_filter(conv, mean.numpy() / steps) - sums * per_filter(conv, zeros)).sum(1)
        bias = torch.from_numpy(shift.astype(np.float32)) + (0 if conv.bias is None else conv.bias)
        # oneDNN pads with code 0, and is a sixth slower if it is told of another. Copying the input costs less.
        fill = zeros.round().clip(0, 255).astype(np.uint8)
        self._fill = fill if np.ptp(fill) else fill[0]
        self._padding: Any = conv.padding if fill.any() else (0, 0)
        inner = (0, 0) if fill.any() else conv.padding
        geometry = (conv.stride, inner, conv.dilation, conv.groups)
        prepack = torch.ops.onednn.qconv_prepack.default
        self._weight = PackedWeight(partial(prepack, codes.to(torch.int8).contiguous(), scales, 1.0, 0, *geometry))
        self._arguments = (scales, torch.zeros(len(scales), dtype=torch.int64), bias, *geometry)
        self._convolve = torch.ops.onednn.qconv_pointwise.default

    def __call__(self, parts: Sequence[Part], activation: str, grid: Grid | None) -> np.ndarray | Tensor:
        x = torch.from_numpy(joined_codes(parts, self._padding, self._fill).transpose(0, 3, 1, 2))
        output = (1.0, 0, torch.float32) if grid is None else (grid.step, int(grid.zero), None)
        y = self._convolve(x, 1.0, 0, self._weight[x.shape], *self._arguments, *output, activation, [], "")
        return y if grid is None else y.numpy().transpose(0, 2, 3, 1)


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weights as whole numbers of 7 bits, and each filter's step."""
    steps = weight.abs().amax((1, 2, 3)).clamp(min=1e-30) / WEIGHT_LEVELS
    return (weight / steps[:, None, None, None]).round_(), steps


def per_filter(conv: nn.Conv2d, values: np.ndarray) -> np.ndarray:
    """`(O, I / groups)`: of one value for each input channel, those that each filter reads."""
    return values.reshape(conv.groups, -1).repeat(conv.out_channels // conv.groups, 0)


def convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """By name, those that can run in INT8. A subclass may compute anything."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    }


def quantise_layers(network: nn.Module, calibration: Calibration) -> None:
    """Swap the convolutions of a fused float32 network on the CPU for `Int8Conv`."""
    for name, conv in convolutions(network).items():
        place = name.rpartition(".")[0]
        if type(layer := network.get_submodule(place)) is Conv and place and isinstance(layer.bn, nn.Identity):
            network.set_submodule(place, Int8Conv(conv, name, calibration, "swish" if layer.act else "none"))
        else:
            network.set_submodule(name, Int8Conv(conv, name, calibration))
    if isinstance(network, Network) and type(network).normalise is Network.normalise:
        network.normalise = _Pixels(network, calibration)  # type: ignore[method-assign, assignment]


class _Pixels:
    """`Network.normalise` without arithmetic: 8-bit pixels are codes already."""

    def __init__(self, network: Network, calibration: Calibration) -> None:
        self._calibration, self._bands = calibration, [(slice(None), Grid(1 / 255, 0))]
        if network.mean is not None or network.bgr:
            means, deviations = (
                [usual] * network.in_channels if values is None else values.tolist()
                for values, usual in ((network.mean, 0), (network.std, 1))
            )
            grids = (Grid(1 / 255 / std, 255 * mean) for mean, std in zip(means, deviations, strict=True))
            self._bands = [(slice(band, band + 1), grid) for band, grid in enumerate(grids)][
                :: -1 if network.bgr else 1
            ]

    def __call__(self, images: Tensor) -> Int8Map:
        codes = images.to(torch.uint8).numpy().transpose(0, 2, 3, 1)
        return Int8Map([Part(codes[..., bands], grid) for bands, grid in self._bands], PIXELS, self._calibration)


@cache
@torch.no_grad()
def has_int8_kernels() -> bool:
    """Whether this PyTorch has fast kernels for this processor, and they get the largest possible sums right."""
    if not has_kernels(torch.float32):
        return False
    with torch.device("meta"):  # which draws no random numbers
        conv = nn.Conv2d(16, 16, 3, padding=1, bias=False)
    conv.weight = nn.Parameter(torch.tensor([1.0, -1.0]).repeat(8).view(16, 1, 1, 1).repeat(1, 16, 3, 3))
    part = Part(np.full((1, 4, 4, 16), 255, np.uint8), Grid(1, 5))
    expected = F.conv2d(torch.full((1, 16, 4, 4), 250.0), conv.weight, padding=1)
    try:
        result = _Kernel(conv, [(16, part.grid)], torch.zeros(16))([part], "none", None)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(torch.as_tensor(result), expected, rtol=1e-4)


def _is_vector(value: Tensor, length: int) -> bool:
    return value.dtype == torch.float32 and value.shape == (length,) and bool(abs(value.numpy()).max() <= _MAX_VALUE)
