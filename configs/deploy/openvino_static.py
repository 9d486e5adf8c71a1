"""OpenVINO, for one 640 x 640 input."""

_base_ = ["./onnxruntime_static.py"]

backend_config = dict(type="openvino")
