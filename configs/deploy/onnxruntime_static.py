"""ONNX Runtime, for one square input of the model's size. The other deploy configs start from this one."""

onnx_config = dict(
    type="onnx",
    save_file="end2end.onnx",
    opset_version=17,
    keep_initializers_as_inputs=False,
    input_names=["input"],
    output_names=["dets", "labels"],
    input_shape=None,  # or another width and height, both multiples of 32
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
