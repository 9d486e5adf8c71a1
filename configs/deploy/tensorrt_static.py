"""TensorRT, for one square input of the model's size. It needs none of mmdeploy's plugins."""

_base_ = ["./onnxruntime_static.py"]

backend_config = dict(
    type="tensorrt",
    # fp16_mode would round the decoded boxes too: by up to a quarter of a pixel at 640 px, and more beyond.
    common_config=dict(fp16_mode=False, max_workspace_size=1 << 32),
    # tools/deploy.py puts the graph's own sides here.
    model_inputs=[
        dict(input_shapes=dict(input=dict.fromkeys(("min_shape", "opt_shape", "max_shape"), (1, 3, 640, 640))))
    ],
)
