"""Faster R-CNN with ResNet-50 and FPN on VisDrone: 1280 px, 72 epochs, from scratch.

Give ImageNet's ResNet-50 or MMDetection's COCO checkpoint with `--transfer` to start from those.
"""

from mmengine.config import read_base

with read_base():
    from ._base_.runtime import *

model.update(
    network="two_stage",
    size=1280,
    nms_iou=0.5,
    backbone=dict(type="ResNet", depth=50, norm_eval=False),
    neck=dict(type="FPN", in_channels=[256, 512, 1024, 2048], out_channels=256, num_outs=5),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=256,
        # From 10 to 224 px; COCO's anchors start at 32 px, above most of these objects.
        anchor_generator=dict(
            type="AnchorGenerator", scales=[2.5, 3.5], ratios=[0.5, 1.0, 2.0], strides=[4, 8, 16, 32, 64]
        ),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0, use_torchvision=True),
            out_channels=256,
            featmap_strides=[4, 8, 16, 32],
        ),
        bbox_head=dict(type="Shared2FCBBoxHead", in_channels=256, fc_out_channels=1024, loss_bbox=dict(type="L1Loss")),
    ),
    # Twice COCO's samples and test proposals: an image can hold 900 objects.
    train_cfg=dict(
        rpn=dict(
            assigner=dict(type="ChunkedMaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.0),
            sampler=dict(type="RandomSampler", num=512, pos_fraction=0.5, add_gt_as_proposals=False),
            allowed_border=-1,
            pos_weight=-1,
        ),
        # split_thr=1 suppresses level by level, which gives the same proposals from fewer comparisons.
        rpn_proposal=dict(nms_pre=3000, max_per_img=2000, nms=dict(iou_threshold=0.7, split_thr=1), min_bbox_size=0),
        rcnn=dict(
            assigner=dict(type="ChunkedMaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False),
            sampler=dict(type="RandomSampler", num=1024, pos_fraction=0.25),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(rpn=dict(nms_pre=3000, max_per_img=2000, nms=dict(iou_threshold=0.7, split_thr=1), min_bbox_size=0)),
)

# MMDetection's step is lr 0.02, decay 1e-4 and clipping at 35, on the mean over 16 images. Our wrapper takes their
# sum, and scales the decay by images_per_step / 64.
optim_wrapper.update(
    images_per_step=16,
    optimizer=dict(lr=0.02 / 16, momentum=0.9, nesterov=False, weight_decay=1e-4 * 64),
    max_norm=35.0 * 16,
)
default_hooks.param_scheduler.update(shape="cosine", warmup_epochs=1, warmup_bias_lr=0.0)
train_cfg.update(max_epochs=72)
