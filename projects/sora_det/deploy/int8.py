"""Quantising a graph's network with NNCF. Resizing, decoding and NMS stay in float."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from sora_det.compat.telemetry import import_silently
from sora_det.inference import onnx_runtime, openvino_runtime
from sora_det.inference.exported import INPUT, LOGITS


def quantise(traced: Any, model: Any, target: str, images: Sequence[np.ndarray], in_float: Collection[str]) -> Any:
    """An INT8 copy of `model`, which is `converting.for_target(traced)`.

    Args:
        images: for calibration; uint8 `(H, W, 3)`, at the model's size.
        in_float: the network's names of the convolutions to leave alone.
    """
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF has it look for a CUDA compiler
    nncf = import_silently("nncf")
    nncf.set_log_level(logging.ERROR)
    from nncf.quantization.advanced_parameters import QuantizationParameters

    kernels = {f"detect.network.{name}.weight" for name in in_float}
    spared = [node for node in traced.graph.node if node.op_type == "Conv" and node.input[1] in kernels]
    assert len(spared) == len(kernels), "the tracer names each kernel after its module"
    ignored = (_openvino_names if target == "openvino" else _onnx_names)(model, spared)
    advanced = nncf.AdvancedQuantizationParameters()
    if target == "tensorrt":  # it has only signed values around 0
        advanced.activations_quantization_params = QuantizationParameters(mode="symmetric", signedness_to_force=True)
        advanced.overflow_fix = nncf.OverflowFix.DISABLE
    # NNCF draws its progress on standard output.
    with contextlib.redirect_stdout(io.StringIO()):
        return nncf.quantize(
            model,
            nncf.Dataset(images, lambda image: {INPUT: image[None]}),
            # SiLU's outputs are nearly all positive: a symmetric range would waste half of the levels.
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(images),
            ignored_scope=nncf.IgnoredScope(names=ignored, validate=False),
            advanced_parameters=advanced,
        )


def _onnx_names(model: Any, spared: Sequence[Any]) -> list[str]:
    inside = {node.name for node in onnx_runtime.middle(model, LOGITS).graph.node}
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
