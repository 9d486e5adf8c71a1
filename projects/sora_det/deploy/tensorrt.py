"""Checking an ONNX graph against what TensorRT documents, which needs no GPU.

The source is the operator table of TensorRT 10.15: https://github.com/onnx/onnx-tensorrt/blob/main/docs/operators.md
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sora_det.common.errors import UserError
from sora_det.compat.telemetry import import_silently

MAX_TOP_K = 3839
"""The table says that K must be less than 3,840."""

_FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
_NUMBERS = {*_FLOATS, "INT32", "INT64"}
_ANY = {*_NUMBERS, "BOOL"}
# The part of the table that detection networks use, by the types that each operator's data may have.
_TABLE = (
    (_FLOATS, "AveragePool BatchNormalization Ceil Clip Conv ConvTranspose Elu Erf Exp Floor Gemm GlobalAveragePool"),
    (_FLOATS, "GlobalMaxPool HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log MatMul"),
    (_FLOATS, "MaxPool NonMaxSuppression NonZero PRelu QuantizeLinear Reciprocal Resize RoiAlign Round Sigmoid"),
    (_FLOATS, "Atan Cos Sin Softmax Softplus Sqrt Tanh"),
    (_NUMBERS, "Abs Add ArgMax Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min Mod Mul Neg Pad Pow"),
    (_NUMBERS, "Range ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu ScatterElements ScatterND Sub TopK"),
    (_ANY, "Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Reshape Shape"),
    (_ANY, "Slice Split Squeeze Tile Transpose Unsqueeze Where"),
    ({*_ANY, "UINT8"}, "Cast"),
    ({"BOOL"}, "And Not Or Xor"),
    ({"INT8"}, "DequantizeLinear"),
)
_TYPES = {operator: types for types, operators in _TABLE for operator in operators.split()}


def check_limits(model: Any) -> None:
    """Raise if the graph goes outside the table."""
    if faults := list(dict.fromkeys(_faults(model))):
        raise UserError(f"TensorRT could not build this graph: {'; '.join(faults[:5])}. Export it for ONNX instead.")


def _faults(model: Any) -> Iterator[str]:
    onnx = import_silently("onnx")
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        kind, settings = node.op_type, {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if kind == "Constant":
            constants[node.output[0]] = settings.get("value")
        elif kind in ("Identity", "Reshape", "Unsqueeze") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        given = [onnx.numpy_helper.to_array(constants[name]) if name in constants else None for name in node.input[1:]]
        data_type = onnx.TensorProto.DataType.Name(types.get(node.input[0], 0)) if node.input else "FLOAT"
        if kind not in _TYPES:
            yield f"{kind} is not among the operators known to work"
        elif data_type not in _TYPES[kind]:
            yield f"{kind} does not take {data_type}"
        elif kind == "TopK" and (given[0] is None or given[0].item() > MAX_TOP_K or not settings.get("sorted", 1)):
            yield f"TopK must be sorted, with a constant K up to {MAX_TOP_K}"
        elif kind.endswith("uantizeLinear") and len(given) > 1 and (given[1] is None or given[1].any()):
            yield f"{kind} needs a zero point of 0"
        elif kind == "Resize" and settings.get("mode", b"nearest") not in (b"nearest", b"linear"):
            yield "Resize must be nearest or linear"
        elif kind.endswith("Pool") and (len(node.output) > 1 or set(settings.get("dilations", [1])) != {1}):
            yield f"{kind} can have neither indices nor dilations"
        elif kind.startswith(("Reduce", "Squeeze", "Unsqueeze")) and any(axes is None for axes in given):
            yield f"{kind} needs constant axes"
