"""Writing a `Calibration` into a traced ONNX graph, as QuantizeLinear and DequantizeLinear nodes.

Resizing, decoding and NMS stay in float. Weights get the same 7 bits as in PyTorch, for the same reason.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, nn

from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes.int8_layers import Calibration, convolutions, per_filter, round_weights
from sora_det.inference.runtimes.int8_maps import Grid

_KEEP_VALUES = ("Concat", "Split", "Slice", "Resize", "MaxPool")
"""Operators whose output lies within their input's range, so that a runtime can run them in 8 bits."""

Range = tuple[float, float]


def quantise(traced: bytes, network: nn.Module, calibration: Calibration, target: str) -> bytes:
    """An INT8 copy of the trace of a fused network."""
    onnx = import_silently("onnx")
    model, layers = onnx.load_model_from_string(traced), convolutions(network)
    graph, writer = model.graph, _Writer(onnx)
    kernels = {f"detect.network.{name}.weight": name for name in layers if f"{name}.input" in calibration.ranges}
    convs = [
        (node, kernels[node.input[1]]) for node in graph.node if node.op_type == "Conv" and node.input[1] in kernels
    ]
    inputs = [(node.input[0], calibration.ranges[f"{name}.input"], name in calibration.means) for node, name in convs]
    sources, read = _ranges(graph.node, inputs)
    # Most runtimes fuse the rounding into the layer that makes a map. TensorRT wants it at the layer that reads it.
    ranges = read if target == "tensorrt" else sources

    for node, name in convs:
        if name in calibration.means:
            node.input[1:] = writer.kernel(name, layers[name], calibration.means[name])
    rounded: dict[str, str] = {}
    for node in graph.node:
        if node.op_type != "Shape":
            node.input[:] = [rounded.get(name, name) for name in node.input]
        writer.nodes.append(node)
        for name in node.output:
            if name in ranges:
                rounded[name] = writer.map(name, *_grid(ranges[name], signed=target == "tensorrt"))
    used = {name for node in writer.nodes for name in node.input}
    tensors = [each for each in (*graph.initializer, *writer.tensors) if each.name in used]
    graph = onnx.helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, tensors)
    return onnx.helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    ).SerializeToString()


class _Writer:
    """Collects the new graph's nodes and its new tensors."""

    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []

    def kernel(self, name: str, conv: nn.Conv2d, mean: Tensor) -> list[str]:
        """A convolution's weight and bias. The bias takes back what rounding adds to the output for the mean input."""
        codes, steps = round_weights(conv.weight)
        error = (conv.weight - codes * steps[:, None, None, None]).sum((2, 3)).numpy()
        bias = (error * per_filter(conv, mean.numpy())).sum(1) + (0 if conv.bias is None else conv.bias.numpy())
        zeros = np.zeros(len(steps), np.int8)
        parts = self._constants(f"{name}.weight", codes=codes.numpy().astype(np.int8), step=steps.numpy(), zero=zeros)
        return [
            self._node("DequantizeLinear", parts, f"{name}.weight/rounded", axis=0),
            *self._constants(name, bias=bias),
        ]

    def map(self, name: str, step: np.ndarray, zero: np.ndarray) -> str:
        grid = self._constants(name, step=step, zero=zero)
        codes = self._node("QuantizeLinear", [name, *grid], f"{name}/codes")
        return self._node("DequantizeLinear", [codes, *grid], f"{name}/rounded")

    def _constants(self, owner: str, **arrays: np.ndarray) -> list[str]:
        self.tensors += [self._onnx.numpy_helper.from_array(value, f"{owner}/{key}") for key, value in arrays.items()]
        return [f"{owner}/{key}" for key in arrays]

    def _node(self, operator: str, inputs: Sequence[str], output: str, **settings: int) -> str:
        self.nodes.append(self._onnx.helper.make_node(operator, inputs, [output], output, **settings))
        return output


def _ranges(
    nodes: Sequence[Any], inputs: Sequence[tuple[str, Sequence[float], bool]]
) -> tuple[dict[str, Range], dict[str, Range]]:
    """The range to round over for each map that feeds an INT8 convolution: where it is made, and where it is read.

    `inputs` has each convolution's input, its range, and whether it runs in INT8. Maps that are joined share a range.
    """
    makers, joined = {name: node for node in nodes for name in node.output}, DisjointSet()
    for name, _, _ in inputs:
        joined.add(name)
        for source in _sources(name, makers):
            joined.add(source)
            joined.merge(name, source)
    shared: dict[str, Range] = {}
    for name, (low, high), _ in inputs:
        least, most = shared.get(joined[name], (0, 0))
        shared[joined[name]] = min(least, low), max(most, high)
    read = {name: shared[joined[name]] for name, _, in_int8 in inputs if in_int8}
    return {source: read[name] for name in read for source in _sources(name, makers)}, read


def _sources(name: str, makers: Mapping[str, Any]) -> Iterator[str]:
    """The maps whose values this one holds."""
    if (node := makers.get(name)) is None or node.op_type not in _KEEP_VALUES:
        yield name
    else:
        for each in node.input if node.op_type == "Concat" else node.input[:1]:
            yield from _sources(each, makers)


def _grid(span: Range, *, signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The step, and the zero in the codes' type. TensorRT's `signed` codes lie around 0, which wastes half on SiLU."""
    low, high = span
    if signed:
        return np.array(max(-low, high, 1e-6) / 127, np.float32), np.array(0, np.int8)
    grid = Grid.over(low, high)
    return np.array(grid.step, np.float32), np.array(grid.zero, np.uint8)
