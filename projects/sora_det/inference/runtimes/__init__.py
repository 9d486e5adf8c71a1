"""Running one network: in PyTorch, ONNX Runtime or OpenVINO."""
