"""Quantising a graph's network with NNCF. Resizing, decoding and NMS stay in float.

Weights get 7 bits. A processor without VNNI adds two 8-bit products in 16 bits, which saturate with 8-bit weights.
On AVX2 that doubled the error of SORA-DET's logits, where the lost bit adds a twentieth to it.
"""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sora_det.compat.protobuf_enums import allow_enum_unions
from sora_det.compat.signal_stack import kept_signal_stack
from sora_det.compat.telemetry import import_silently
from sora_det.inference.runtimes import onnx_graphs, openvino_runtime
from sora_det.weights.exports import INPUT, LOGITS


class QuantisationPlan(NamedTuple):
    """One way to quantise a network.

    Attributes:
        float_layers: the network's names of the convolutions to leave alone.
        symmetric: whether activations are rounded in a range around 0. That is faster, but SiLU's outputs are nearly
            all positive, so it wastes half of the levels.
    """

    float_layers: tuple[str, ...] = ()
    symmetric: bool = True


def quantise(traced: Any, model: Any, target: str, images: Sequence[np.ndarray], plan: QuantisationPlan) -> Any:
    """An INT8 copy of `model`, which is `converting.for_target(traced)`, calibrated on these images."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF has it look for a CUDA compiler
    allow_enum_unions()
    nncf = import_silently("nncf")
    nncf.set_log_level(logging.ERROR)
    scope = getattr(nncf, "Scope", None) or nncf.IgnoredScope  # its name in older releases

    kernels = {f"detect.network.{name}.weight" for name in plan.float_layers}
    spared = [node for node in traced.graph.node if node.op_type == "Conv" and node.input[1] in kernels]
    assert len(spared) == len(kernels), "the tracer names each kernel after its module"
    ignored = (_openvino_names if target == "openvino" else _onnx_names)(model, spared)
    # NNCF draws its progress on standard output.
    with contextlib.redirect_stdout(io.StringIO()), kept_signal_stack():
        quantised = nncf.quantize(
            model,
            nncf.Dataset(images, lambda image: {INPUT: image[None]}),
            preset=nncf.QuantizationPreset.PERFORMANCE if plan.symmetric else nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            ignored_scope=scope(names=ignored, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
        )
    if target == "tensorrt":
        _make_signed(quantised)
    return quantised


def _make_signed(model: Any) -> None:
    """NNCF rounds what is never negative, such as the pixels, to uint8. TensorRT has only int8."""
    onnx = import_silently("onnx")
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear" and tensors[node.input[2]].data_type == onnx.TensorProto.UINT8:
            step, zero = (onnx.numpy_helper.to_array(tensors[name]) for name in node.input[1:])
            for name, value in zip(node.input[1:], (step * np.float32(255 / 127), zero.astype(np.int8)), strict=True):
                tensors[name].CopyFrom(onnx.numpy_helper.from_array(np.asarray(value), name))


def _onnx_names(model: Any, spared: Sequence[Any]) -> list[str]:
    inside = {node.name for node in onnx_graphs.middle(model, LOGITS).graph.node}
    return [node.name for node in model.graph.node if node.name not in inside or node in spared]


def _openvino_names(model: Any, spared: Sequence[Any]) -> list[str]:
    for node in model.get_ops():
        node.set_friendly_name(node.get_friendly_name())  # a name that was never set would change in a copy
    inside = {node.get_friendly_name() for node in openvino_runtime.middle(model, LOGITS).get_ops()}
    names = [node.get_friendly_name() for node in model.get_ops() if node.get_friendly_name() not in inside]
    makers = {name: node for node in model.get_ops() for output in node.outputs() for name in output.get_names()}
    for conv in spared:
        node = makers[conv.output[0]]
        while "Convolution" not in node.get_type_name():  # the bias is a node of its own
            node = node.input_value(0).get_node()
        names.append(node.get_friendly_name())
    return names
