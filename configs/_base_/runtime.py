"""What every config shares: the loaders, loops and hooks, with VisDrone as the data and SORA-DET's recipe."""

from mmdet.visualization import DetLocalVisualizer
from mmengine.dataset import DefaultSampler
from mmengine.hooks import LoggerHook
from mmengine.visualization import LocalVisBackend
from torch.optim import SGD

from sora_det.registry import (
    AerialDataset,
    AerialDetector,
    AerialMetric,
    AerialTrainingSet,
    DeployHook,
    DetectorTestLoop,
    DetectorValLoop,
    GroupingConstructor,
    ReportHook,
    RunFilesHook,
    ScheduleHook,
    StepEMAHook,
    SummingOptimWrapper,
    TrainLoop,
)

default_scope = "mmdet"

# `--data` replaces the classes and every `data_root`.
model = dict(
    type=AerialDetector,
    classes=["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"],
    size=640,
    nms_iou=0.7,
    max_detections=500,
)
model_wrapper_cfg = dict(type="AerialDDP")

train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        type=AerialTrainingSet,
        data_root="data/VisDrone",
        roles=dict(train=None, val=None),
        augmentation=dict(mosaic=1.0, close_mosaic=10, mixup=0.0, scale=(0.5, 1.5), translate=0.1, flip=0.5),
    ),
)
val_dataloader = dict(
    sampler=dict(type=DefaultSampler, shuffle=False),
    dataset=dict(
        type=AerialDataset, data_root="data/VisDrone", split="val", roles=dict(train=None, val=None), test_mode=True
    ),
)
test_dataloader = dict(
    sampler=dict(type=DefaultSampler, shuffle=False),
    dataset=dict(
        type=AerialDataset,
        data_root="data/VisDrone",
        test_mode=True,
        # For DetInferencer and inference_detector. The model does its own resizing.
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="mmdet.PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape")),
        ],
    ),
)
val_evaluator = dict(type=AerialMetric)
test_evaluator = dict(type=AerialMetric)

train_cfg = dict(type=TrainLoop, max_epochs=150, val_interval=1, log_interval=50)
val_cfg = dict(type=DetectorValLoop)
test_cfg = dict(type=DetectorTestLoop)

optim_wrapper = dict(
    type=SummingOptimWrapper,
    constructor=GroupingConstructor,
    optimizer=dict(type=SGD, lr=0.01, momentum=0.937, nesterov=True, weight_decay=5e-4),
    images_per_step=64,
    max_norm=10.0,
)

default_hooks = dict(
    param_scheduler=dict(type=ScheduleHook, shape="linear", final=0.01, warmup_epochs=3, warmup_bias_lr=0.1),
    ema=dict(type=StepEMAHook, decay=0.9999, ramp=2000),
    deploy=dict(type=DeployHook),
    checkpoint=dict(type=RunFilesHook),
    report=dict(type=ReportHook),
    logger=dict(type=LoggerHook, interval=50, ignore_last=False),
)
# TrainLoop has already averaged what it hands to the logger.
log_processor = dict(window_size=1, by_epoch=True)
visualizer = dict(type=DetLocalVisualizer, name="visualizer", vis_backends=[dict(type=LocalVisBackend)])

env_cfg = dict(cudnn_benchmark=True)
randomness = dict(seed=0)
