"""The names of the runtimes, apart from the code so that `--help` imports nothing heavy."""

RUNTIMES = ("pytorch", "openvino", "onnxruntime", "tensorrt")
TARGETS = ("onnx", "openvino", "tensorrt")
"""What `sora-det export` writes for."""
