"""The head's box branch in OpenVINO, run only where the class branch finds something, as in `sparse_head`.

Only the finest level's is: it has three quarters of the cells, and a call for another would cost more than it saves.
The branch is cut out of the graph with its own layers, so an INT8 one rounds as it does there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sora_det.compat.telemetry import import_silently

# Cells go this many at a time, so that one compiled model serves every image.
_CHUNK = 32
# A cell alone takes as long as this many of a whole map.
_CELL_COST = 12
_REACH = np.arange(-2, 3)
_LAYERS = ["Convolution", "Add", "Swish"] * 2 + ["Convolution", "Add"]

Infer = Callable[[object, Callable[[], Any], Any], Sequence[np.ndarray]]
"""Runs the model of a key, which is made on first use, on some inputs."""


class Branch(NamedTuple):
    """One level's layers, first to last, and the `(B, C, H, W)` map that they read."""

    source: Any
    layers: list[Any]
    inputs: int
    outputs: int

    def on_map(self) -> Any:
        """A model from a `(1, H, W, C)` map to its `(1, H, W, 4 * BINS)` logits."""
        return self._model([1, -1, -1], None)

    def on_patches(self) -> Any:
        """The same for the centres of 5x5 patches. Its second input is 0 where their inner 3x3 is off the map."""
        return self._model([_CHUNK, 5, 5], import_silently("openvino").opset13.parameter([_CHUNK, 1, 3, 3], np.float32))

    def _model(self, shape: list[int], inside: Any) -> Any:
        opset = import_silently("openvino").opset13
        features = opset.parameter([*shape, self.inputs], np.float32)
        x, mask = opset.transpose(features, [0, 3, 1, 2]), inside
        for layer in self.layers:
            kind, constants = layer.get_type_name(), layer.input_values()[1:]
            if kind == "Convolution":
                pads = layer.get_attributes()["pads_begin"] if inside is None else [0, 0]
                x = opset.convolution(x, *constants, [1, 1], pads, pads, [1, 1])
            elif kind == "FakeQuantize":
                x = opset.fake_quantize(x, *constants, layer.get_attributes()["levels"])
            elif kind == "Add":
                x = opset.add(x, *constants)
            else:
                x = opset.swish(x)
                if mask is not None:
                    x, mask = opset.multiply(x, mask), None
        inputs = [features] if inside is None else [features, inside]
        return import_silently("openvino").Model([opset.transpose(x, [0, 2, 3, 1])], inputs).clone()


@dataclass(frozen=True)
class BoxLogits:
    """Stands for one image's `(A, 4 * BINS)` logits, and computes those of the anchors that it is indexed with."""

    branch: Branch
    finest_map: np.ndarray
    coarser_logits: np.ndarray
    infer: Infer

    def __getitem__(self, anchors: np.ndarray) -> np.ndarray:
        """`anchors` ascend."""
        start = self.finest_map.size // self.branch.inputs
        return np.concatenate(
            [self._at(anchors[anchors < start]), self.coarser_logits[anchors[anchors >= start] - start]]
        )

    def _at(self, cells: np.ndarray) -> np.ndarray:
        branch = self.branch
        features = self.finest_map.reshape(len(self.finest_map), -1, branch.inputs)
        height, width, channels = features.shape
        if len(cells) * _CELL_COST > height * width:
            [logits] = self.infer("map", branch.on_map, features[None])
            return logits.reshape(-1, branch.outputs)[cells]
        rows, columns = np.divmod(np.resize(cells, len(cells) + -len(cells) % _CHUNK).reshape(-1, _CHUNK, 1, 1), width)
        rows, columns = rows + _REACH[:, None], columns + _REACH
        insides = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        logits = np.empty((len(insides), _CHUNK, 1, 1, branch.outputs), np.float32)
        for out, around, inside in zip(logits, rows * width + columns, insides, strict=True):
            patches = features.reshape(-1, channels).take(around, 0, mode="clip")
            patches[~inside] = 0
            inputs = [patches, inside[:, None, 1:-1, 1:-1].astype(np.float32)]
            [out[:]] = self.infer("patches", branch.on_patches, inputs)
        return logits.reshape(-1, branch.outputs)[: len(cells)]


def split_boxes(model: Any) -> tuple[Any, Branch | None]:
    """Of a model that gives `LOGITS`: the rest, and the finest level's branch. One with another head stays whole.

    In place of the box logits the rest gives that level's map, as `(B, H, W * C)`, and the other levels' logits.
    """
    openvino = import_silently("openvino")
    boxes, *others = (result.input_value(0) for result in model.get_results())
    levels = boxes.get_node().input_values() if boxes.get_node().get_type_name() == "Concat" else []
    if len(levels) < 2 or (branch := _find_branch(levels[0])) is None:
        return model, None
    # Only before a reshape does the plugin see that its maps have the channels last already.
    opset = openvino.opset13
    parts = opset.reshape(opset.transpose(branch.source, [0, 2, 3, 1]), [0, 0, -1], True), opset.concat(levels[1:], 1)
    return openvino.Model([*(part.output(0) for part in parts), *others], model.get_parameters()), branch


def _find_branch(output: Any) -> Branch | None:
    """Going back from one level's logits. The map is taken after its rounding, which the class branch shares."""
    layers = []
    for kind in reversed([*_LAYERS, "Transpose", "Reshape"]):
        layers.append(node := output.get_node())
        if node.get_type_name() != kind:
            return None
        output = source = node.input_value(0)
        if output.get_node().get_type_name() == "FakeQuantize":
            layers.append(output.get_node())
            output = output.get_node().input_value(0)
    convolutions = [layer for layer in layers if layer.get_type_name() == "Convolution"]
    geometry = [
        (list(layer.get_input_shape(1))[2:], *map(layer.get_attributes().get, ("pads_begin", "strides", "dilations")))
        for layer in convolutions
    ]
    if geometry != [([side] * 2, [side // 2] * 2, [1, 1], [1, 1]) for side in (1, 3, 3)]:
        return None
    return Branch(source, layers[:1:-1], convolutions[-1].get_input_shape(1)[1], convolutions[0].get_input_shape(1)[0])
