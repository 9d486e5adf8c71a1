"""OpenVINO, for any size and batch."""

_base_ = ["./onnxruntime_dynamic.py"]

backend_config = dict(type="openvino")
