"""TensorRT, for up to four inputs with sides up to 1536 px. It needs none of mmdeploy's plugins."""

_base_ = ["./onnxruntime_dynamic.py"]

backend_config = dict(
    type="tensorrt",
    common_config=dict(fp16_mode=False, max_workspace_size=1 << 32),
    model_inputs=[
        dict(
            input_shapes=dict(
                input=dict(min_shape=(1, 3, 32, 32), opt_shape=(1, 3, 384, 640), max_shape=(4, 3, 1536, 1536))
            )
        )
    ],
)
