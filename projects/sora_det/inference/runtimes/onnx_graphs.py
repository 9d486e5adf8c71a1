"""The part of an ONNX model that our runtimes run, from a uint8 `(B, H, W, bands)` canvas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sora_det.compat.telemetry import import_silently
from sora_det.weights.exports import CANVAS, Export

PIXELS = "canvas_uint8"


def read_model(export: Export) -> Any:
    return import_silently("onnx").load_model_from_string(export.graph)


def runnable(export: Export) -> Any:
    model = read_model(export)
    return _from_pixels(with_valid_top_k(model), export) if export.ultralytics else middle(model, export.details.inner)


def middle(model: Any, outputs: Sequence[str]) -> Any:
    """A copy of our graph from a canvas of any shape to these inner tensors.

    Not `onnx.utils.Extractor`: in onnx 1.17, which mmdeploy holds us to, its time is quadratic in the nodes. It
    takes 1.9 s for 1,300 of them, where this takes 0.04 s.
    """
    onnx = import_silently("onnx")
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if CANVAS not in node.output and needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Cast", [PIXELS], [CANVAS], to=onnx.TensorProto.FLOAT), *reversed(nodes)],
        "middle",
        [_canvas_input("batch", "height", "width", input_bands(model))],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [tensor for tensor in model.graph.initializer if tensor.name in needed],
    )
    return onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def with_valid_top_k(model: Any) -> Any:
    """Give each computed K the shape `[1]` that ONNX demands, in place.

    Under PyTorch 2.14, Ultralytics' NMS for oriented boxes is exported with a scalar, which ONNX Runtime refuses.
    """
    onnx, graph = import_silently("onnx"), model.graph
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "TopK" and computed.intersection(node.input[1:]):
            shape, count = (f"{node.output[0]}_{part}" for part in ("k_shape", "k"))
            graph.initializer.append(onnx.helper.make_tensor(shape, onnx.TensorProto.INT64, [1], [1]))
            reshape = onnx.helper.make_node("Reshape", [node.input[1], shape], [count])
            node.input[1] = count
            graph.node.insert(place, reshape)
    return model


def input_bands(model: Any) -> int:
    return model.graph.input[0].type.tensor_type.shape.dim[3].dim_value


def _from_pixels(model: Any, export: Export) -> Any:
    """Put the division by 255 and the move of the channels before Ultralytics' graph, where they cost less."""
    onnx, graph, layout = import_silently("onnx"), model.graph, export.ultralytics
    assert layout is not None
    images, node = graph.input[0], onnx.helper.make_node
    steps = [
        node("Cast", [PIXELS], [CANVAS], to=onnx.TensorProto.FLOAT),
        node("Transpose", [CANVAS], [f"{CANVAS}_planes"], perm=[0, 3, 1, 2]),
        node("Div", [f"{CANVAS}_planes", f"{CANVAS}_white"], [f"{CANVAS}_scaled"]),
        node("Cast", [f"{CANVAS}_scaled"], [images.name], to=images.type.tensor_type.elem_type),
    ]
    for step in reversed(steps):
        graph.node.insert(0, step)
    graph.initializer.append(onnx.helper.make_tensor(f"{CANVAS}_white", onnx.TensorProto.FLOAT, [], [255]))
    images.CopyFrom(_canvas_input(layout.batch or 1, *(layout.frame or ("height", "width")), layout.channels))
    return model


def _canvas_input(*shape: int | str) -> Any:
    onnx = import_silently("onnx")
    return onnx.helper.make_tensor_value_info(PIXELS, onnx.TensorProto.UINT8, shape)
