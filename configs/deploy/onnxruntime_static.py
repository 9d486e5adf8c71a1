"""ONNX Runtime, for one 640 x 640 input. The other deploy configs start from this one."""

onnx_config = dict(
    type="onnx",
    save_file="end2end.onnx",
    opset_version=17,
    keep_initializers_as_inputs=False,
    input_names=["input"],
    output_names=["dets", "labels"],
    input_shape=(640, 640),  # width and height; multiples of 32
)
# The NMS threshold and the number of boxes are the model's own.
codebase_config = dict(
    type="mmdet",
    task="ObjectDetection",
    model_type="end2end",
    module=["sora_det.registry", "sora_det.deploy.mmdeploy_task"],
    with_nms=True,
)
backend_config = dict(type="onnxruntime")
