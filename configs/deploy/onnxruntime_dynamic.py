"""ONNX Runtime, for any size and batch."""

_base_ = ["./onnxruntime_static.py"]

onnx_config = dict(
    dynamic_axes=dict(input={0: "batch", 2: "height", 3: "width"}, dets={0: "batch"}, labels={0: "batch"}),
)
