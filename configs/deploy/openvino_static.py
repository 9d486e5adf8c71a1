"""OpenVINO, for one square input of the model's size."""

_base_ = ["./onnxruntime_static.py"]

backend_config = dict(type="openvino")
